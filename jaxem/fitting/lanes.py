"""Many fits at once.

A batched loop holds every lane's tile at once and runs each lane until the slowest has ended. So `vmap` of a
fit goes in batches that are just wide enough to keep the device busy.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxem.data.devices import device
from jaxem.data.rows import Rows
from jaxem.data.shards import lanes_apart
from jaxem.data.tiling import PARALLEL_TILES, runs_in_parallel, tile_size
from jaxem.numerics.control import device_of, is_concrete
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.model import Model, Prepared

T = TypeVar("T")


def split_lanes(model: Model, rows: Any, count: int, alike: bool = False) -> tuple[int, int]:
    """`(batches, lanes)` that cover `count` runs. Runs of `alike` length can go in batches that fill several cores."""
    most = 64
    if isinstance(model, ComponentModel):
        width, sizes = model.width(jax.eval_shape(Rows.data, rows)), device()
        together = tile_size(width) * (PARALLEL_TILES if alike and width <= sizes.alike_width else 1)
        most = min(max(together, sizes.batch_of_tiles // width), sizes.batch_of_fits // width) // rows.size
        most = most if most >= sizes.fewest_fits else 1
    batches = math.ceil(count / most)
    return batches, math.ceil(count / batches)


def for_many(rows: Prepared) -> Any:
    """Rows on which so many runs will be made that the fast kernel pays for its compilation."""
    return rows.replace(small=False) if isinstance(rows, Rows) else rows


def side_by_side(model: Model, rows: Any, width: int) -> Any:
    """Rows whose tiles keep several cores busy, where each is too small to be split among them."""
    with device_of(rows):
        return rows.replace(parallel=runs_in_parallel(width)) if model.rowwise and model.exact else rows


def in_lanes(solve: Callable[..., T], model: Model, rows: Prepared, start: Any, *args: Any) -> tuple[T, bool]:
    """`solve(model, rows, start, *args)`, which `vmap` will run in batches, and whether it closes over traced values.

    No derivative passes through it.
    """
    solve, args = jax.jit(solve), lax.stop_gradient((model, rows, start, *args))
    closures = not is_concrete(jax.make_jaxpr(solve)(*args).consts)  # a custom rule cannot follow those
    return lax.stop_gradient((solve if closures else _batched(solve))(*args)), closures


def _batched(solve: Callable[..., T]) -> Callable[..., T]:
    return lanes_apart(solve, functools.partial(_in_batches, solve))


def _in_batches(solve: Callable[..., T], lane: Callable[[Any], Any], count: int) -> T:
    """`solve(*lane(index))` for each index below `count`."""

    def one(index: Any, run: Callable[..., T]) -> T:
        model, rows, *rest = lane(index)
        return run(model, for_many(rows) if count > 16 else rows, *rest)

    model, rows, start = lane(0)[:3]  # not their shapes alone: `width` computes with `num_active`
    batches, lanes = split_lanes(model, rows, count, alike=start is not None)
    if lanes == 1:
        return lax.map(lambda index: one(index, _batched(solve)), jnp.arange(count))
    index = jnp.minimum(jnp.arange(batches * lanes), count - 1).reshape(batches, lanes)
    results = lax.map(jax.vmap(lambda index: one(index, solve)), index)
    return jax.tree.map(lambda leaf: leaf.reshape(batches * lanes, *leaf.shape[2:])[:count], results)
