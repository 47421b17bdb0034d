"""What is known of each row's component: (n,) numbers with -1 for unknown, or (n, k) factors on p(x, z)."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.numerics.checks import Faults


def observe(labels: Any, m: int, dtype: Any) -> Array:
    """Floats, so that a label such as 0.5 or NaN survives to be reported."""
    if not isinstance(labels, Array) or labels.ndim == 0 or labels.shape[1:] not in ((), (m,)):
        found = f"shape {labels.shape}" if isinstance(labels, Array) else f"a {type(labels).__name__}"
        raise ValueError(f"labels must be (n,) components or (n, {m}) factors, but got {found}.")
    return labels.astype(dtype)


def faults(labels: Array, included: Array) -> Faults:
    """`included` marks the components that a label may name."""
    m = len(included)
    if labels.ndim == 1:
        named = jnp.any((labels[:, None] == jnp.arange(m, dtype=labels.dtype)) & included, 1)
        return {
            f"has a label that is neither a component from 0 to {m - 1} nor -1 for unknown": ~named & (labels != -1)
        }
    return {
        "has a soft label that is negative, infinite or NaN": ~jnp.all(jnp.isfinite(labels) & (labels >= 0), 1),
        "has soft labels that are all 0, so that no component may hold it": ~jnp.any((labels > 0) & included, 1),
    }


def log_factors(labels: Array, m: int) -> Array:
    """(m, t) from a tile's labels, (t,) or (m, t)."""
    if labels.ndim == 1:
        allowed = (labels < 0) | (labels == jnp.arange(m, dtype=labels.dtype)[:, None])
        return jnp.where(allowed, jnp.zeros_like(labels), -jnp.inf)
    return jnp.where(labels > 0, jnp.log(jnp.where(labels > 0, labels, 1)), -jnp.inf)


def favourites(labels: Array) -> Array:
    """(n,) the component that each row's label clearly favours, or -1."""
    if labels.ndim == 1:
        return labels.astype(jnp.int32)
    alone = jnp.sum(2 * labels > labels.max(1, keepdims=True), 1) == 1
    return jnp.where(alone, jnp.argmax(labels, 1), -1).astype(jnp.int32)
