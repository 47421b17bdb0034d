"""Compilation; control flow for plain calls and traced ones alike; and branches that stay branches under `vmap`."""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import subjaxprs

from jaxem.numerics.pytree import Tree, tree_where

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_MAPS = Path("/proc/self/maps")
_most_maps = 45_000
_jitted: list[Any] = []


def _count_maps() -> int:
    return _MAPS.read_bytes().count(b"\n")


def _make_room() -> None:
    """Forget compiled code before it can crash the process.

    A compiled fit holds about a thousand memory maps, and Linux allows a process 65,530 by default.
    """
    global _most_maps
    if _MAPS.exists() and _count_maps() > _most_maps:
        for function in _jitted:
            function.clear_cache()
        _most_maps = max(_most_maps, _count_maps() + 5000)  # the rest are not ours, so do not clear at every call


def in_own_settings(function: F) -> F:
    """The function, under the settings that this library is written for, whatever the caller's are.

    GPUs and TPUs round matrix products by default, and a user may have made JAX's broadcasting or promotion strict.
    """

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return function(*args, **kwargs)

    return wrapped  # type: ignore[return-value]


def on_cpu() -> bool:
    """Whether the default device is a CPU. `jit` traces a function anew when that device changes."""
    chosen = jax.default_device.value
    return (jax.default_backend() if chosen is None else getattr(chosen, "platform", chosen)) == "cpu"


def device_of(tree: Tree) -> contextlib.AbstractContextManager[Any]:
    """A context whose default device is of the kind that the tree's arrays are committed to, if any are."""
    if jax.default_backend() != "cpu":  # else there is no other kind
        for leaf in jax.tree.leaves(tree):
            if isinstance(leaf, Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
                own: Any = next(iter(leaf.sharding.addressable_devices))
                return contextlib.nullcontext() if (own.platform == "cpu") == on_cpu() else jax.default_device(own)
    return contextlib.nullcontext()


def compiled(*static: str) -> Callable[[F], F]:
    """`jax.jit` with these static arguments, `in_own_settings`, and traced for the `device_of` its arguments."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            _make_room()
            return function(*args, **kwargs)

        @functools.wraps(function)
        def placed(*args: Any, **kwargs: Any) -> Any:
            with device_of((args, kwargs)):
                return jitted(*args, **kwargs)

        _jitted.append(jitted := jax.jit(in_own_settings(traced), static_argnames=static))
        vars(placed).update(jitted=jitted, eval_shape=jitted.eval_shape, lower=jitted.lower)
        return placed  # type: ignore[return-value]

    return decorate


def is_concrete(tree: Any) -> bool:
    """Whether the values can be read now, as they cannot inside a transformation."""
    return not any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, jax.tree.leaves(tree))))


def runs_now(tree: Any) -> bool:
    """Whether a call with these arguments would run at once. Inside `jit` even one with constants is only traced."""
    return is_concrete((tree, jax.device_put(0)))


def is_mapped(leaf: Array) -> bool:
    """Whether the array has a lane for each entry of an enclosing `vmap`, with no `jit` in between."""
    calls, identity = [], jax.custom_batching.custom_vmap(lambda leaf: leaf)

    @identity.def_vmap
    def rule(size: int, batched: list[bool], leaf: Array) -> tuple[Array, bool]:
        calls.append(batched[0])
        return leaf, batched[0]

    identity(lax.stop_gradient(leaf))
    return any(calls)


def largest_array(function: Callable[..., Any], argument: Tree, length: int | None = None) -> int:
    """The size of the largest array that the function makes, before XLA fuses any away.

    With a `length`, only arrays that have an axis of that length count.
    """

    def largest(jaxpr: Any) -> int:
        shapes = (getattr(variable.aval, "shape", ()) for equation in jaxpr.eqns for variable in equation.outvars)
        own = (math.prod(shape) for shape in shapes if length is None or length in shape)
        return max([1, *own, *map(largest, subjaxprs(jaxpr))])

    return largest(jax.make_jaxpr(function)(argument).jaxpr)


@jax.custom_batching.custom_vmap
def any_lane(condition: Array) -> Array:
    """Whether the condition holds in any lane of the enclosing `vmap`s.

    `lax.cond` runs both branches for a batched predicate, and only one for this.
    """
    return condition


@any_lane.def_vmap
def _across_lanes(axis_size: int, batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return any_lane(condition.any()), False


def when(condition: Array, update: Callable[[T], T], state: T) -> T:
    """`update(state)` if the condition holds, else `state`. Costs nothing when no lane needs it."""
    return lax.cond(any_lane(condition), lambda: tree_where(condition, update(state), state), lambda: state)


# Steering. Code that decides between compiled pieces uses these, and an `xp` from `array_module`. In a plain call
# it then runs in Python on NumPy scalars and compiles nothing; under a transformation it traces.


def array_module(*trees: Any) -> Any:
    """NumPy if the values can be read now, and else `jax.numpy`."""
    return np if is_concrete(trees) else jnp


def fetch(tree: T) -> T:
    """The tree in NumPy, if it can be read now."""
    return jax.tree.map(np.asarray, tree) if is_concrete(tree) else tree


def on_device(tree: T) -> T:
    """The inverse of `fetch`."""
    leaves, structure = jax.tree.flatten(tree)
    moved = iter(jax.device_put([leaf for leaf in leaves if not isinstance(leaf, Array)]))  # one call is far quicker
    return jax.tree.unflatten(structure, [leaf if isinstance(leaf, Array) else next(moved) for leaf in leaves])


def repeat(xp: Any, goes_on: Callable[[T], Any], step: Callable[[T], T], state: T) -> T:
    """A while loop."""
    if xp is jnp:
        return lax.while_loop(goes_on, step, state)
    while goes_on(state):
        state = step(state)
    return state


def branch(condition: Any, update: Callable[[T], T], state: T) -> T:
    """`update(state)` if the condition holds, else `state`."""
    if isinstance(condition, jax.core.Tracer):
        return when(condition, update, state)
    return update(state) if condition else state


def choose(condition: Any, if_true: T, if_false: T) -> T:
    if isinstance(condition, jax.core.Tracer):
        return tree_where(condition, if_true, if_false)
    return if_true if condition else if_false


def placeholder(shapes: T) -> T:
    """Zeros of the shapes that `jax.eval_shape` returns, made without compiling."""

    def zeros(leaf: Any) -> Any:
        return (np if isinstance(leaf.dtype, np.dtype) else jnp).zeros(leaf.shape, leaf.dtype)  # a key is no NumPy type

    return jax.tree.map(zeros, shapes)


def across(collective: Callable[..., Any], value: T, axis_name: Any) -> T:
    """A collective such as `lax.psum` over the shards, if there are any."""
    return value if axis_name is None else collective(value, axis_name)


def varying_axes(tree: Tree) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which JAX knows the leaves to differ."""
    tracers = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.core.Tracer))
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in tracers))


def varying_like(params: Tree, rows: Array) -> Tree:
    """Inside `shard_map`, parameters that vary as the rows do, so that a gradient is not summed over the shards."""

    def vary(leaf: Array) -> Array:
        axes = tuple(varying_axes(rows) - varying_axes(leaf))
        return lax.pcast(leaf, axes, to="varying") if axes else leaf

    return jax.tree.map(vary, params)
