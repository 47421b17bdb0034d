"""Sums over a tile's rows. XLA vectorises a plain reduction over the last axis poorly."""

import jax.numpy as jnp
from jax import Array


def sum_rows(terms: Array) -> Array:
    """The sum over the last axis. Adding slices first fuses with the work that makes the terms."""
    if terms.shape[-1] % 8:
        return terms.sum(-1)
    first, *others = jnp.split(terms, 8, -1)
    return sum(others, first).sum(-1)


def dot_rows(terms: Array) -> Array:
    """The same sum as a product, which is faster where each term takes only a few loads."""
    return terms @ jnp.ones(terms.shape[-1], terms.dtype)


def weigh_rows(terms: Array, q: Array) -> Array:
    """(k, m) Σ q · terms, for (k, m, t) terms. They are stored first, which suits a long formula."""
    return jnp.einsum("kmt,kt->km", terms, q)
