"""The least variance that recorded values can support.

A column recorded in steps of h cannot support a variance under h² / 2π: a narrower normal density would give one
value a probability above 1. The bound follows the column's units, and is 0 for continuous data.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxem.numerics.control import across
from jaxem.numerics.pytree import Node, Stats, epsilon, nodes_where

FEWEST_OBSERVATIONS = 8  # fewer values than this may lie on a grid by chance
_OFF_GRID = 1e-3  # in steps: how far from the grid a value must lie to refute it, beyond rounding error


class _Grid(Node):
    """The coarsest grid that holds the values seen so far, for each column.

    Attributes:
        tile: The next tile to look at.
        origin: One of the values, or NaN if none has been seen.
        step: Infinite while all values are equal, and 0 if they lie on no grid.
        error: The rounding error of `step`.
    """

    tile: Array
    origin: Array
    step: Array
    error: Array


def grid_floor(cells: Callable[[Any], Array], count: Any, axis_name: Any = None) -> Array:
    """(d,) h² / 2π for each column, from `count` tiles whose (d, t) `cells` are given by number. NaN is left out.

    The step h is the greatest common divisor of the differences between values, by Euclid's algorithm. Continuous
    columns are refuted within the first tile, and the others are then not read.
    """
    first = lax.stop_gradient(cells(0))
    eps = epsilon(first)

    def refine(grid: _Grid) -> _Grid:
        x = lax.stop_gradient(cells(grid.tile))
        # The value nearest to 0 has the least rounding error.
        origin = jnp.where(jnp.isnan(grid.origin), _at_least(jnp.abs(x), x)[1], grid.origin)
        step, offset = grid.step[:, None], jnp.abs(x - origin[:, None])
        steps = jnp.round(offset / step)
        rest = jnp.abs(offset - jnp.where(steps > 0, steps * step, 0))
        error = eps * (jnp.abs(x) + jnp.abs(origin[:, None])) + steps * grid.error[:, None]
        refutes = jnp.where(jnp.isinf(step), rest > 0, rest > 4 * error + _OFF_GRID * step) & (step > 0)
        # Of equal remainders take the most exact, and not that of a far value such as the code -999.
        bound, error = _at_least(jnp.where(refutes, rest + 2 * error, jnp.nan), error)
        finer = bound - 2 * error
        moved = finer < grid.step
        # A step that is too inexact to be tested over the length of the last one is no evidence of a grid.
        testable = finer > 64 * error * jnp.where(jnp.isinf(grid.step), 1, grid.step / finer)
        step = jnp.where(moved, jnp.where(testable, finer, 0), grid.step)
        return _Grid(grid.tile + (~moved.any()).astype(jnp.int32), origin, step, jnp.where(moved, error, grid.error))

    zeros = jnp.zeros_like(first, shape=len(first))
    start = _Grid(jnp.zeros_like(first, jnp.int32, shape=()), zeros + jnp.nan, zeros + jnp.inf, zeros)
    grid = lax.while_loop(lambda grid: (grid.tile < count) & jnp.any(grid.step > 0), refine, start)
    step, size = across(lax.pmin, (grid.step, jnp.abs(grid.origin)), axis_name)
    # A constant column shows no step. It is taken as recorded in whole numbers, or in its own size if that is less.
    step = jnp.where(jnp.isinf(step), jnp.where((size > 0) & (size < 1), size, 1), step)
    return step**2 / (2 * math.pi)


def _at_least(keys: Array, values: Array) -> tuple[Array, Array]:
    """Each row's least key that is not NaN, and the value beside it; infinity and NaN if there is none."""

    def less(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return lax.select(b[0] < a[0], b[0], a[0]), lax.select(b[0] < a[0], b[1], a[1])

    nothing = jnp.array(jnp.inf, keys.dtype), jnp.array(jnp.nan, keys.dtype)
    return lax.reduce((jnp.where(jnp.isnan(keys), jnp.inf, keys), values), nothing, less, (1,))


def variance_floor(stats: Stats, min_variance: Any = None) -> Array | None:
    """(d,) or (1,) the floor for an M-step: the user's `min_variance`, or else the one that the statistics carry."""
    total = stats["count"].sum()
    if min_variance is not None:
        return jnp.asarray(min_variance, total.dtype).reshape(1)
    return lax.stop_gradient(stats["floor"] / jnp.where(total > 0, total, 1)) if "floor" in stats else None


def shares_floor(model: Node) -> bool:
    """Whether a family in the model applies the smallest of its columns' floors to all of them."""
    return bool(nodes_where(lambda node: getattr(node, "has_one_floor", False), model))


def chosen_floors(model: Node) -> list[Any]:
    """Every `min_variance` that the user gave to a family in the model."""
    families = nodes_where(lambda node: getattr(node, "min_variance", None) is not None, model)
    return [family.min_variance for family in families]
