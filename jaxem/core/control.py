"""Compilation, and branches that stay branches under `vmap`."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax import Array, lax

from jaxem.core.pytree import select

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# For tiny data: XLA's older code generator, which left with JAX 0.10, takes 40% less time and makes slower code.
QUICK_CODE = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None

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


def compiled(*static: str, options: dict[str, Any] | None = None) -> Callable[[F], F]:
    """`jax.jit` with these static arguments, and with full products: GPUs and TPUs round them by default.

    A function with compiler `options` can be called only where `runs_now` holds.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def precise(*args: Any, **kwargs: Any) -> Any:
            _make_room()  # runs only when tracing
            with jax.default_matmul_precision("highest"):
                return function(*args, **kwargs)

        _jitted.append(jax.jit(precise, static_argnames=static, compiler_options=options))
        return _jitted[-1]

    return decorate


def is_concrete(tree: Any) -> bool:
    """Whether the values can be read now, as they cannot inside a transformation."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def runs_now(tree: Any) -> bool:
    """Whether a call with these arguments would run at once. Inside `jit` even one with constants is only traced."""
    return is_concrete((tree, jax.device_put(0)))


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
    return lax.cond(any_lane(condition), lambda: select(condition, update(state), state), lambda: state)
