"""The likeliest covariance that is no narrower than a floor in any direction, and columns that tell nothing."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.control import when
from jaxem.core.linalg import diagonal_matrix, each_matrix, invert_lower, matmul, matvec
from jaxem.families.gaussian_params import GaussianParams

_ALIKE = 1e-3  # in standard deviations: components that differ by less in a column do so only by rounding
_FAR = 4.0  # standard deviations


def raise_to_floor(scatter: Array, root: Array, ridge: Array) -> tuple[Array, Array]:
    """The C ⪰ B = root · rootᵀ that minimises log |C| + tr(C⁻¹ S), and in how many directions it rests on B.

    In a basis that makes both diagonal, C takes the larger of each pair of entries. That basis is found where
    S + B is the identity, so it is accurate however singular either of them is.

    Args:
        scatter, root: (k, d, d), in a frame in which the scatter S is about the identity.
        ridge: (k, d) the rounding error of S, which keeps S + B positive definite.
    """

    def solve(scatter: Array, root: Array, ridge: Array) -> tuple[Array, Array]:
        factor = jnp.linalg.cholesky(scatter + matmul(root, root.T) + diagonal_matrix(ridge))
        root = matmul(invert_lower(factor), root)
        excess, count = _positive_part(2 * matmul(root, root.T) - jnp.eye(len(root), dtype=root.dtype))
        return jnp.nan_to_num(matmul(matmul(factor, excess), factor.T)), count

    def solve_if(needed: Array, scatter: Array, *others: Array) -> tuple[Array, Array]:
        return lax.cond(
            needed, solve, lambda *_: (jnp.zeros_like(scatter), jnp.zeros_like(scatter, shape=())), scatter, *others
        )

    def raised(_: Any) -> tuple[Array, Array]:
        excess, count = each_matrix(solve_if, may_bind, scatter, root, ridge)
        return scatter + excess, count.astype(jnp.int32)

    # S ⪰ B is certain if S − I and B are together smaller than I.
    size, identity = jnp.sum(root**2, (1, 2)), jnp.eye(scatter.shape[-1], dtype=scatter.dtype)[None]
    may_bind = (size > 0) & (size + jnp.sqrt(jnp.sum((scatter - identity) ** 2, (1, 2))) >= 1)
    return when(may_bind.any(), raised, (scatter, jnp.zeros_like(size, jnp.int32)))


@jax.custom_jvp
def _positive_part(matrix: Array) -> tuple[Array, Array]:
    """A symmetric matrix with its negative eigenvalues set to 0, and the number of the others."""
    values, vectors = jnp.linalg.eigh(matrix)
    return matmul(vectors * jnp.maximum(values, 0)[None], vectors.T), jnp.sum(values > 0, dtype=matrix.dtype)


@_positive_part.defjvp
def _positive_part_jvp(primals: tuple[Array], tangents: tuple[Array]) -> Any:
    """By divided differences (Daleckii and Krein, 1965). The derivative of `eigh` is NaN for equal eigenvalues."""
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(primals[0]))
    kept, sizes = jnp.maximum(values, 0), jnp.maximum(jnp.abs(values), jnp.finfo(values.dtype).tiny)
    slopes = (kept[:, None] + kept[None]) / (sizes[:, None] + sizes[None])
    change = matmul(matmul(vectors, slopes * matmul(matmul(vectors.T, tangents[0]), vectors)), vectors.T)
    part, count = _positive_part(*primals)
    return (part, count), (change, jnp.zeros_like(count))


def without_idle_outliers(params: GaussianParams, x: Array) -> Array:
    """A (d, t) tile with its far values pulled in, in the columns that all components predict alike.

    Such a column was constant or a copy in training. It adds the same term to every log density, so it cannot change
    the posterior, but a vast term would round the others away.
    """
    params = lax.stop_gradient(params)
    scale, whitening, offsets = params.scale, params.whitening, params.mean - params.mean[:1]
    if params.slopes is None:
        gaps = jnp.abs(offsets * whitening) + jnp.abs(scale / scale[:1] - 1)
    else:
        factor, identity = params.cholesky, jnp.eye(len(x), dtype=x.dtype)[None]
        gaps = jnp.abs(matvec(whitening, offsets)) + jnp.abs(matmul(whitening[:1], factor) - identity).max(2)
        gaps += jnp.abs(whitening * scale[:, None] - identity).max(1)  # no later column may depend on it
    idle = gaps.max(0) < _ALIKE

    def pull_in(x: Array) -> Array:
        residual = jnp.nan_to_num(x - params.mean[0, :, None])
        z = residual * whitening[0, :, None] if params.slopes is None else matmul(whitening[0], residual)
        return x - jnp.where(idle[:, None], (z - jnp.clip(z, -_FAR, _FAR)) * scale[0, :, None], 0)

    return when(idle.any(), pull_in, x)
