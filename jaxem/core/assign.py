"""From a tile's log p(x, z) to its responsibilities."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.tiling import Tile

Assign = Callable[[Array, Tile], tuple[Array, Array]]
"""From a tile's (k, t) log p(x, z): q times the rows' weights, and each row's term of -F."""


def softmax(logits: Array, weights: Array | float = 1.0) -> tuple[Array, Array]:
    """The posterior over the first axis, times `weights`, and the log of its normaliser."""
    peak = lax.stop_gradient(logits)
    if len(peak) <= 32:  # `max` must pass NaN on, which makes it three times as slow; `exp` passes it on anyway
        peak = lax.reduce(peak, np.array(-np.inf, peak.dtype), lambda a, b: lax.select(a > b, a, b), (0,))
    else:
        peak = peak.max(0)
    odds = jnp.exp(logits - peak[None])
    total = odds.sum(0)
    return odds * (weights / total)[None], peak + jnp.log(total)


def posterior_assignment(logits: Array, tile: Tile) -> tuple[Array, Array]:
    return softmax(logits, tile.weights)


def arg_max(logits: Array) -> Array:
    """The first largest entry along the first axis. Two plain reductions vectorise; `jnp.argmax` does not."""
    index = jnp.arange(len(logits), dtype=jnp.int32).reshape(-1, *[1] * (logits.ndim - 1))
    return jnp.min(jnp.where(logits == logits.max(0), index, len(logits) - 1), 0)
