"""A fit streamed from disk beside the fit in memory, and float32 sums over many rows beside float64 ones.

It writes a temporary file of 32 bytes a row, in the folder that TMPDIR names, and deletes it.
"""

import argparse
import contextlib
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxem
from benchmarks.timing import per_iteration, table

D, K, PIECE = 8, 16, 10**6
CENTRES = 10 + 2 * np.random.default_rng(0).normal(size=(K, D))


def problem(structure):
    model = jaxem.Mixture(jaxem.Gaussian(structure), K)
    mean = CENTRES + 0.2 * np.random.default_rng(1).normal(size=(K, D))
    return model, model.params(weights=np.full(K, 1 / K), components={"mean": mean, "covariance": np.eye(D)})


def piece():
    rng = np.random.default_rng(2)
    return (CENTRES[rng.integers(K, size=PIECE)] + rng.normal(size=(PIECE, D))).astype(np.float32)


def write(path, n):
    """Copies of one piece. Their rounding errors add up rather than cancel, and the exact answer is the piece's."""
    rows = piece()
    with path.open("wb") as file:
        for _ in range(n // PIECE):
            rows.tofile(file)


def from_disk(path, n):
    return np.memmap(path, np.float32, "r", shape=(n, D))


def streamed(path, n, structure, steps):
    """Seconds per pass, and the process's peak memory in GB. Runs in a process of its own."""
    (model, start), began = problem(structure), []

    def batches():
        began.append(time.perf_counter())
        if len(began) == steps + 2:
            raise InterruptedError  # the last pass, for the log-likelihood, is not timed
        return from_disk(path, n)

    jaxem.fit_stream(model, from_disk(path, PIECE), init=start, algorithm=jaxem.EM(), tol=0, max_steps=1)  # compiles
    with contextlib.suppress(InterruptedError):
        jaxem.fit_stream(model, batches, init=start, algorithm=jaxem.EM(), tol=0, max_steps=steps)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])  # in kB, mapped files included
    return np.median(np.diff(began[1:])), peak / 1e6  # the first pass checks the data


def speeds(path, n):
    for structure in ("full", "diag"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            tenth = pool.submit(streamed, path, n // 10, structure, 3).result()[0]
            whole, memory = pool.submit(streamed, path, n, structure, 3).result()
        (model, start), x = problem(structure), jnp.asarray(from_disk(path, min(n, 10 * PIECE)))

        def run(steps, model=model, start=start, x=x):
            return jaxem.fit(model, x, init=start, algorithm=jaxem.EM(), tol=0, max_steps=steps)

        held = len(x) / per_iteration(run, budget=1, repeats=2)
        yield structure, memory, n / whole / 1e6, held / 1e6, f"{n / whole / held:.0%}", whole / tenth


def accuracy(path, n):
    model = problem("diag")[0]
    near = jaxem.fit(model, piece(), init=problem("diag")[1], tol=1e-7).params
    result = jaxem.fit_stream(model, from_disk(path, n), init=near)
    with jax.enable_x64(True):
        exact = jaxem.fit(model, piece().astype(float), init=near, tol=1e-15)
        total = float(exact.log_likelihood) * (n // PIECE)
        ours, theirs = (
            [np.asarray(value, float) for value in (p.weights, p.components.mean, p.components.variance)]
            for p in (result.params, exact.params)
        )
    errors = [np.abs(a / b - 1).max() for a, b in zip(ours, theirs, strict=True)]
    yield bool(result.converged), int(result.num_passes), abs(float(result.log_likelihood) / total - 1), *errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=100, help="of rows; a multiple of 10")
    n = parser.parse_args().millions * PIECE
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder) / "rows.f32", n)
        table(
            f"{n:,} × {D} rows from a memory map, k = {K}, with the file in the page cache as far as it fits",
            [
                "Covariance",
                "Peak GB (target ≤ 1.5)",
                "Streamed, million rows/s",
                "In memory, on 10 million rows",
                "Share (target ≥ 70%)",
                "Time for ten times the rows (target ≤ 11)",
            ],
            speeds(path, n),
        )
        table(
            f"The float32 fit to {n:,} streamed rows, from near the maximum: relative error against float64",
            ["Converged", "Passes", "Log-likelihood", "Weights", "Means", "Variances"],
            accuracy(path, n),
        )


if __name__ == "__main__":
    main()
