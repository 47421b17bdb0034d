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
from jaxem.core.tiling import Use, cut, tile_count


def as_rows(
    data: Data,
    dtype: Any,
    axis_name: Any,
    faults_of: Callable[[Data], Faults],
    witnesses: Callable[[Data], Data],
    width: int,
    most: int | None,
    use: Use,
) -> Rows:
    """The rows in turned tiles of about `most`, or in those that suit the use when each row takes `width` numbers."""
    if (n := num_rows(data)) == 0:
        raise ValueError("The data are empty: they have no rows.")
    pieces = math.ceil(n / most) if most else tile_count(data, width, use)
    if data.weights is None:
        faults, weights, stand_in = [], jnp.ones(n, dtype), jax.tree.map(lambda leaf: leaf[0], data)
        total = count = jnp.asarray(n, dtype)
    else:
        faults, weights = [bad_weights(data.weights)], data.weights.astype(dtype)
        if use is Use.EACH:
            weights = jnp.where(functools.reduce(operator.or_, faults_of(data).values(), weights != 0), weights, 1)
        data, stand_in = _fill_absent(data.replace(weights=None), weights > 0, axis_name)
        total, count = weights.sum(), (weights > 0).sum().astype(dtype)
    invalid = functools.reduce(operator.or_, (mask.any() for mask in [*faults, *faults_of(witnesses(data)).values()]))
    total, count, invalid = across(lax.psum, (total, count, invalid.astype(dtype)), axis_name)

    turned = use is Use.MANY or most is not None
    aligned = most is None or most >= 256  # a few rows may be long ones, such as sequences
    tiles = cut(data.replace(weights=weights), stand_in.replace(weights=0), pieces, turned, aligned)
    return Rows(tiles, total, count, (invalid == 0) & (total > 0), jnp.zeros((), dtype), n, axis_name, turned=turned)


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
