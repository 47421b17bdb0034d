import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import jaxem

HOST = """
import json, sys
import jax, numpy as np

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
import jaxem

own = np.split(np.load(sys.argv[3]), 2)[rank]
x = jax.make_array_from_process_local_data(jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows")), own)
result = jaxem.fit(jaxem.Mixture(jaxem.Gaussian("diag"), 2), x, key=jax.random.key(0), restarts=1)
print(json.dumps([float(result.log_likelihood), np.asarray(result.params.components.mean).tolist()]))
"""


def test_four_devices():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).parent / "on_four_devices.py",
    ]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr


def test_two_hosts_give_the_answer_of_one(blobs, tmp_path):
    x = np.float32(blobs[:400])  # each host holds one cluster
    np.save(tmp_path / "x.npy", x)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"}
    commands = [[sys.executable, "-c", HOST, address, str(rank), tmp_path / "x.npy"] for rank in range(2)]
    hosts = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [host.communicate(timeout=600)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second

    model, halves = jaxem.Mixture(jaxem.Gaussian("diag"), 2), x.reshape(2, 200, 2)
    components = {"mean": halves.mean(1), "covariance": halves.var(1)[:, None] * np.eye(2)}
    expected = jaxem.log_prob(model, model.params(weights=[0.5, 0.5], components=components), x).sum()
    assert_allclose(first[0], expected, atol=0.01)
    assert_allclose(sorted(first[1]), halves.mean(1), atol=1e-4)
