"""Normal components whose covariance is of low rank plus noise."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.control import is_concrete
from jaxem.core.family import Estimate, Family, Faults, Spread, Values, as_floats, check_names
from jaxem.core.kernel import Kernel, Stats
from jaxem.core.linalg import diagonal_matrix, ldl, matmul, matvec
from jaxem.core.options import positive_integer
from jaxem.core.pytree import cast, float_type, static
from jaxem.core.resolution import variance_floor
from jaxem.families.factor_kernel import FactorKernel, FactorParams
from jaxem.families.factor_m_step import maximize
from jaxem.families.gaussian import Gaussian
from jaxem.families.gaussian_estimate import hold
from jaxem.families.gaussian_floor import without_idle_outliers
from jaxem.families.gaussian_impute import by_tiles
from jaxem.families.gaussian_linalg import triangular
from jaxem.families.gaussian_params import GaussianParams
from jaxem.families.gaussian_values import (
    column_moments,
    least_variance,
    out_of_range,
    place_row,
    split_columns,
)


class FactorAnalyzer(Family):
    """Normal components with covariance loadings · loadingsᵀ + diag(noise) (Ghahramani and Hinton, 1996).

    The values are `mean` (k, d), `loadings` (k, d, rank) and `noise` (k, d) variances. The loadings are determined
    only up to a rotation of the factors. Time and memory grow linearly with d.

    Attributes:
        rank: The number of factors, less than d.
        noise: "diag", or "spherical" for probabilistic PCA (Tipping and Bishop, 1999).
        min_variance: The least variance of the noise. None follows the data's resolution.
        fixed: Entries of any of the values.
        missing: Whether NaN means missing at random.
    """

    rank: int = static()
    noise: str = static(default="diag")
    _: dataclasses.KW_ONLY
    min_variance: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(rank=positive_integer(self.rank, "rank"), min_variance=least_variance(self.min_variance))
        if str(self.noise).lower() not in ("diag", "spherical"):
            raise ValueError(f"noise must be 'diag' or 'spherical', not {self.noise!r}.")
        self._set(noise=self.noise.lower())
        self.check_options(FactorParams.value_names)
        if self.fixed and "noise" in self.fixed:
            self._check_noise(self.fixed["noise"], free=True)

    def kernel(self, params: FactorParams) -> Kernel:
        return FactorKernel.of(params, self.missing)

    def maximize(self, about: FactorParams, stats: Stats) -> Estimate:
        pins = self._pins(about)
        best = maximize(about, stats, jax.tree.map(jnp.isnan, pins), variance_floor(stats, self.min_variance))
        return best.replace(params=hold(best.params, pins))

    def width(self, x: Array, k: int) -> int:
        return k * (2 * x.shape[1] + (4 * (self.rank + 1) ** 2 if self.missing else 2 * self.rank))

    def faults(self, x: Array) -> Faults:
        return super().faults(x) | out_of_range(x)

    def measured(self, x: Array) -> Array:
        return x

    def spread(self, params: FactorParams) -> Spread:
        return Spread(params.mean, jnp.sqrt(params.noise + jnp.sum(params.loadings**2, -1)), params.scale)

    def for_posterior(self, params: FactorParams, x: Array) -> Array:
        loaded = jnp.abs(params.loadings).max((0, 2)) > 1e-3 * params.scale[0]
        return jnp.where(loaded[:, None], x, without_idle_outliers(GaussianParams(params.mean, params.log_scale), x))

    def sample(self, params: FactorParams, z: Array, key: Array, given: None) -> Array:
        d = params.mean.shape[1]
        draws = jax.random.normal(key, (len(z), d + self.rank), params.mean.dtype)
        shared = jax.lax.map(lambda row: matvec(params.loadings[row[0]], row[1]), (z, draws[:, d:]), batch_size=1024)
        return params.mean[z] + shared + params.scale[z] * draws[:, :d]

    def impute(self, params: FactorParams, x: Array, q: Array) -> Array:
        kernel, k = FactorKernel.of(params, missing=True), len(params.mean)

        def fill(x: Array, q: Array) -> Array:
            return jnp.sum(q[:, None] * (params.mean[..., None] + matmul(params.loadings, kernel.view(x).factors)), 0)

        return jnp.where(jnp.isnan(x), by_tiles(fill, (x, q[:, :k]), self.width(x, k)), x)

    def marginal(self, params: FactorParams, columns: tuple[Any, ...]) -> tuple[Family, Any]:
        return self._restrict(params, split_columns(columns, params.mean.shape[1])[0])

    def condition(self, params: FactorParams, x: Array, columns: tuple[Any, ...]) -> tuple[Family, Any]:
        tile, others = place_row(x, columns, params.mean)
        row = FactorKernel.of(params, missing=True).view(tile)
        lower, pivots = ldl(row.spread[..., 0].T)
        loadings = matmul(params.loadings, lower * jnp.sqrt(jnp.maximum(pivots, 0))[:, None])
        mean = params.mean + matvec(params.loadings, row.factors[..., 0])
        return self._restrict(params.replace(mean=mean, loadings=loadings), others)

    def _restrict(self, params: FactorParams, kept: np.ndarray) -> tuple[Family, Any]:
        """Some of the columns. If they are no more than the factors, they are a plain Gaussian."""
        log_scale = params.log_scale if self.noise == "spherical" else params.log_scale[:, kept]
        params = FactorParams(params.mean[:, kept], params.loadings[:, kept], log_scale)
        if len(kept) > self.rank:
            return self.replace(fixed=None), params
        slopes, pivots = triangular(jnp.concatenate([params.loadings, diagonal_matrix(params.scale)], -1))
        return Gaussian(missing=self.missing), GaussianParams(params.mean, 0.5 * jnp.log(pivots), slopes)

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> FactorParams:
        self._check_rank(d := x.shape[1])
        mean, variance = column_moments(x, weights, self.missing)
        scale = jnp.tile(jnp.sqrt(variance.mean(keepdims=True) if self.noise == "spherical" else variance), (k, 1))
        # Loadings of 0 are a saddle, and equal ones stay equal.
        loadings = scale[..., None] * jax.random.normal(key, (k, d, self.rank), x.dtype) / d**0.5
        return FactorParams(jnp.tile(mean, (k, 1)), loadings, jnp.log(scale))

    def min_rows(self, x: Array) -> int:
        return max(5, 2 * self.rank + 4)

    def params(self, values: Values, k: int) -> FactorParams:
        check_names(values, FactorParams.value_names, "FactorAnalyzer")
        given = [as_floats(values[name]) for name in FactorParams.value_names]
        mean, loadings, noise = cast(given, float_type(given))
        if mean.ndim != 2 or len(mean) != k or loadings.shape != (*mean.shape, self.rank) or noise.shape != mean.shape:
            raise ValueError(
                f"mean, loadings and noise must have shapes ({k}, d), ({k}, d, {self.rank}) and ({k}, d), "
                f"but have {mean.shape}, {loadings.shape} and {noise.shape}."
            )
        self._check_rank(mean.shape[1])
        self._check_noise(noise)
        return FactorParams(mean, loadings, self._log_scale(noise))

    def _log_scale(self, noise: Array) -> Array:
        return 0.5 * jnp.log(noise[:, :1] if self.noise == "spherical" else noise)

    def _check_rank(self, d: int) -> None:
        if self.rank >= d:
            raise ValueError(f"rank must be less than the {d} columns, but is {self.rank}. Use Gaussian instead.")

    def _check_noise(self, noise: Array, free: bool = False) -> None:
        if is_concrete(noise):
            values = np.atleast_1d(noise)
            if not np.all(((values > 0) & (values < np.inf)) | (free & np.isnan(values))):
                raise ValueError(f"noise must hold positive, finite variances, but is {values}.")
            if self.noise == "spherical" and not np.allclose(values, values[..., :1], 1e-3, 0, equal_nan=True):
                raise ValueError(f"Spherical noise must be the same in every column, but is {values}.")

    def _pins(self, like: FactorParams) -> FactorParams:
        """The leaves that `fixed` holds, and NaN for the others."""
        mean, loadings, noise = (self.held(name, getattr(like, name)) for name in like.value_names)
        return FactorParams(mean, loadings, self._log_scale(noise))

    def constrain(self, params: FactorParams, k: int) -> FactorParams:
        return hold(params, self._pins(params)) if self.fixed else params

    def num_params(self, params: FactorParams) -> Array:
        """Rotations of the factors change nothing, so they do not count. Each fixed loading rules one out."""
        free = jax.tree.map(jnp.isnan, self._pins(params))
        rotations = jnp.maximum(self.rank * (self.rank - 1) // 2 - jnp.sum(~free.loadings, (1, 2)), 0)
        return free.mean.sum() + free.loadings.sum() + free.log_scale.sum() - rotations.sum()

    def units(self, params: FactorParams) -> FactorParams:
        served = params.mean.shape[1] / params.log_scale.shape[1]
        loadings = jnp.broadcast_to(params.scale[..., None], params.loadings.shape)
        return FactorParams(params.scale, loadings, jnp.full_like(params.log_scale, (2 * served) ** -0.5))
