"""Between the values that people read and the leaves of normal parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.tiling import few_maxima
from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.gaussian.projection import project
from jaxem.families.gaussian.structures import NormalParams, ShapedParams, Structure
from jaxem.numerics.checks import Faults
from jaxem.numerics.control import compiled, is_concrete
from jaxem.numerics.linalg import diagonal, ldl, unit_lower


@compiled("structure", "is_cholesky")
def from_matrices(structure: Structure, mean: Array, matrix: Array, is_cholesky: bool) -> NormalParams:
    """Parameters from (k, d) means and (k, d, d) or (d, d) matrices that have this structure."""
    k, d = mean.shape
    matrix = jnp.broadcast_to(matrix, (k, d, d))
    if is_cholesky:
        slopes, log_scale = unit_lower(matrix / diagonal(matrix)[:, None]), jnp.log(diagonal(matrix))
    else:
        slopes, pivots = ldl(matrix)
        log_scale = 0.5 * jnp.log(pivots)
    like = structure.diagonal_params(mean, log_scale[0, : 1 if structure.shape == "I" else d])
    if isinstance(like, ShapedParams) and like.rotated:
        weights = jnp.full(k, 1 / k, mean.dtype)
        return project(structure, like, GaussianParams(mean, log_scale, slopes), weights)[0]
    return like.with_covariances(log_scale, None if structure.orientation == "I" else slopes)


def check_matrices(params: NormalParams, matrix: Array, name: str, structure: str) -> None:
    """Raise `ValueError` unless the parameters reproduce the matrices that they were made from."""
    if is_concrete(params):
        found, spread = map(np.asarray, _matrices(params, name == "cholesky"))
        size = spread[:, :, None] * (1 if name == "cholesky" else spread[:, None])
        if not np.all(np.abs(found - np.asarray(matrix)) < 1e-3 * size):
            raise ValueError(f"{name} must describe symmetric, positive definite, {structure} covariances.")


@compiled("is_cholesky")
def _matrices(params: NormalParams, is_cholesky: bool) -> tuple[Array, Array]:
    return params.cholesky if is_cholesky else params.covariance, jnp.sqrt(params.variance)


def check_fixed_matrices(matrix: Array, name: str, structure: str) -> None:
    """Raise `ValueError` unless each matrix is held whole or not at all, in a way that the structure allows."""
    if matrix.ndim not in (2, 3) or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"A fixed {name} must have shape (d, d) or (k, d, d), but has shape {matrix.shape}.")
    if not is_concrete(matrix):
        return
    matrices = np.asarray(matrix).reshape(-1, *matrix.shape[-2:])
    free = np.isnan(matrices).all((1, 2))
    if np.isnan(matrices[~free]).any():
        raise ValueError(f"A {name} is fixed whole: each matrix must be all numbers, or all NaN to leave it free.")
    parts, held = Structure.named(structure), matrices[~free]
    if free.any() and len(held) and "E" in parts:
        raise ValueError(f"{structure} components share parts of their {name}, so fix it for all of them or for none.")
    if len(held):
        params = from_matrices(parts, jnp.zeros(held.shape[:2], held.dtype), held, name == "cholesky")
        check_matrices(params, held, name, structure)


def least_variance(value: Any) -> Any:
    """`min_variance`, checked, and in one type so that changing it compiles nothing."""
    if value is None or not is_concrete(value):
        return value
    if not (np.ndim(value) == 0 and np.asarray(value).dtype.kind in "fiu" and 0 <= value < np.inf):
        raise ValueError(f"min_variance must be one number of at least 0, not {value!r}.")
    return float(value)


def nothing_held(params: Any) -> Any:
    """Pins that leave every leaf free."""
    return jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.nan), params)


def column_moments(x: Array, weights: Array, missing: bool) -> tuple[Array, Array]:
    """(d,) weighted means and variances of the columns. A constant column gets a variance of its own size."""
    shares, origin = (weights / weights.sum())[:, None], x[0]
    if missing:
        known = ~jnp.isnan(x)
        origin = jnp.nan_to_num(jnp.max(jnp.where(known, x, -jnp.inf), 0), neginf=0)
        x, shares = jnp.where(known, x, origin), jnp.where(known, shares, 0)
        shares /= jnp.maximum(shares.sum(0), jnp.finfo(x.dtype).tiny)
    mean = origin + jnp.sum(shares * (x - origin), 0)
    variance = jnp.sum(shares * (x - mean) ** 2, 0)
    return mean, jnp.where(variance > 0, variance, jnp.where(mean == 0, 1, mean**2))


def out_of_range(x: Array) -> Faults:
    """Rows whose squares would overflow, or that lie in a column whose squares would all underflow."""
    limits, size = jnp.finfo(x.dtype), jnp.abs(x)
    largest, least = float(limits.max) ** 0.5 / 16, 64 * float(limits.tiny) ** 0.5
    faults = {f"holds a value too large to square in {x.dtype}. Rescale, or use x64": jnp.any(size > largest, 1)}
    if len(x) == 1:  # one row says nothing of its columns' scale
        return faults
    faint = jnp.any((size > 0) & ~jnp.any(size >= least, 0), 1)
    return faults | {f"is in a column whose values are too small to square in {x.dtype}. Rescale, or use x64": faint}


def largest_sizes(x: Array, missing: bool) -> Array:
    """A few rows that hold each column's largest absolute value, or NaN if it has one that is not `missing`."""
    sizes = jnp.abs(jnp.where(missing & jnp.isnan(x), 0, lax.stop_gradient(x)))
    # As integers, sizes keep their order and NaN is the largest. jaxlib 0.10 loses NaN in a reduction of floats.
    return few_maxima(sizes.view(f"i{x.dtype.itemsize}")).view(x.dtype)


def split_columns(columns: tuple[Any, ...], d: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of these columns, in their order, and of the others."""
    chosen = np.asarray(columns)
    valid = chosen.ndim == 1 and chosen.dtype.kind in "iu" and np.all((-d <= chosen) & (chosen < d))
    if not valid or len(set(chosen % d)) < len(chosen):
        raise ValueError(f"columns must be distinct column numbers below {d}, not {columns!r}.")
    return chosen % d, np.setdiff1d(np.arange(d), chosen % d)


def place_row(x: Any, columns: tuple[Any, ...], like: Array) -> tuple[Array, np.ndarray]:
    """A (d, 1) tile with the values `x` in these columns and NaN in the others, and the numbers of the others."""
    d = like.shape[1]
    given, others = split_columns(columns, d)
    if not len(others):
        raise ValueError("Conditioning on every column leaves none.")
    if jnp.size(x) != len(given):
        raise ValueError(f"x must be one row of the {len(given)} given columns, but has shape {jnp.shape(x)}.")
    return jnp.full((d, 1), jnp.nan, like.dtype).at[given, 0].set(jnp.ravel(x).astype(like.dtype)), others
