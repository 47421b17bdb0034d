"""One iteration of Gaussian mixture EM, through each interface, beside the peers."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxem
from benchmarks import compiled_peers
from benchmarks.peers import PEERS, gmmx_model, gmmx_step, problem, with_jaxem
from benchmarks.timing import geometric_mean, per_iteration, table, warm

GRID = [
    (5_000, 4, 4, "full"),
    (1_000_000, 1, 2, "full"),
    (1_000_000, 2, 8, "full"),
    (100_000, 4, 64, "full"),
    (200_000, 16, 16, "full"),
    (20_000, 64, 32, "full"),
    (20_000, 2, 256, "diag"),
    (500_000, 8, 16, "diag"),
    (100_000, 32, 4, "diag"),
    (50_000, 64, 256, "diag"),
]
COLUMNS = [*PEERS, *compiled_peers.ITERATIONS]
FIRST_FIT = """
import time, jax, jaxem, numpy as np
rng = np.random.default_rng(0)
x, key = rng.normal(size=(500, 4)) + 3 * rng.integers(3, size=(500, 1)), jax.random.key(0)
for tol in (None, None, 1e-3):
    start = time.perf_counter()
    jaxem.fit(jaxem.Mixture(jaxem.Gaussian(), 3), x, key=key, tol=tol)
    print(time.perf_counter() - start)
"""


def product_rate(dtype):
    """The machine's matrix-product rate, in floating-point operations a second."""
    a = jnp.ones((2048, 2048), dtype)
    return 2 * 2048**3 / warm(lambda: jnp.matmul(a, a, precision="highest"), 30)


def operations(n, d, k, structure):
    """Those of the two matrix products in one iteration."""
    return 4 * n * k * ((d + 1) * (d + 2) // 2 if structure == "full" else 2 * d + 1)


def peer_times(x, start):
    """Seconds per iteration. A peer that is twice as slow as the best on a part of the rows is scaled from those."""
    peers = {name: peer for name, peer in PEERS.items() if name != "gmmx" or x.dtype == np.float32}
    part = x[: max(len(x) // 10, 5000)]
    scaled = {name: per_iteration(peer(part, start), 0.02, 1) * len(x) / len(part) for name, peer in peers.items()}
    close = [name for name in peers if scaled[name] < 2 * min(scaled.values())]
    return scaled | {name: per_iteration(peers[name](x, start), repeats=4) for name in close}


@functools.cache
def compiled_times(n, d, k, structure):
    """The same for mlpack and mclust, if they are installed. They are scaled from a few rows."""
    x, start = problem(min(n, max(5000, 2**18 // (d * k))), d, k, structure)
    times = {name: peer(x, start) for name, peer in compiled_peers.ITERATIONS.items()}
    return {name: time * n / len(x) for name, time in times.items() if time is not None}


def by_hand(x, start, wrap):
    (model, first), x = start.for_jaxem(), jnp.asarray(x)

    @wrap
    def step(params, x):
        return jaxem.m_step(model, params, x, jaxem.e_step(model, params, x))

    def run(iterations):
        params = first
        for _ in range(iterations):
            params = step(params, x)
        return params

    return run


def iterations(dtype, grid):
    rate = product_rate(dtype)
    for shape in grid:
        x, start = problem(*shape, dtype)
        ours, theirs = per_iteration(with_jaxem(x, start), repeats=4), peer_times(x, start) | compiled_times(*shape)
        best = min(theirs.values())
        loops = [by_hand(x, start, wrap) for wrap in (lambda step: step, jax.jit)]
        hand = [best / per_iteration(loop) if dtype == np.float32 else None for loop in loops]
        peers = [1e3 * theirs[name] if name in theirs else None for name in COLUMNS]
        share = f"{operations(*shape) / ours / rate:.0%}"
        yield ["{:,} × {}, {} {}".format(*shape), 1e3 * ours, *peers, best / ours, *hand, share]


def many_datasets(count, n, d, k, steps=30):
    x, start = problem(count * n, d, k, "full")
    x, (model, params), gmm = jnp.asarray(x).reshape(count, n, d), start.for_jaxem(), gmmx_model(start)
    options = {"init": params, "algorithm": jaxem.EM(), "tol": 0, "max_steps": steps}
    ours = jax.jit(jax.vmap(lambda x: jaxem.fit(model, x, **options).params))
    theirs = jax.jit(jax.vmap(lambda x: jax.lax.fori_loop(0, steps, lambda _, gmm: gmmx_step(x, gmm), gmm).means))
    a, b = warm(lambda: ours(x)), warm(lambda: theirs(x))
    return [f"{count:,} of {n:,} × {d}, {k} full", 1e3 * a, 1e3 * b, b / a]


def far_apart(n, d, k, structure):
    """Clusters hundreds of standard deviations apart need the careful kernel."""
    near, far = (per_iteration(with_jaxem(*problem(n, d, k, structure, spread=spread))) for spread in (2, 200))
    return [f"{n:,} × {d}, {k} {structure}", 1e3 * near, 1e3 * far, far / near]


def working_memory(n, d, k):
    model, params = problem(10, d, k, "diag")[1].for_jaxem()
    fit = jax.jit(lambda x: jaxem.fit(model, x, init=params)).lower(jax.ShapeDtypeStruct((n, d), "float32"))
    return [f"{n:,} × {d}, {k} diag", 4e-6 * n * d, fit.compile().memory_analysis().temp_size_in_bytes / 1e6]


def main():
    for dtype, grid in ((np.float32, GRID), (np.float64, GRID[0:9:2])):
        header = ["n × d, k", "jaxem", *COLUMNS, "ratio", "by hand", "by hand, jit", "share of product rate"]
        with jax.enable_x64(dtype == np.float64):
            rows = table(f"One iteration in {np.dtype(dtype)}, ms", header, iterations(dtype, grid))
        ratios = [row[-4] for row in rows]
        print(f"\nRatio to the fastest peer: geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}.")
    shapes = [(61_000, 6, 5, "full"), (100_000, 8, 16, "diag")]
    table("One iteration, ms", ["n × d, k", "near", "far apart", "ratio"], (far_apart(*shape) for shape in shapes))
    shapes = [(1000, 200, 2, 3), (300, 1000, 4, 4), (200, 2000, 2, 8)]
    header = ["datasets", "jaxem", "gmmx", "ratio"]
    table("30 iterations under vmap, ms", header, (many_datasets(*shape) for shape in shapes))
    times = subprocess.run([sys.executable, "-c", FIRST_FIT], capture_output=True, check=True).stdout.split()
    table("Default fit of 500 × 4, k = 3, s", ["first call", "second", "another tol"], [list(map(float, times))])
    header = ["n × d, k", "the data", "working memory"]
    table("Memory of a fit, MB", header, (working_memory(4_000_037, 4, k) for k in (4, 256)))


if __name__ == "__main__":
    main()
