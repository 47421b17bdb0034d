"""Multivariate normal components."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.control import is_concrete
from jaxem.core.family import Estimate, Family, Faults, Values, any_in_row, as_floats, check_names
from jaxem.core.kernel import Kernel, Stats
from jaxem.core.linalg import diagonal, ldl, matmul, matvec, unit_lower
from jaxem.core.pytree import cast, float_type, static
from jaxem.families.gaussian_kernels import CentredKernel, ExpandedKernel
from jaxem.families.gaussian_m_step import maximize
from jaxem.families.gaussian_params import GaussianParams

STRUCTURES = ("full", "tied", "diag", "spherical")


class Gaussian(Family):
    """Normal components with values `mean` (k, d) and `covariance` (k, d, d).

    Attributes:
        covariance: "full", "tied" (one full matrix for all), "diag" or "spherical".
    """

    covariance: str = static(default="full")

    def __post_init__(self) -> None:
        super().__post_init__()
        if str(self.covariance).lower() not in STRUCTURES:
            raise ValueError(f"covariance must be one of {STRUCTURES}, not {self.covariance!r}.")
        self._set(covariance=self.covariance.lower())

    @property
    def has_slopes(self) -> bool:
        return self.covariance in ("full", "tied")

    def kernel(self, params: GaussianParams) -> Kernel:
        return CentredKernel(params, params.whitening)

    def fast_kernel(self, params: GaussianParams, log_weights: Array, precise: bool) -> tuple[Kernel, Array]:
        kernel = ExpandedKernel.of(params, log_weights)
        return kernel, kernel.is_accurate(precise)

    def maximize(self, about: GaussianParams, stats: Stats) -> Estimate:
        return maximize(about, stats)

    def width(self, x: Array, k: int) -> int:
        d = x.shape[1]
        return 2 * k + ((d + 1) * (d + 2) // 2 if self.has_slopes else 2 * d + 1)

    def faults(self, x: Array) -> Faults:
        largest = float(jnp.finfo(x.dtype).max) ** 0.5 / 16
        too_large = any_in_row(lambda cells: jnp.abs(cells) > largest, x)
        return super().faults(x) | {f"holds a value too large to square in {x.dtype}. Rescale, or use x64": too_large}

    def sample(self, params: GaussianParams, z: Array, key: Array, given: None) -> Array:
        noise = jax.random.normal(key, (len(z), params.mean.shape[1]), params.mean.dtype)
        if params.slopes is None:
            return params.mean[z] + params.scale[z] * noise
        factor = params.cholesky
        return params.mean[z] + jax.lax.map(lambda row: matvec(factor[row[0]], row[1]), (z, noise), batch_size=1024)

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> GaussianParams:
        d, shares = x.shape[1], (weights / weights.sum())[:, None]
        mean = x[0] + jnp.sum(shares * (x - x[0]), 0)
        variance = jnp.sum(shares * (x - mean) ** 2, 0)
        variance = jnp.where(variance > 0, variance, jnp.where(mean == 0, 1, mean**2))
        if self.covariance == "spherical":
            variance = variance.mean(keepdims=True)
        owners = 1 if self.covariance == "tied" else k
        slopes = jnp.zeros((owners, d, d), x.dtype) if self.has_slopes else None
        return GaussianParams(jnp.tile(mean, (k, 1)), jnp.tile(0.5 * jnp.log(variance), (owners, 1)), slopes)

    def min_rows(self, x: Array) -> int:
        return max(5, 2 * x.shape[1] + 2) if self.covariance == "full" else 5

    def params(self, values: Values, k: int) -> GaussianParams:
        name = "cholesky" if "cholesky" in values else "covariance"
        check_names(values, ("mean", name), "Gaussian")
        mean, matrix = as_floats(values["mean"]), as_floats(values[name])
        mean, matrix = cast((mean, matrix), float_type(mean, matrix))
        if mean.ndim != 2 or len(mean) != k:
            raise ValueError(f"mean must have shape (k, d) with k = {k}, but has shape {mean.shape}.")
        d = mean.shape[1]
        if matrix.shape not in ((k, d, d), (d, d)):
            raise ValueError(f"{name} must have shape {(k, d, d)} for every structure, but has {matrix.shape}.")
        matrix = jnp.broadcast_to(matrix, (k, d, d))
        if name == "cholesky":
            slopes, scale = unit_lower(matrix / diagonal(matrix)[:, None]), diagonal(matrix)
        else:
            slopes, pivots = ldl(matrix)
            scale = jnp.sqrt(pivots)
        owners = 1 if self.covariance == "tied" else k
        log_scale = jnp.log(scale[:owners, : 1 if self.covariance == "spherical" else d])
        params = GaussianParams(mean, log_scale, slopes[:owners] if self.has_slopes else None)
        if is_concrete(params):
            spread = np.sqrt(params.variance)
            size = spread[:, :, None] * (1 if name == "cholesky" else spread[:, None])
            if not np.all(np.abs(getattr(params, name) - matrix) < 1e-3 * size):
                raise ValueError(f"{name} must describe symmetric, positive definite, {self.covariance} covariances.")
        return params

    def stored_values(self, params: GaussianParams) -> Values:
        return {"mean": params.mean, "cholesky": params.cholesky}

    def num_params(self, params: GaussianParams) -> Array:
        d = params.mean.shape[1]
        slopes = len(params.slopes) * d * (d - 1) // 2 if self.has_slopes else 0
        return jnp.asarray(params.mean.size + params.log_scale.size + slopes)

    def standardize(self, about: GaussianParams, change: GaussianParams) -> GaussianParams:
        log_scale = change.log_scale * _scale_information(about) ** 0.5
        if about.slopes is None:
            return GaussianParams(change.mean * about.whitening, log_scale)
        whitening, owners = about.whitening, len(about.slopes)
        slopes = matmul(whitening[:owners], jnp.tril(change.slopes, -1) * about.scale[:owners, None])
        return GaussianParams(matvec(whitening, change.mean), log_scale, slopes)

    def unstandardize(self, about: GaussianParams, step: GaussianParams) -> GaussianParams:
        slopes = None
        if about.slopes is not None:
            owners = len(about.slopes)
            slopes = matmul(about.cholesky[:owners], jnp.tril(step.slopes, -1)) / about.scale[:owners, None]
        return GaussianParams(about.color(step.mean), step.log_scale / _scale_information(about) ** 0.5, slopes)


def _scale_information(params: GaussianParams) -> float:
    """The Fisher information of a log scale: 2 for each column that it serves."""
    return 2 * params.mean.shape[1] / params.log_scale.shape[1]
