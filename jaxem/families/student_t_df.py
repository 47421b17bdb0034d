"""The terms of a t density that hold its degrees of freedom, and the step that fits them.

All is written in tail = 1 / df, in which the log density stays smooth up to the normal at 0. EM's own update of
df slows down as 1 / df², so the step here is Newton's, on the density itself (Liu and Rubin, 1994).
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.kernel import Stats
from jaxem.core.pytree import epsilon
from jaxem.families.special import stirling_series

LEAST_DF, MOST_DF = 0.1, 1e6


def decay(tail: Array, d: Array | int, stretch: Array) -> Array:
    """How far the log density has fallen at a squared distance δ, for stretch = log(1 + δ · tail)."""
    return 0.5 * (1 / tail + d) * stretch


def log_constant(tail: Array, d: Array) -> Array:
    """The log density at the centre, less a normal's. Differences of `gammaln` would cancel for large df."""
    return decay(tail, d, jnp.log1p(d * tail)) + _correction(tail, d)


def _correction(tail: Array, d: Array) -> Array:
    remainders = _stirling_remainder(2 * tail / (1 + d * tail)) - _stirling_remainder(2 * tail)
    return remainders - 0.5 * (jnp.log1p(d * tail) + d)


def _stirling_remainder(inverse: Array) -> Array:
    """log Γ(a) less Stirling's formula, for a = 1 / inverse. A small a is first raised by 8."""
    small = inverse > 1 / 8
    a = 1 / jnp.where(small, inverse, 1)
    rungs = a[..., None] + jnp.arange(8, dtype=a.dtype)
    ladder = jnp.sum((rungs + 0.5) * jnp.log1p(1 / rungs) - 1, -1)
    return stirling_series(jnp.where(small, 1 / (a + 8), inverse)) + jnp.where(small, ladder, 0)


def stretch_of(tail: Array, distance: Array) -> tuple[Array, Array]:
    """log(1 + δ · tail) and 1 / (1 + δ · tail). Undoing the rounding of the sum is faster than `log1p`."""
    y = distance * tail
    rounded = jnp.maximum(1 + y, 1 + epsilon(y))
    return y * jnp.log(rounded) / (rounded - 1), 1 / (1 + y)


def powers(tail: Array, distance: Array, stretch: Array, shrink: Array) -> tuple[Array, Array, Array]:
    """Three functions of δ in which `row_slopes` is linear. For a normal they are δ, δ² and δ³ / 3."""
    r = distance * shrink
    w = r * tail
    series = r**3 * (1 / 3 + w * (1 / 4 + w * (1 / 5 + w * (1 / 6 + w * (1 / 7)))))
    return r, r * r, jnp.where(w < epsilon(w) ** (1 / 6), series, (stretch - w - w * w / 2) * (1 / tail) ** 3)


def row_slopes(tail: Array, d: Array, first: Array, second: Array, third: Array) -> Stats:
    """Derivatives of -`decay` by the tail: the "score", minus the second one, and the score's by log δ."""
    return {
        "score": second / 4 + tail * third / 2 - d * first / 2,
        "curvature": third - d * second / 2,
        "coupling": ((1 + d * tail) * second - d * first) / 2,
    }


def constant_slopes(tail: Array, d: Array) -> Stats:
    """The "score" and "curvature" of `log_constant`."""

    def slope(tail: Array) -> Array:
        return jax.jvp(lambda tail: _correction(tail, d), (tail,), (jnp.ones_like(tail),))[1]

    first, second = jax.jvp(slope, (tail,), (jnp.ones_like(tail),))
    row = row_slopes(tail, d, *powers(tail, d, *stretch_of(tail, d)))
    return {"score": first - row["score"], "curvature": -second - row["curvature"]}


def information(tail: Array, d: int) -> Array:
    """Roughly the Fisher information of the tail. It is exact in the limits of small and large df."""
    return d * (d + 6) / ((1 + d * tail) * (2 + (d + 6) * tail))


def next_log_df(log_df: Array, stats: Stats, growth: Array, d: int) -> Array:
    """(k,) after a step from the anchor's `log_df`, given that log δ has since changed by about `growth`."""
    tail, live = jnp.exp(-log_df), stats["count"] > 0
    curvature = jnp.maximum(stats["curvature"], 0.5 * stats["count"] * information(tail, d))
    step = (stats["score"] + growth * stats["coupling"]) / jnp.where(curvature > 0, curvature, 1)
    # The slopes are the anchor's, so they count for less the more its scale was off.
    step = jnp.where(live, step / tail / (1 + 16 * growth**2), 0)
    # Towards the normal, outliers can make the curvature grow as df³. The step allows for the worst.
    change = jnp.where(step > 0, -jnp.log1p(jnp.maximum(step, 0)), 0.5 * jnp.log1p(-2 * jnp.where(step > 0, 0, step)))
    return jnp.clip(log_df + change, math.log(LEAST_DF), math.log(MOST_DF))
