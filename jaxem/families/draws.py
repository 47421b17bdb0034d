"""Draws from gamma, Poisson and binomial distributions, each cell with parameters of its own.

JAX's rejection samplers run a loop for each cell, or make passes over all cells until the last is accepted, and they
cancel in float32 for large parameters. These work on a tile at a time, so that a pass is short and stays in the cache.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.rows import map_rows
from jaxem.numerics.control import any_lane
from jaxem.numerics.pytree import epsilon
from jaxem.numerics.special import offset_deviance, whole_remainder

T = TypeVar("T")

_WIDTH = 64  # gives short tiles: each takes as many rounds as its unluckiest cell
_LEAST_FOR_REJECTION = 10  # the least mean count for which Hörmann's hat covers the distribution

Uniforms = Callable[[Any], tuple[Array, Array]]
"""From the number of a round to two draws between 0 and 1 for each cell of a tile."""


def _by_tile(draw: Callable[..., T], key: Array, *params: Array) -> T:
    """`draw(uniforms, *params)` of each tile of cells. A cell's draws do not depend on the size of the tiles."""
    cells = jnp.broadcast_arrays(*lax.stop_gradient(params))
    size, dtype = cells[0].size, cells[0].dtype

    def visit(tile: tuple[Array, ...]) -> T:
        return draw(functools.partial(_uniforms, tile[0], tile[1], dtype), *tile[2:])

    seeds = jax.random.bits(key, (size,), jnp.uint32), jnp.arange(size, dtype=jnp.uint32)
    draws = map_rows(visit, (*seeds, *map(jnp.ravel, cells)), _WIDTH)
    return jax.tree.map(lambda leaf: leaf.reshape(cells[0].shape), draws)


def _uniforms(seed: Array, number: Array, dtype: Any, turn: Any) -> tuple[Array, Array]:
    """Two draws for each cell, at the midpoints of equal bins.

    JAX's generator would take most of a round's time. So it gives each cell one seed, which makes the cells
    independent, and a cell's own few draws come from that as in SplitMix (Steele, Lea and Flood, 2014).
    """

    def bits(j: int, count: int) -> Array:
        word = _scramble(_scramble(seed + (4 * jnp.uint32(turn) + j) * np.uint32(0x9E3779B9)) + number)
        return (word >> (32 - count)).astype(jnp.int32).astype(dtype)

    def uniform(j: int) -> Array:
        if dtype == jnp.float32:
            return (bits(j, 23) + 0.5) * 2.0**-23
        return (bits(j, 26) + (bits(j + 2, 26) + 0.5) * 2.0**-26) * 2.0**-26

    return uniform(0), uniform(1)


