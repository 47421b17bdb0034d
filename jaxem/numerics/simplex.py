"""Probabilities that sum to 1: mixing weights, transitions, the outcomes of a category, and responsibilities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_SUM_TOLERANCE = 0.02  # probabilities that were copied from a printed table are rounded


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


def arg_max(logits: Array) -> Array:
    """The first largest entry along the first axis. Two plain reductions vectorise; `jnp.argmax` does not."""
    index = jnp.arange(len(logits), dtype=jnp.int32).reshape(-1, *[1] * (logits.ndim - 1))
    return jnp.min(jnp.where(logits == logits.max(0), index, len(logits) - 1), 0)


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


def share_rest(logits: Array, held: Array, free: Array, least: float, excluded: float) -> Array:
    """Log probabilities of the `free` entries, which share what the `held` ones leave, or at `least` that much.

    `held` has NaN where nothing is fixed. Entries that are not free get about the logit `excluded`.
    """
    rest = jnp.maximum(1 - jnp.nansum(held, -1, keepdims=True), least).astype(logits.dtype)
    return jnp.log(rest) + jax.nn.log_softmax(jnp.where(free, logits, excluded))


def check_sums(probs: Any, name: str) -> None:
    """Raise `ValueError` unless concrete probabilities sum to 1 along the last axis. NaN may make up the rest."""
    total, is_open = np.nansum(probs, -1), np.isnan(probs).any(-1)
    bad = np.any(probs < 0, -1) | np.where(is_open, total > 1 + 1e-6, np.abs(total - 1) > _SUM_TOLERANCE)
    if bad.any():
        raise ValueError(
            f"{name} must be at least 0 and sum to 1 along the last axis, or to less if some are NaN, "
            f"but hold {np.asarray(probs)[bad][0]}."
        )
