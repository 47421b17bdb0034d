"""Many fits at once.

A batched loop holds every lane's tile at once and runs each lane until the slowest has ended. So `vmap` of a
fit goes in batches that are just wide enough to keep the device busy.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxem.core.control import is_concrete
from jaxem.core.latent import ComponentModel
from jaxem.core.model import Model
from jaxem.core.rows import Rows, tile_size

T = TypeVar("T")


def split_lanes(model: Model, rows: Any, count: int) -> tuple[int, int]:
    """`(batches, lanes)` that cover `count` runs."""
    most = 64
    if isinstance(model, ComponentModel):
        width = model.width(jax.eval_shape(Rows.data, rows))
        most = max(1, tile_size(width) // rows.size)
        if jax.default_backend() == "cpu" and most < 8:  # its batched products are slow; a narrow batch loses
            most = 1
    batches = math.ceil(count / most)
    return batches, math.ceil(count / batches)


def for_many(rows: Any) -> Any:
    """Rows on which so many runs will be made that the fast kernel pays for its compilation."""
    return rows.replace(few=False) if isinstance(rows, Rows) else rows


def in_lanes(solve: Callable[..., T], model: Model, rows: Any, *args: Any) -> T:
    """`solve(model, rows, *args)`, which `vmap` will run in batches."""
    solve = jax.jit(solve)
    if not is_concrete(jax.make_jaxpr(solve)(model, rows, *args).consts):
        return solve(model, rows, *args)  # a user's function closes over a tracer, which a custom rule cannot follow
    return _batched(solve)(model, rows, *args)


def _batched(solve: Callable[..., T]) -> Callable[..., T]:
    function = jax.custom_batching.custom_vmap(solve)

    @function.def_vmap
    def rule(count: int, batched: list[Any], *args: Any) -> tuple[T, Any]:
        def lane(index: Any) -> list[Any]:
            return jax.tree.map(lambda leaf, mapped: leaf[index] if mapped else leaf, list(args), batched)

        def one(index: Any, run: Callable[..., T]) -> T:
            model, rows, *rest = lane(index)
            return run(model, for_many(rows) if count > 16 else rows, *rest)

        model, rows = jax.eval_shape(lambda: lane(0)[:2])
        batches, lanes = split_lanes(model, rows, count)
        if lanes == 1:
            results = lax.map(lambda index: one(index, _batched(solve)), jnp.arange(count))
        else:
            index = jnp.minimum(jnp.arange(batches * lanes), count - 1).reshape(batches, lanes)
            results = lax.map(jax.vmap(lambda index: one(index, solve)), index)
            results = jax.tree.map(lambda leaf: leaf.reshape(batches * lanes, *leaf.shape[2:])[:count], results)
        return results, jax.tree.map(lambda _: True, results)

    return function
