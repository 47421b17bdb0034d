"""Triangular factors of stacks of small matrices.

These are written out because LAPACK cannot hold a pivot at a floor, is slow on stacks of tiny matrices,
and deadlocks in jaxlib when every thread of its pool enters a batched call at once.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

_BLOCK = 32  # larger matrices are halved, so that most of their work is in matrix products


def matmul(a: Array, b: Array) -> Array:
    """A full-precision product. Tiny ones are sums, which XLA fuses with their neighbours."""
    if a.shape[-1] <= 4:
        return sum(
            (a[..., :, j, None] * b[..., None, j, :] for j in range(1, a.shape[-1])),
            a[..., :1] * b[..., :1, :],
        )
    return jnp.matmul(a, b, precision="highest")


def matvec(a: Array, v: Array) -> Array:
    return (a * v[..., None, :]).sum(-1)


def diagonal(a: Array) -> Array:
    return jnp.where(jnp.eye(a.shape[-1], dtype=bool), a, 0).sum(-1)


def diagonal_matrix(v: Array) -> Array:
    return jnp.where(jnp.eye(v.shape[-1], dtype=bool), v[..., None], 0)


def unit_lower(a: Array) -> Array:
    """The entries below the diagonal, with ones on it."""
    d = a.shape[-1]
    return jnp.where(jnp.tri(d, k=-1, dtype=bool), a, jnp.eye(d, dtype=a.dtype))


def _join(top: Array, corner: Array, bottom: Array) -> Array:
    return jnp.block([[top, jnp.zeros_like(corner.mT)], [corner, bottom]])


def invert_unit_lower(lower: Array) -> Array:
    """The inverse of a lower-triangular matrix with ones on its diagonal."""
    d = lower.shape[-1]
    if d > _BLOCK:
        h = d // 2
        top, bottom = invert_unit_lower(lower[..., :h, :h]), invert_unit_lower(lower[..., h:, h:])
        return _join(top, -matmul(bottom, matmul(lower[..., h:, :h], top)), bottom)
    identity = jnp.broadcast_to(jnp.eye(d, dtype=lower.dtype), lower.shape)
    below = lower - identity

    def substitute(j: Array, inverse: Array) -> Array:
        return inverse - _slice(below, j, -1) * _slice(inverse, j, -2)

    return lax.fori_loop(0, d - 1, substitute, identity + 0 * below, unroll=d <= 4)


def ldl(matrix: Array, floor: ArrayLike = 0.0) -> tuple[Array, Array]:
    """`(lower, pivots)` with matrix = lower · diag(pivots) · lowerᵀ and ones on the diagonal of `lower`.

    A pivot at or under its `floor` is returned as it is, and later columns are not regressed on its column.
    """
    d = matrix.shape[-1]
    floor = jnp.broadcast_to(jnp.asarray(floor, matrix.dtype), matrix.shape[:-1])

    def reciprocal(pivots: Array, floor: Array) -> Array:
        return jnp.where(pivots <= floor, 0, 1 / jnp.where(pivots <= floor, 1, pivots))

    if d > _BLOCK:
        h = d // 2
        top, first = ldl(matrix[..., :h, :h], floor[..., :h])
        cross = matmul(matrix[..., h:, :h], invert_unit_lower(top).mT)
        corner = cross * reciprocal(first, floor[..., :h])[..., None, :]
        bottom, second = ldl(matrix[..., h:, h:] - matmul(corner, cross.mT), floor[..., h:])
        return _join(top, corner, bottom), jnp.concatenate([first, second], -1)

    def eliminate(j: Array, a: Array) -> Array:
        column = _slice(a, j, -1)
        below = jnp.where(jnp.arange(d)[:, None] > j, column, 0)
        return a - below * reciprocal(_slice(column, j, -2), _slice(floor[..., None], j, -2)) * below.mT

    reduced = lax.fori_loop(0, d - 1, eliminate, matrix, unroll=d <= 2)
    pivots = diagonal(reduced)
    return unit_lower(reduced * reciprocal(pivots, floor)[..., None, :]), pivots


def _slice(a: Array, index: Array, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(a, index, 1, a.ndim + axis, allow_negative_indices=False)
