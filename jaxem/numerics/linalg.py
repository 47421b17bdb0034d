"""Small linear algebra on stacks of matrices, and sums over the rows of a tile.

On a CPU, factorisations of small matrices are written out as loops over the columns, because LAPACK is slow on stacks
of them. On an accelerator each turn of such a loop would launch several kernels, so the device's own library does the
work. No library can hold a pivot at a floor: where one binds, the loop runs on any device.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxem.numerics.control import any_lane, on_cpu

_SMALL = 96  # columns; on a CPU, larger matrices go to LAPACK


def _is_written_out(d: int) -> bool:
    """Whether matrices of d columns are factorised here. For two, that takes no loop."""
    return d <= (_SMALL if on_cpu() else 2)


def each_matrix(function: Callable[..., Any], *stacks: Array) -> Any:
    """`function`, which calls LAPACK, of each entry along the first axis of the stacks.

    On a CPU the calls are made one by one, also under `vmap`: jaxlib deadlocks when every thread of its pool enters
    a batched call at once.
    """
    serial = jax.custom_jvp(jax.custom_batching.sequential_vmap(function))
    serial.defjvp(functools.partial(jax.jvp, function))

    def one_by_one(*stacks: Array) -> Any:
        return lax.map(lambda entries: serial(*entries), stacks)

    if on_cpu():
        return one_by_one(*stacks)
    # Inside a user's `jit` the data may still turn out to be on the CPU.
    return lax.platform_dependent(*stacks, cpu=one_by_one, default=jax.vmap(function))


def matmul(a: Array, b: Array) -> Array:
    """A full-precision product. Tiny ones are sums, which XLA fuses with their neighbours."""
    if a.shape[-1] <= 4:
        return sum(
            (a[..., :, j, None] * b[..., None, j, :] for j in range(1, a.shape[-1])),
            a[..., :1] * b[..., :1, :],
        )
    return jnp.matmul(a, b, precision="highest")


def tile_product(a: Array, tile: Array) -> Array:
    """For few columns `matmul` writes out sums, which XLA would compute anew, four times as slowly, for each use."""
    return jnp.matmul(a, tile, precision="highest")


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


def invert_lower(lower: Array) -> Array:
    """The inverse of one lower-triangular matrix, by LAPACK."""
    return lax.linalg.triangular_solve(lower, jnp.eye(len(lower), dtype=lower.dtype), left_side=True, lower=True)


def invert_unit_lower(lower: Array) -> Array:
    """The inverse of a lower-triangular matrix with ones on its diagonal."""
    d = lower.shape[-1]
    if not _is_written_out(d):
        return each_matrix(invert_lower, lower.reshape(-1, d, d)).reshape(lower.shape)
    identity = jnp.broadcast_to(jnp.eye(d, dtype=lower.dtype), lower.shape)
    below = lower - identity

    def substitute(j: Array, inverse: Array) -> Array:
        return inverse - _slice(below, j, -1) * _slice(inverse, j, -2)

    return lax.fori_loop(0, d - 1, substitute, jnp.zeros_like(below) + identity, unroll=d <= 4)


def ldl(matrix: Array, floor: ArrayLike = 0.0) -> tuple[Array, Array]:
    """`(lower, pivots)` with matrix = lower · diag(pivots) · lowerᵀ and ones on the diagonal of `lower`.

    A pivot at or under its `floor` is returned as it is, and later columns are not regressed on its column.
    """
    d = matrix.shape[-1]
    floor = jnp.broadcast_to(jnp.asarray(floor, matrix.dtype), matrix.shape[:-1])
    if _is_written_out(d):
        return _eliminate(matrix, floor)

    def by_lapack(matrix: Array) -> tuple[Array, Array]:
        factor = each_matrix(jnp.linalg.cholesky, matrix.reshape(-1, d, d)).reshape(matrix.shape)
        return factor / diagonal(factor)[..., None, :], diagonal(factor) ** 2

    # A failed factor is NaN, which would spoil derivatives even from the branch that is not taken.
    trial = by_lapack(lax.stop_gradient(matrix))
    return lax.cond(
        any_lane(~jnp.all(trial[1] > floor)), lambda: _eliminate(matrix, floor), lambda: _known(matrix, trial)
    )


@jax.custom_jvp
def _known(matrix: Array, factors: tuple[Array, Array]) -> tuple[Array, Array]:
    """The factors of the matrix, which are already known, with their derivative."""
    return factors


@_known.defjvp
def _known_jvp(primals: Any, tangents: Any) -> Any:
    lower, pivots = _known(*primals)
    inverse = invert_unit_lower(lower)
    inner = matmul(matmul(inverse, tangents[0]), inverse.mT)
    return (lower, pivots), (matmul(lower, jnp.tril(inner, -1) / pivots[..., None, :]), diagonal(inner))


def _eliminate(matrix: Array, floor: Array) -> tuple[Array, Array]:
    d = matrix.shape[-1]

    def reciprocal(pivots: Array, floor: Array) -> Array:
        return jnp.where(pivots <= floor, 0, 1 / jnp.where(pivots <= floor, 1, pivots))

    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """The column is carried, since XLA would else read it across the matrix for every entry."""
        a, column = state
        below = jnp.where(lax.broadcasted_iota(int, column.shape, column.ndim - 2) > j, column, 0)
        a -= below * reciprocal(_slice(column, j, -2), _slice(floor[..., None], j, -2)) * below.mT
        return a, _slice(a, j + 1, -1)

    reduced = lax.fori_loop(0, d - 1, eliminate, (matrix, matrix[..., :1]), unroll=d <= 2)[0]
    pivots = diagonal(reduced)
    return unit_lower(reduced * reciprocal(pivots, floor)[..., None, :]), pivots


def _slice(a: Array, index: Array, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(a, index, 1, a.ndim + axis, allow_negative_indices=False)


def triangular(factor: Array) -> tuple[Array, Array]:
    """`ldl(factor · factorᵀ)` for independent rows, by making them orthogonal.

    Forming the product would round thin axes away.
    """
    d = factor.shape[-2]
    if d > 2 and not on_cpu():
        upper = each_matrix(lambda rows: jnp.linalg.qr(rows.T, "r"), factor.reshape(-1, *factor.shape[-2:]))
        upper = upper.reshape(*factor.shape[:-1], d)
        roots = diagonal(upper)
        return unit_lower(upper.mT / jnp.where(roots == 0, 1, roots)[..., None, :]), roots**2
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
