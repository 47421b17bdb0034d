"""Weighted subsamples that keep rare rows."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.arrays import Data
from jaxem.numerics.control import across


def draw(data: Data, importance: Array, size: int, key: Array, axis_name: object = None) -> Data:
    """About `size` rows from all shards, drawn by weight × importance and reweighted to be unbiased.

    Row i falls in stratum i mod size and each stratum gives one row, so sorted data are covered evenly,
    no row comes twice, and nothing is sorted.
    """
    if axis_name is not None:
        size = math.ceil(size / lax.axis_size(axis_name))
    n = len(importance)
    size = min(size, n)
    scores = jnp.pad(data.weights * importance, (0, -n % size)).reshape(-1, size)
    totals = scores.sum(0)
    threshold = totals * (1 - jax.random.uniform(key, (size,), scores.dtype))

    def visit(carry: tuple[Array, Array], layer: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        (passed, chosen), (index, score) = carry, layer
        return (passed + score, jnp.where((passed < threshold) & (score > 0), index, chosen)), None

    start = (0 * totals, jnp.zeros_like(totals, jnp.int32))
    layer = lax.scan(visit, start, (jnp.arange(len(scores), dtype=jnp.int32), scores))[0][1]
    index = layer * size + jnp.arange(size, dtype=jnp.int32)
    sample = jax.tree.map(lambda leaf: leaf[index], data).replace(weights=totals / importance[index])
    return sample if axis_name is None else jax.tree.map(lambda leaf: _gather(leaf, axis_name), sample)


def _gather(leaf: Array, axis_name: object) -> Array:
    """Like `all_gather`, but JAX knows that all shards hold the same result."""
    mine = jnp.arange(lax.axis_size(axis_name)) == lax.axis_index(axis_name)
    slots = jnp.where(mine.reshape(-1, *[1] * leaf.ndim), leaf, 0)
    return lax.psum(slots, axis_name).reshape(-1, *leaf.shape[1:]).astype(leaf.dtype)


def relative(score: Array, weights: Array, axis_name: object = None) -> Array:
    """A score that is at least 0, scaled to a weighted mean of 1."""
    total, weight = across(lax.psum, (jnp.sum(weights * score), weights.sum()), axis_name)
    return jnp.where(total > 0, score * (weight / total), 0)
