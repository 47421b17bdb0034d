"""Check jaxem's accuracy on this machine's accelerator, then time it beside gmmx, pomegranate and torchgmm.

python -m benchmarks.gpu               # on a GPU
python -m benchmarks.gpu --shrink 500  # a trial anywhere, on a 500th of the rows
"""

import argparse
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX and PyTorch share the card

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxem
from benchmarks.gaussian import many_datasets, operations
from benchmarks.peers import DEVICE, PEERS, problem, with_jaxem
from benchmarks.timing import per_iteration, table, warm

GRID = [
    (1_000_000, 16, 16, "full"),
    (10_000_000, 8, 16, "diag"),
    (10_000_000, 4, 8, "full"),
    (1_000_000, 64, 32, "full"),
    (1_000_000, 64, 256, "diag"),
    (10_000_000, 32, 64, "diag"),
]
RIVALS = ["gmmx", "pomegranate", "torchgmm"]


def checks(n):
    """Rows of (what, error, limit). The references are float64 scikit-learn on the CPU, and a symmetry."""
    cases = [("overlapping", "full", 1.0), ("overlapping", "diag", 1.0), ("tight and distant", "full", 1000.0)]
    for name, structure, spread in cases:
        x, start = problem(n, 6, 4, structure, spread=spread)
        precise = type(start)(*(part.astype(float) for part in start))
        expected = PEERS["scikit-learn"](x.astype(float), precise)(3).covariances
        found = with_jaxem(x, start)(3).components
        error = np.abs(np.asarray(found.covariance if structure == "full" else found.variance) - expected).max()
        yield f"Covariances after 3 steps: {name}, {structure}", error, 2e-4

    x, start = problem(n, 2, 3, "diag", spread=6.0)
    model, params = start.for_jaxem()
    slope = jax.grad(lambda x: jaxem.fit(model, x, init=params).params.components.mean[0, 0])(x)
    yield "Derivative of a mean as the data shift", abs(np.asarray(slope, float)[:, 0].sum() - 1), 2e-3


def limits(shrink):
    """The measured rates of full-precision products, in operations a second, and of reading memory, in bytes."""
    side = 8192 if shrink == 1 else 1024
    a, long = jnp.ones((side, side)), jnp.ones(max(2**29 // shrink, 2**24))
    rate = 2 * side**3 / warm(lambda: jnp.matmul(a, a, precision="highest"))
    return rate, long.nbytes / warm(lambda: jnp.vdot(long, long))


def least_time(n, d, count, rate, bandwidth):
    """What `count` operations or one reading of the data take, whichever is longer."""
    return max(count / rate, 4 * n * d / bandwidth)


def rival_time(name, x, start, budget):
    """Seconds per iteration. A peer that runs out of memory is timed on a part of the rows, and scaled."""
    try:
        return per_iteration(PEERS[name](x, start), budget)
    except (torch.OutOfMemoryError, jax.errors.JaxRuntimeError) as error:
        if "out of memory" not in str(error).lower() or len(x) < 10_000:
            raise
    finally:
        torch.cuda.empty_cache()
    print(f"{name} ran out of memory on {len(x):,} rows, so it is scaled from a quarter of them.", file=sys.stderr)
    return 4 * rival_time(name, x[: len(x) // 4], start, budget)


def iterations(grid, budget, *rates):
    for n, d, k, structure in grid:
        x, start = problem(n, d, k, structure)
        ours = per_iteration(with_jaxem(x, start), budget)
        theirs = [rival_time(name, x, start, budget) for name in RIVALS]
        share = least_time(n, d, operations(n, d, k, structure), *rates) / ours
        times = (1e3 * seconds for seconds in (ours, *theirs))
        yield f"{n:,} × {d}, {k} {structure}", *times, min(theirs) / ours, f"{share:.0%}"


def spherical(n, d, k, *rates):
    x, start = problem(n, d, k, "diag", spread=1.0)
    x, model = jnp.asarray(x), jaxem.Mixture(jaxem.Gaussian("spherical"), k)
    params = model.params(weights=start.weights, components={"mean": start.means, "covariance": np.eye(d)})
    ours = per_iteration(lambda steps: jaxem.fit(model, x, init=params, algorithm=jaxem.EM(), tol=0, max_steps=steps))
    yield f"{n:,} × {d}, {k:,}", 1e3 * ours, f"{least_time(n, d, 4 * n * k * (d + 2), *rates) / ours:.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shrink", type=int, default=1, help="divide the number of rows or datasets by this")
    parser.add_argument("--shapes", type=int, default=len(GRID), help="time only this many of the shapes")
    options = parser.parse_args()
    shrink = options.shrink
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; PyTorch {torch.__version__} on {DEVICE}")

    results = table("Accuracy in float32", ["Check", "Error", "Limit"], checks(max(1_000_000 // shrink, 5000)))
    if not all(error <= limit for _, error, limit in results):
        sys.exit("An accuracy check failed, so nothing is timed.")

    rates = limits(shrink)
    table("Measured limits", ["Float32 products, GFLOP/s", "Reading memory, GB/s"], [[rate / 1e9 for rate in rates]])
    grid = [(n // shrink, *rest) for n, *rest in GRID[: options.shapes]]
    header = ["n × d, k", "jaxem", *RIVALS, "Ratio (H100 target ≥ 3)", "Share of the limit"]
    table("One iteration, ms", header, iterations(grid, 0.5 if shrink == 1 else 0.05, *rates))
    header = ["n × d, k", "jaxem (H100 target ≤ 25)", "Share of the limit"]
    large = max(1_000_000 // shrink, 8192), 128, max(1024 // shrink, 32)
    table("One spherical iteration, ms", header, spherical(*large, *rates))
    header = ["Datasets", "jaxem", "gmmx", "Ratio (H100 target ≥ 3)"]
    table("30 iterations under vmap, ms", header, [many_datasets(max(10_000 // shrink, 2), 1000, 4, 4)])


if __name__ == "__main__":
    main()
