"""A small symmetric matrix for each row, stored as one triangle, and linear systems with them."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def pack(matrix: Array) -> Array:
    """The lower triangle of (p, p, ...) symmetric matrices, row after row on one axis."""
    return matrix[np.tril_indices(len(matrix))]


def unpack(packed: Array, p: int) -> Array:
    """The leading (p, p, ...) block of packed matrices."""
    return packed[_places(p)]


def _places(p: int) -> np.ndarray:
    low, high = np.sort(np.indices((p, p), np.int32), 0)
    return high * (high + 1) // 2 + low


def border(packed: Array, right: Array) -> Array:
    """Packed matrices with (p, ...) vectors as one more row, which ends in 0."""
    return jnp.concatenate([packed, right, jnp.zeros_like(right[:1])])


def sweep(bordered: Array, floor: Array) -> tuple[Array, Array, Array, Array]:
    """Packed A⁻¹, A⁻¹ b, bᵀ A⁻¹ b and log |A|, from the `border` of positive definite A (Goodnight, 1979).

    Gauss-Jordan elimination with the batch on the last axes, where it vectorises. Pivots are held at (p, ...) `floor`.
    """
    p, batch = len(floor), [1] * (bordered.ndim - 1)
    (i, j), index, places = np.tril_indices(p + 1), jnp.arange(p + 1).reshape(-1, *batch), jnp.asarray(_places(p + 1))

    # A step eliminates the row that the last one read. Reading it from the matrix as that is written would cost a
    # copy and stop vectorisation.
    def advance(step: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        a, log_determinant, row, reciprocal = carry
        a = jnp.where(((i == step - 1) | (j == step - 1)).reshape(-1, *batch), 0, a) - row[i] * reciprocal * row[j]
        row = a.at[_entry(places, step)].get(mode="promise_in_bounds", wrap_negative_indices=False)
        pivot = jnp.where(step < p, jnp.maximum(_entry(a, step * (step + 3) // 2), _entry(floor, step)), 1)
        return a, log_determinant - jnp.log(reciprocal), jnp.where(index == step, -1, row), 1 / pivot

    zeros = jnp.zeros_like(bordered[: p + 1])
    a, log_determinant, row, _ = lax.fori_loop(0, p + 1, advance, (bordered, zeros[0], zeros, 1 + zeros[0]))
    return -a[: -p - 1], row[:p], -a[-1], log_determinant


def _entry(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def solve_rows(matrix: Array, right: Array, floor: Array | float = 0.0) -> tuple[Array, Array, Array]:
    """`(inverse, inverse · right, log determinant)` for (p, p, ...) positive definite matrices and (p, ...) vectors."""
    inverse, solution, _, log_determinant = sweep(border(pack(matrix), right), jnp.broadcast_to(floor, right.shape))
    return unpack(inverse, len(right)), solution, log_determinant
