"""Clocks, problems and tables that all the suites share."""

import time

import jax
import numpy as np


def seconds(function):
    """One call, with JAX's asynchronous work waited for."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def warm(function, repeats=3):
    """The best of a few calls, after one that may compile."""
    seconds(function)
    return min(seconds(function) for _ in range(repeats))


def per_iteration(run, budget=0.25, repeats=2):
    """Seconds per iteration of `run(iterations)`: the slope between a short and a long run, so set-up is left out."""
    short = warm(lambda: run(1), repeats)
    more = int(np.clip(budget / short, 3, 200))
    while (long := min(seconds(lambda: run(1 + more)) for _ in range(repeats))) < 2 * short and more < 1000:  # noqa: B023
        more *= 3  # until the iterations outweigh the set-up and its noise
    return (long - short) / more


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def table(title, header, rows):
    """Print a Markdown table, a row as soon as it is measured, and return the rows."""

    def line(cells):
        print("| " + " | ".join(_text(cell) for cell in cells) + " |", flush=True)

    print(f"\n### {title}\n")
    line(header)
    print("|" + "---|" * len(header))
    kept = []
    for row in rows:
        line(row)
        kept.append(row)
    return kept


def _text(cell):
    if isinstance(cell, float | np.floating):
        return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"
    return "–" if cell is None else str(cell)
