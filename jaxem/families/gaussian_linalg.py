"""Square-root factors and rotations, for the families built on the normal distribution."""

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.linalg import diagonal, invert_unit_lower, matmul, unit_lower


def triangular(factor: Array) -> tuple[Array, Array]:
    """`ldl(factor · factorᵀ)` by Gram-Schmidt on the rows. Forming the product would round thin axes away."""
    d = factor.shape[-2]
    index = jnp.arange(d)

    def orthogonalize(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, lower = carry
        row = lax.dynamic_index_in_dim(rows, j, rows.ndim - 2)
        length = jnp.sum(row**2, -1)
        slopes = jnp.where(index > j, jnp.sum(rows * row, -1) / jnp.where(length == 0, 1, length), 0)[..., None]
        return rows - slopes * row, jnp.where(index == j, slopes, lower)

    start = factor, jnp.zeros_like(factor, shape=(*factor.shape[:-1], d))
    rows, lower = lax.fori_loop(0, d - 1, orthogonalize, start, unroll=d <= 2)
    return unit_lower(lower), jnp.sum(rows**2, -1)


def _compact_form(reflectors: Array) -> tuple[Array, Array, Array]:
    """`(V, lower, half)` such that the product of the reflections is I − V · lower⁻ᵀ · (V / half)ᵀ."""
    vectors = unit_lower(reflectors)
    gram = matmul(vectors.mT, vectors)
    half = diagonal(gram)[..., None, :] / 2
    return vectors, unit_lower(gram / half), half


def rotation(reflectors: Array) -> Array:
    """An orthogonal matrix from any leaves: the product of the reflections along the columns of `unit_lower`."""
    vectors, lower, half = _compact_form(reflectors)
    product = matmul(matmul(vectors, invert_unit_lower(lower).mT), (vectors / half).mT)
    return jnp.eye(vectors.shape[-1], dtype=vectors.dtype) - product


def reflectors_of(axes: Array) -> Array:
    """The inverse of `rotation`, up to the signs of the columns (Ballard and others, 2015).

    The vectors are the lower factor of I − axes. A column flips only where its pivot would be small.
    """
    d = axes.shape[-1]
    index = jnp.arange(d)

    def eliminate(j: Array, a: Array) -> Array:
        row, column = lax.dynamic_index_in_dim(a, j, a.ndim - 2), lax.dynamic_index_in_dim(a, j, a.ndim - 1)
        pivot = lax.dynamic_index_in_dim(row, j, a.ndim - 1)
        vector = jnp.where(index[:, None] > j, column / jnp.where(pivot > 0.5, pivot + 1, pivot - 1), 0)
        return jnp.where(index == j, vector, a - vector * jnp.where(index > j, row, 0))

    return jnp.tril(lax.fori_loop(0, d - 1, eliminate, axes, unroll=d <= 2), -1)


def reflector_change(reflectors: Array, change: Array) -> Array:
    """The change of the leaves that makes a small `change` of their `rotation`."""
    vectors, lower, half = _compact_form(reflectors)
    inverse = invert_unit_lower(vectors)
    inner = matmul(matmul(inverse, change), matmul(inverse.mT * half, lower.mT))
    return -matmul(vectors, jnp.tril(inner, -1))
