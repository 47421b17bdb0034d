"""The parameters of Gaussian components."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.core.linalg import diagonal_matrix, invert_unit_lower, matmul, matvec, unit_lower
from jaxem.core.pytree import Params


class GaussianParams(Params):
    """Means, and covariances U · diag(exp(2 · log_scale)) · Uᵀ with U unit lower-triangular.

    Attributes:
        mean: (k, d).
        log_scale: (k or 1, d or 1) log standard deviation of each column, given those before it.
        slopes: (k or 1, d, d), of which the entries below the diagonal are U's. None if U is the identity.
    """

    mean: Array
    log_scale: Array
    slopes: Any = None

    value_names = ("mean", "covariance")

    @property
    def scale(self) -> Array:
        """(k, d) standard deviation of each column, given those before it."""
        return jnp.broadcast_to(jnp.exp(self.log_scale), self.mean.shape)

    @property
    def cholesky(self) -> Array:
        """(k, d, d) lower-triangular factor of the covariance."""
        if self.slopes is None:
            return diagonal_matrix(self.scale)
        return unit_lower(self.slopes) * self.scale[..., None, :]

    @property
    def covariance(self) -> Array:
        """(k, d, d)."""
        if self.slopes is None:
            return diagonal_matrix(self.variance)
        return matmul(self.cholesky, self.cholesky.mT)

    @property
    def variance(self) -> Array:
        """(k, d) diagonal of the covariance."""
        return self.scale**2 if self.slopes is None else jnp.sum(self.cholesky**2, -1)

    @property
    def whitening(self) -> Array:
        """The inverse of `cholesky`: (k, d, d), or its (k, d) diagonal if there are no slopes."""
        if self.slopes is None:
            return 1 / self.scale
        return invert_unit_lower(unit_lower(self.slopes)) / self.scale[..., None]

    @property
    def log_normalizer(self) -> Array:
        """(k,) log density at the mean."""
        log_scale = jnp.broadcast_to(self.log_scale, self.mean.shape)
        return -jnp.sum(log_scale + 0.5 * jnp.log(2 * jnp.pi).astype(log_scale.dtype), -1)

    def color(self, z: Array) -> Array:
        """(k, d) whitened offsets in the units of the data."""
        return z * self.scale if self.slopes is None else matvec(self.cholesky, z)
