"""The parameters of Gaussian components."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.numerics.linalg import diagonal_matrix, invert_unit_lower, matmul, matvec, unit_lower
from jaxem.numerics.pytree import Params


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
    def plain(self) -> "GaussianParams":
        """The form that kernels take, which these parameters already have."""
        return self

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

    def unwhiten(self, z: Array) -> Array:
        """(k, d) whitened offsets in the units of the data."""
        return z * self.scale if self.slopes is None else matvec(self.cholesky, z)

    def whiten(self, offset: Array) -> Array:
        """The inverse of `unwhiten`."""
        return offset * self.whitening if self.slopes is None else matvec(self.whitening, offset)

    def with_covariances(self, log_scale: Array, slopes: Array | None) -> "GaussianParams":
        """These means with a (k, d) `log_scale` and slopes that already share what they should."""
        owners, columns = self.log_scale.shape
        slopes = None if self.slopes is None or slopes is None else slopes[:owners]
        return GaussianParams(self.mean, log_scale[:owners, :columns], slopes)

    def standardize(self, change: "GaussianParams") -> "GaussianParams":
        """A change of the leaves in units that one observation can just detect."""
        slopes = None if self.slopes is None else self.standardize_slopes(change.slopes)
        return GaussianParams(self.whiten(change.mean), change.log_scale * self._scale_information**0.5, slopes)

    def unstandardize(self, step: "GaussianParams") -> "GaussianParams":
        """The inverse of `standardize`."""
        slopes = None if self.slopes is None else self.unstandardize_slopes(step.slopes)
        return GaussianParams(self.unwhiten(step.mean), step.log_scale / self._scale_information**0.5, slopes)

    def standardize_slopes(self, change: Array) -> Array:
        owners = len(change)
        return matmul(self.whitening[:owners], jnp.tril(change, -1) * self.scale[:owners, None])

    def unstandardize_slopes(self, step: Array) -> Array:
        owners = len(step)
        return matmul(self.cholesky[:owners], jnp.tril(step, -1)) / self.scale[:owners, None]

    @property
    def _scale_information(self) -> float:
        """The Fisher information of a log scale: 2 for each column that it serves."""
        return 2 * self.mean.shape[1] / self.log_scale.shape[1]
