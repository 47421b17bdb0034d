"""From observed `Data` to `Rows`: counted, checked and tiled."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.data import Data, num_rows
from jaxem.core.family import Faults
from jaxem.core.rows import Rows, across
from jaxem.core.tiling import cut, tile_count


def as_rows(
    data: Data,
    dtype: Any,
    axis_name: Any,
    faults_of: Callable[[Data], Faults],
    width: int,
    most: int | None,
    once: bool,
) -> Rows:
    """The rows in tiles of about `most`, or of the size that suits the device when each takes `width` numbers."""
    if (n := num_rows(data)) == 0:
        raise ValueError("The data are empty: they have no rows.")
    if data.weights is None:
        faults, weights, stand_in = [], jnp.ones(n, dtype), jax.tree.map(lambda leaf: leaf[0], data)
        total = count = jnp.asarray(n, dtype)
    else:
        faults, weights = [bad_weights(data.weights)], data.weights.astype(dtype)
        data, stand_in = _fill_absent(data.replace(weights=None), weights > 0, axis_name)
        total, count = weights.sum(), (weights > 0).sum().astype(dtype)
    invalid = functools.reduce(operator.or_, (mask.any() for mask in [*faults, *faults_of(data).values()]))
    total, count, invalid = across(lax.psum, (total, count, invalid.astype(dtype)), axis_name)

    pieces = math.ceil(n / most) if most else tile_count(n, width, turned=not once)
    aligned = most is None or most >= 256  # a few rows may be long ones, such as sequences
    tiles = cut(data.replace(weights=weights), stand_in.replace(weights=0), pieces, not once, aligned)
    return Rows(tiles, total, count, (invalid == 0) & (total > 0), jnp.zeros((), dtype), n, axis_name, turned=not once)


def bad_weights(weights: Array) -> Array:
    return ~(jnp.isfinite(weights) & (weights >= 0))


def _fill_absent(data: Data, present: Array, axis_name: Any) -> tuple[Data, Data]:
    """Overwrite rows of weight 0, which may hold anything, with a row that counts. Also returns that row."""
    stand_in = jax.tree.map(lambda leaf: leaf[jnp.argmax(present)], data)
    if axis_name is not None:  # a shard may hold padding only
        donor = jnp.argmax(lax.all_gather(present.any(), axis_name))
        stand_in = jax.tree.map(lambda row: lax.all_gather(row, axis_name)[donor], stand_in)

    def fill(leaf: Array, row: Array) -> Array:
        return jnp.where(present.reshape(-1, *[1] * row.ndim), leaf, row)

    return jax.tree.map(fill, data, stand_in), stand_in
