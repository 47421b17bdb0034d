"""Sums over a tile's rows. XLA vectorises a plain reduction over the last axis poorly."""

import jax.numpy as jnp
from jax import Array


def sum_rows(terms: Array) -> Array:
    """The sum over the last axis. Adding slices first fuses with the work that makes the terms."""
    if terms.shape[-1] % 8:
        return terms.sum(-1)
    first, *others = jnp.split(terms, 8, -1)
    return sum(others, first).sum(-1)


def outer_rows(a: Array, b: Array, q: Array) -> Array:
    """(k, m, n) Σ q a bᵀ, for (k, m, t) and (k, n, t) rows and (k, t) weights."""
    weighted = q[:, None] * a
    if a.shape[1] * b.shape[1] <= 49:  # a matrix product this thin wastes most of its lanes
        return sum_rows(weighted[:, :, None] * b[:, None])
    return weighted @ b.mT
