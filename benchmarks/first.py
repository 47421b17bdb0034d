"""The wait for a first answer, beside scikit-learn's. Each row is from a fresh process, after the imports."""

import json
import subprocess
import sys
import warnings

import jax
import numpy as np
from sklearn.mixture import GaussianMixture

import jaxem
from benchmarks.search import generate
from benchmarks.timing import seconds, table

SHAPES = [(500, 4, 3), (20_000, 8, 6), (300_000, 10, 20)]


def measure(n, d, k):
    """Seconds for the first fit, the same again, one without seven rows, and scikit-learn's two."""
    x = generate(np.random.default_rng(0), n, d, k, gap=5, units=False)[0]
    model, key = jaxem.Mixture(jaxem.Gaussian(), k), jax.random.key(0)
    ours = [seconds(lambda: jaxem.fit(model, rows, key=key)) for rows in (x, x, x[7:])]  # noqa: B023
    peers = [GaussianMixture(k, n_init=starts, random_state=0) for starts in (1, 10)[: 1 + (n < 10**5)]]
    theirs = [seconds(lambda: peer.fit(x)) for peer in peers]  # noqa: B023
    return [*ours, *theirs, None][:5]


def fresh(n, d, k):
    command = [sys.executable, "-m", "benchmarks.first", str(n), str(d), str(k)]
    return [f"{n:,} × {d}, k = {k}", *json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:]:
        print(json.dumps(measure(*map(int, sys.argv[1:]))))
    else:
        header = ["n × d, k", "first call", "again", "a new size", "scikit-learn", "with n_init=10"]
        table("The default fit, s", header, (fresh(*shape) for shape in SHAPES))
