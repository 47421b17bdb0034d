"""The M-step of probabilities that sum to 1: mixing weights, transitions and the outcomes of a category."""

from typing import Any

import jax.numpy as jnp
from jax import Array


def maximize_shares(logits: Array, counts: Array, free: Any, least: float) -> Array:
    """The logs of each count's share along the last axis, held at the floor `least`.

    Entries that are not `free` take no share, since `constrain` then scales the rest to what the fixed ones leave.
    A distribution that has next to no counts keeps its `logits`.

    Args:
        counts: With those that a prior adds. A concentration under 1 can make one negative, and then it is 0.
    """
    counts = jnp.where(jnp.broadcast_to(free, counts.shape), jnp.maximum(counts, 0), 0)
    total = counts.sum(-1, keepdims=True)
    empty = total < jnp.finfo(counts.dtype).tiny ** 0.5  # the derivative of a share divides by its square
    return jnp.where(empty, logits, jnp.log(jnp.maximum(counts / jnp.where(empty, 1, total), least)))