def _scramble(word: Array) -> Array:
    """The finaliser of MurmurHash3: a permutation in which each bit of the word affects all of the result."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def _reject(propose: Callable[..., tuple[Array, Array]], uniforms: Uniforms, start: Array, pending: Array) -> Array:
    """The first accepted proposal of each pending cell, from round 1 on. `propose` also says which it rejects."""

    def again(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turn, x, pending = state
        proposal, rejected = propose(*uniforms(turn))
        return turn + 1, jnp.where(pending, proposal, x), pending & rejected

    return lax.while_loop(lambda state: state[2].any(), again, (jnp.uint32(1), start, pending))[1]


def log_gamma_ratio(key: Array, shape: Array) -> Array:
    """log(x / shape) for gamma draws x of rate 1. It neither underflows for small shapes, nor rounds to 0 for large.

    It is differentiable by the shape. A draw of shape a < 1 is one of shape a + 1, times a uniform to the power 1 / a.
    """
    small = shape < 1
    raised = jnp.where(small, shape + 1, shape)
    ratio, log_uniform = _by_tile(
        lambda uniforms, a: (_marsaglia_tsang(uniforms, a), jnp.log(uniforms(0)[0])), key, raised
    )
    return _with_shape_slope(raised, ratio) + jnp.where(small, jnp.log1p(1 / shape) + log_uniform / shape, 0)


def _marsaglia_tsang(uniforms: Uniforms, shape: Array) -> Array:
    """`log_gamma_ratio` for shapes of at least 1 (Marsaglia and Tsang, 2000)."""
    d = shape - 1 / 3

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        z = 2**0.5 * lax.erf_inv(2 * u - 1)
        w = z * lax.rsqrt(9 * d)
        excess = z * z / 2 - d * offset_deviance(w * (3 + w * (3 + w)), (1 + w) ** 3)
        return w, (w <= -1) | (jnp.log(v) > excess)

    return 3 * jnp.log1p(_reject(propose, uniforms, 0 * shape, jnp.isfinite(shape))) + jnp.log1p(-1 / (3 * shape))


@jax.custom_jvp
def _with_shape_slope(shape: Array, ratio: Array) -> Array:
    """The draws, with the derivative that keeps their cdf constant (Figurnov, Mohamed and Mnih, 2018)."""
    return ratio


@_with_shape_slope.defjvp
def _shape_slope(primals: Any, tangents: Any) -> tuple[Array, Array]:
    shape, ratio = primals
    x = shape * jnp.exp(ratio)
    return _with_shape_slope(*primals), (lax.random_gamma_grad(shape, x) / x - 1 / shape) * tangents[0]


def poisson(key: Array, rate: Array) -> Array:
    """Counts, as floats."""

    def draw(uniforms: Uniforms, rate: Array) -> Array:
        return _counts(uniforms, rate, jnp.zeros_like(rate), -rate, lambda x: _log_poisson(x, rate))

    return _by_tile(draw, key, rate)


def binomial(key: Array, trials: Array, success: Array, failure: Array) -> Array:
    """Successes, as floats. The rarer outcome is drawn, since its probability keeps its digits."""

    def draw(uniforms: Uniforms, trials: Array, p: Array) -> Array:
        def log_prob(x: Array) -> Array:
            """Two Poisson counts, given their sum."""
            others = _log_poisson(jnp.maximum(trials - x, 0), trials * (1 - p), x - trials * p)
            return jnp.where(x > trials, -jnp.inf, _log_poisson(x, trials * p) + others)

        return jnp.minimum(_counts(uniforms, trials * p, p, trials * jnp.log1p(-p), log_prob), trials)

    rarer = _by_tile(draw, key, trials, jnp.minimum(success, failure))
    return jnp.where(success > failure, trials - rarer, rarer)


def multinomial(key: Array, trials: Array, probs: Array) -> Array:
    """(n, d) counts for (n,) trials. Each column is binomial, out of the trials that those before it leave."""
    rest = jnp.cumsum(probs.T[::-1], 0)[::-1]

    def column(left: Array, own: tuple[Array, ...]) -> tuple[Array, Array]:
        key, success, failure = own
        counts = binomial(key, left, success / (success + failure), failure / (success + failure))
        return left - counts, counts

    last, others = lax.scan(column, trials, (jax.random.split(key, len(rest) - 1), probs.T[:-1], rest[1:]))
    return jnp.concatenate([others, last[None]]).T


def _log_poisson(x: Array, mean: Array, short: Array | None = None) -> Array:
    """`short` is mean − x, if the caller knows it more exactly."""
    safe = jnp.maximum(x, 1)
    inverse = 1 / safe
    misfit = safe * offset_deviance((mean - x if short is None else short) * inverse, mean * inverse)
    return jnp.where(x > 0, -misfit - whole_remainder(safe, inverse), -mean)


def _counts(uniforms: Uniforms, mean: Array, p: Array, log_zero: Array, log_prob: Callable[[Array], Array]) -> Array:
    """Binomial draws for p ≤ 1/2, which are Poisson at p = 0. `log_prob` may be off by a constant.

    Small means invert the cdf, and the others use transformed rejection (Hörmann, 1993).
    """
    small, deviation = mean < _LEAST_FOR_REJECTION, jnp.sqrt(mean * (1 - p))
    b = 1.15 + 2.53 * deviation
    a, whole = -0.0873 + 0.0248 * b + 0.01 * p, jnp.floor(mean)
    log_height = log_prob(jnp.floor(mean + p)) + jnp.log((2.83 + 5.1 / b) * deviation)

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        edge = jnp.minimum(u, 1 - u)
        x = whole + jnp.floor((2 * a / edge + b) * (u - 0.5) + (mean - whole + 0.5))
        return x, (x < 0) | (jnp.log(v / (a / edge**2 + b)) + log_height > log_prob(x))

    def invert() -> Array:
        return jnp.where(small, _invert(uniforms(0)[0], mean, p, log_zero), mean)

    return _reject(
        propose, uniforms, lax.cond(any_lane(small.any()), invert, lambda: mean), ~small & jnp.isfinite(mean)
    )


def _invert(u: Array, mean: Array, p: Array, log_zero: Array) -> Array:
    """The count whose cdf first reaches u, for a small mean."""
    prob, count, odds = jnp.exp(log_zero), jnp.zeros_like(u), 1 / (1 - p)
    for x in range(34 if u.dtype == jnp.float32 else 48):  # past these a Poisson of mean 10 has less than eps left
        u -= prob
        prob *= (mean - x * p) * (odds * (1 / (x + 1)))
        # Rounding may leave a u near 1 unspent, which must not run on into the far tail.
        count += ((u > 0) & (prob > epsilon(u) / 16)).astype(count.dtype)
    return count
