"""A progress bar that compiled code can move."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.protocols.model import Prepared

_open_bars: list[Any] = []  # at most one. It opens with a fit's first step, whenever the compiled fit is called.


def require_tqdm() -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("progress=True needs tqdm: pip install 'jaxem[progress]'.") from error
    return tqdm


def show_step(energy: Array, rows: Prepared) -> None:
    """Count a step, and show F."""
    jax.debug.callback(_count, _least(lax.stop_gradient(energy)), _shard(rows))


def show_end(energy: Array, rows: Prepared) -> None:
    """Close the bar, once the final F is known."""
    jax.debug.callback(_close, _least(lax.stop_gradient(energy)), _shard(rows))


def _count(energy: Array, shard: Array) -> None:
    if shard == 0:
        if not _open_bars:
            _open_bars.append(require_tqdm()(desc="fit", unit=" steps"))
        _open_bars[0].set_postfix_str(f"F = {float(energy):.7g}", refresh=False)
        _open_bars[0].update()


def _close(energy: Array, shard: Array) -> None:
    if shard == 0 and _open_bars:
        _open_bars[0].set_postfix_str(f"F = {float(energy):.7g}", refresh=False)
        _open_bars.pop().close()


def _shard(rows: Prepared) -> Any:
    axis_name = getattr(rows, "axis_name", None)
    return 0 if axis_name is None else lax.axis_index(axis_name)


@jax.custom_batching.custom_vmap
def _least(energy: Array) -> Array:
    """The least over the lanes of any enclosing `vmap`, which would otherwise call back once for each."""
    return energy


@_least.def_vmap
def _across_lanes(axis_size: int, batched: list[bool], energy: Array) -> tuple[Array, bool]:
    return _least(jnp.nanmin(energy)), False
