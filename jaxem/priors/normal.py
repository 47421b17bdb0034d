"""The prior on a mean and a covariance."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from jaxem.data.arrays import as_arrays
from jaxem.data.shards import Layout, layout_of, on_shards
from jaxem.numerics.checks import as_floats
from jaxem.numerics.control import compiled, is_concrete
from jaxem.numerics.linalg import diagonal, diagonal_matrix, ldl
from jaxem.numerics.pytree import Node, cast, epsilon


class NormalInverseWishart(Node):
    """Σ ~ InverseWishart(df, scale) and μ | Σ ~ Normal(mean, Σ / strength).

    With n rows of mean x̄ and scatter W, the posterior mode of a full covariance is (Fraley and Raftery, 2007)

        (scale + W + n · strength / (n + strength) · (x̄ − mean)(x̄ − mean)ᵀ) / (n + df + d + 2).

    Other structures maximise the same density among their own matrices.

    Attributes:
        mean: A number, (d,) or (k, d).
        strength: How many rows the mean is worth: a positive number, or (k,).
        df: Degrees of freedom: a number, or (k,). Up to d − 1 the prior is improper, and has no constant.
        scale: A positive definite (d, d) or (k, d, d) matrix; or its diagonal, as a number or (d,).
    """

    mean: Any
    strength: Any
    df: Any
    scale: Any

    def __post_init__(self) -> None:
        self._set(**{name: as_floats(value) for name, value in vars(self).items()})
        if not is_concrete(self):
            return
        mean, strength, df, scale = map(np.asarray, (self.mean, self.strength, self.df, self.scale))
        if not all(np.isfinite(value).all() for value in (mean, strength, df, scale)):
            raise ValueError("The values of NormalInverseWishart must be finite.")
        if np.any(strength <= 0):
            raise ValueError(f"strength must be positive, but is {strength}. A small one makes the mean's prior vague.")
        matrix = scale if scale.ndim > 1 else np.diag(np.atleast_1d(scale))
        if not _is_positive_definite(matrix):
            raise ValueError(f"scale must be symmetric and positive definite, but is {scale}.")
        if np.any(df < 0):
            raise ValueError(f"df must be at least 0, but is {df}.")

    @classmethod
    def for_data(cls, x: Any, k: int) -> "NormalInverseWishart":
        """Fraley and Raftery's weak prior for k components, from the moments of (n, d) data. NaN is left out.

        A singular covariance gives way to its diagonal, in which a constant column has a variance of its own size.
        """
        x = as_floats(as_arrays(x))
        mean, covariance = _moments(x, layout_of(x))
        return cls(mean, 0.01, len(mean) + 2, covariance / k ** (2 / len(mean)))

    def expand(self, like: Array) -> "NormalInverseWishart":
        """The prior with every axis written out, for (k, d) means of this type."""
        k, d = like.shape
        full = {"mean": (k, d), "strength": (k,), "df": (k,), "scale": (k, d, d) if self.scale.ndim > 1 else (d,)}
        for name, shape in full.items():
            found = jnp.shape(getattr(self, name))
            if found != shape[len(shape) - len(found) :]:
                raise ValueError(f"The prior's {name} has shape {found}, which does not suit k = {k} and d = {d}.")
        prior = self.replace(**{name: jnp.broadcast_to(getattr(self, name), shape) for name, shape in full.items()})
        if self.scale.ndim < 2:
            prior = prior.replace(scale=jnp.broadcast_to(diagonal_matrix(prior.scale), (k, d, d)))
        return cast(prior, like.dtype)

    def log_normalizers(self) -> tuple[Array, Array]:
        """(k,) constants of the log densities of the mean and of the covariance, for an expanded prior."""
        d = self.mean.shape[1]
        log_determinant = jnp.sum(jnp.log(ldl(self.scale / 2)[1]), -1)
        gammas = gammaln((self.df[:, None] - jnp.arange(d, dtype=self.df.dtype)) / 2).sum(1)
        log_gamma = gammas + d * (d - 1) / 4 * math.log(math.pi)
        of_covariance = jnp.where(self.df > d - 1, self.df / 2 * log_determinant - log_gamma, 0)
        return d / 2 * jnp.log(self.strength / (2 * math.pi)), of_covariance


@compiled("layout")
def _moments(x: Array, layout: Layout | None) -> tuple[Array, Array]:
    """The mean and a regular covariance. The compiler divides the work on sharded rows."""
    return on_shards(lambda x, *_: _moments_of(x), layout and layout._replace(axes=()), x, None)


def _moments_of(x: Array) -> tuple[Array, Array]:
    x = x.reshape(len(x), -1)
    top = jnp.nanmax(x, 0)
    mean = jnp.where(top == jnp.nanmin(x, 0), top, jnp.nanmean(x, 0))  # exact for a constant column
    degrees = jnp.maximum(jnp.sum(~jnp.isnan(x), 0, keepdims=True) - 1, 1).astype(x.dtype)
    centred = jnp.nan_to_num(x - mean[None]) / jnp.sqrt(degrees)
    covariance = centred.T @ centred
    variance = diagonal(covariance)
    floor = 64 * epsilon(x) * variance
    singular = jnp.any(ldl(covariance, floor)[1] <= floor) | (len(x) <= len(mean))
    variance = jnp.where(variance > 0, variance, jnp.where(mean == 0, 1, mean**2))
    return mean, jnp.where(singular, diagonal_matrix(variance), covariance)


def _is_positive_definite(matrix: np.ndarray) -> bool:
    if matrix.shape[-1] != matrix.shape[-2] or np.any(np.diagonal(matrix, 0, -2, -1) <= 0):
        return False
    spread = np.sqrt(np.diagonal(matrix, 0, -2, -1).astype(float))
    correlation = matrix / spread[..., None] / spread[..., None, :]
    symmetric = np.allclose(correlation, correlation.swapaxes(-1, -2), atol=1e-4)
    return symmetric and bool(np.linalg.eigvalsh(correlation).min() > 0)
