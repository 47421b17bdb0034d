"""Lines with normal errors."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.resolution import variance_floor
from jaxem.families.columnwise.base import POSITIVE, REAL, column_means
from jaxem.families.regression.base import Pair, Regression
from jaxem.numerics.checks import as_floats, check_names
from jaxem.numerics.design import LinearParams, level_at
from jaxem.numerics.linalg import diagonal, invert_unit_lower, ldl, matmul, matvec, unit_lower
from jaxem.numerics.metric import Informed, Scaling
from jaxem.numerics.pytree import Node, Params, Stats, cast, epsilon, float_type, zeros_like
from jaxem.priors.scalar import NormalInverseGamma
from jaxem.protocols.family import Estimate, Kernel, Values


class Frame(Node):
    """Where each component's covariates lay at the last M-step. It does not enter the density.

    Statistics and steps are taken in this frame, because float32 cannot hold the raw moments of a column such as
    a year, and a step in a coefficient means nothing without the spread of its covariate.

    Attributes:
        centre, log_spread: (k, p). Each spread is conditional on the columns before it.
        slopes: (k, p, p), of which the entries below the diagonal are those of a unit triangular factor.
    """

    centre: Array
    log_spread: Array
    slopes: Array

    @classmethod
    def upright(cls, centre: Array, log_spread: Array) -> "Frame":
        return cls(centre, log_spread, jnp.zeros((*centre.shape, centre.shape[1]), centre.dtype))

    @property
    def unwhitening(self) -> Array:
        return unit_lower(self.slopes) * jnp.exp(self.log_spread)[:, None]

    @property
    def whitening(self) -> Array:
        return invert_unit_lower(unit_lower(self.slopes)) * jnp.exp(-self.log_spread)[:, :, None]


class RegressionParams(Params):
    intercept: Array
    coefficients: Array
    log_scale: Array
    frame: Frame

    value_names = ("intercept", "coefficients", "scale")

    @property
    def scale(self) -> Array:
        """(k,) standard deviation of the errors."""
        return jnp.exp(self.log_scale)


class LinearRegression(Regression, Informed):
    """A normal response with mean intercept + coefficients · covariates (DeSarbo and Cron, 1988).

    Observations are `(covariates, response)`. The values are `intercept` (k,), `coefficients` (k, p) and `scale`
    (k,), and the prior is `NormalInverseGamma`. A coefficient that the data do not determine stays where it is.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_options(RegressionParams.value_names, NormalInverseGamma)
        _check_values(self.fixed or {})

    def _free(self, params: RegressionParams) -> tuple[Array, Array]:
        k, p = params.coefficients.shape
        return self.is_free("intercept", (k,)), self.is_free("coefficients", (k, p))

    def _frame(self, params: RegressionParams) -> Frame:
        """A shift of the covariates is absorbed by the intercept, so it needs both to be free."""
        frame, (intercept, coefficients) = lax.stop_gradient(params.frame), self._free(params)
        return frame.replace(centre=jnp.where(intercept[:, None] & coefficients, frame.centre, 0))

    def kernel(self, params: RegressionParams) -> "ResidualKernel":
        frame = self._frame(params)
        return ResidualKernel(
            params.replace(frame=frame), jnp.where(self._free(params)[1][:, None], frame.whitening, 0)
        )

    def maximize(self, about: RegressionParams, stats: Stats) -> Estimate:
        """Least squares of the anchor's residuals on its whitened covariates."""
        kernel, eps, k = self.kernel(about), epsilon(about.intercept), len(about.intercept)
        frame, prior = kernel.params.frame, cast(self.prior, about.intercept.dtype)
        seen = stats["moments"][:, 0, 0]
        live = seen > 1e-30 * stats["count"].sum()
        moments = stats["moments"] if prior is None else stats["moments"] + kernel.prior_moments(prior)
        moments = jnp.where(live[:, None, None], moments, jnp.eye(moments.shape[1], dtype=moments.dtype))
        weight, moments = moments[:, 0, 0], moments / moments[:, :1, :1]
        mean, squares = jnp.where(self._free(about)[0][:, None], moments[:, 1:, 0], 0), diagonal(moments)[:, 1:]
        scatter = moments[:, 1:, 1:] - mean[:, :, None] * mean[:, None]

        centre = frame.centre + matvec(frame.unwhitening, mean[:, :-1])
        variance = jnp.sum(matmul(frame.unwhitening, scatter[:, :-1, :-1]) * frame.unwhitening, -1)
        centre, spread = lax.stop_gradient((centre, jnp.sqrt(jnp.maximum(variance, 0))))
        least = _resolution(jnp.abs(centre), spread) * jnp.exp(-frame.log_spread)
        floor = lax.stop_gradient(64 * eps * squares).at[:, :-1].max(jnp.where(least > 0, least**2, 1))
        lower, pivots = ldl(scatter, floor)

        slopes = -invert_unit_lower(lower)[:, -1, :-1]
        coefficients = about.coefficients + about.scale[:, None] * matvec(kernel.whitening.mT, slopes)
        level = about.scale * (mean[:, -1] - jnp.sum(slopes * mean[:, :-1], 1))
        intercept = about.intercept + (level - jnp.sum((coefficients - about.coefficients) * frame.centre, 1))

        residual = pivots[:, -1]
        if prior is not None:
            residual = weight * residual + 2 * prior.scale / about.scale**2
            residual /= seen + 2 * prior.shape + 3 + centre.shape[1]
        size = jnp.abs(intercept) + jnp.sum(jnp.abs(coefficients) * (jnp.abs(centre) + spread), 1)
        least = _resolution(size, about.scale * jnp.sqrt(jnp.maximum(residual, 0)))
        least = jnp.maximum(least, jnp.finfo(least.dtype).tiny ** 0.5) / about.scale
        least = lax.stop_gradient(jnp.maximum(least**2, floor[:, -1]))
        if (recorded := variance_floor(stats)) is not None:
            least = jnp.maximum(least, recorded / about.scale**2)

        ratio, steady = jnp.exp(frame.log_spread[:, :, None] - frame.log_spread[:, None]), jnp.maximum(pivots, floor)
        slopes = matmul(unit_lower(frame.slopes), lower[:, :-1, :-1] * ratio)
        frame = lax.stop_gradient(Frame(centre, frame.log_spread + 0.5 * jnp.log(steady[:, :-1]), slopes))
        new = RegressionParams(
            intercept, coefficients, about.log_scale + 0.5 * jnp.log(jnp.maximum(residual, least)), frame
        )
        params = jax.tree.map(lambda new, old: jnp.where(live.reshape(k, *[1] * (new.ndim - 1)), new, old), new, about)
        floored = live & (residual <= least) & self.is_free("scale", (k,))
        return Estimate(params, floored, jnp.any(live[:, None] & (squares > 64 * steady)))

    def log_prior(self, params: RegressionParams) -> Array | float:
        if self.prior is None:
            return 0.0
        locations = self.prior.location_log_prob(_locations(params), params.log_scale[:, None])
        return self.prior.variance_log_prob(params.log_scale) + locations.sum(1)

    def measured(self, x: Pair) -> Array:
        return x[1]

    def width(self, x: Pair, k: int) -> int:
        return k * (2 * x[0].shape[1] + 4)

    def sample(self, params: RegressionParams, z: Array, key: Array, given: Any) -> Pair:
        covariates, mean = self.given_predictors(params, z, given)
        return covariates, mean + params.scale[z] * jax.random.normal(key, mean.shape, mean.dtype)

    def impute(self, params: RegressionParams, x: Pair, q: Array) -> Pair:
        means = params.intercept[None] + x[0] @ params.coefficients.T
        return x[0], jnp.where(jnp.isnan(x[1]), jnp.sum(q * means, 1), x[1])

    def blank(self, x: Pair, weights: Array, k: int, key: Array) -> RegressionParams:
        columns = jnp.column_stack(x)
        mean = column_means(columns, weights, k)
        variance = column_means(jnp.square(columns - mean[:1]), weights, k)
        log_spread = 0.5 * jnp.log(jnp.where(variance > 0, variance, jnp.where(mean == 0, 1, mean**2)))
        frame = Frame.upright(mean[:, :-1], log_spread[:, :-1])
        return RegressionParams(mean[:, -1], jnp.zeros_like(frame.centre), log_spread[:, -1], frame)

    def seed_rows(self, x: Pair) -> int:
        return x[0].shape[1] + 2

    def min_rows(self, x: Pair) -> int:
        return 2 * x[0].shape[1] + 3

    def params(self, values: Values, k: int) -> RegressionParams:
        check_names(values, RegressionParams.value_names, "LinearRegression")
        arrays = {name: as_floats(value) for name, value in values.items()}
        _check_values(arrays)
        arrays = cast(arrays, float_type(arrays))
        scale = arrays.pop("scale")
        line = LinearParams.of(arrays, k, "LinearRegression")
        if scale.shape != (k,):
            raise ValueError(f"LinearRegression needs a scale of shape ({k},), but got {scale.shape}.")
        zeros = jnp.zeros_like(line.coefficients)
        return RegressionParams(line.intercept, line.coefficients, jnp.log(scale), Frame.upright(zeros, zeros))

    def constrain(self, params: RegressionParams, k: int) -> RegressionParams:
        return super().constrain(params, k).replace(frame=params.frame)

    def information(self, about: RegressionParams, stats: Stats) -> Scaling:
        """Coordinates in the frame of these statistics: parameters built from values have none of their own."""
        frame = self.maximize(about, stats).params.frame
        # Of a combination of other columns only rounding is left, which would pass for a covariate. So it stays whole.
        whole = jnp.linalg.norm(frame.unwhitening, axis=-1)
        lost = jnp.exp(frame.log_spread) <= 2 * _resolution(jnp.abs(frame.centre), whole)
        slopes = jnp.where(lost[:, :, None] | lost[:, None], 0, frame.slopes)
        frame = Frame(frame.centre, jnp.where(lost, jnp.log(whole), frame.log_spread), slopes)
        return Scaling(True, self, about.replace(frame=frame))

    def standardize(self, about: RegressionParams, change: RegressionParams) -> RegressionParams:
        frame = self._frame(about)
        level = change.intercept + jnp.sum(change.coefficients * frame.centre, 1)
        slopes = matvec(frame.unwhitening.mT, change.coefficients) / about.scale[:, None]
        return RegressionParams(level / about.scale, slopes, change.log_scale * math.sqrt(2), zeros_like(frame))

    def unstandardize(self, about: RegressionParams, step: RegressionParams) -> RegressionParams:
        frame = self._frame(about)
        coefficients = matvec(frame.whitening.mT, step.coefficients) * about.scale[:, None]
        intercept = step.intercept * about.scale - jnp.sum(coefficients * frame.centre, 1)
        return RegressionParams(intercept, coefficients, step.log_scale / math.sqrt(2), zeros_like(frame))


class ResidualKernel(Kernel):
    """Its "moments" are (k, p + 2, p + 2) Σ q v vᵀ, for v = (1, whitened free covariates, residual / scale)."""

    params: RegressionParams
    whitening: Array

    def view(self, x: Pair) -> tuple[Array, Array, Array]:
        covariates, response, params = x[0][None], x[1][None], self.params
        seen, offsets = ~jnp.isnan(response), covariates - params.frame.centre[:, :, None]
        level = level_at(params.intercept, params.coefficients, params.frame.centre)
        residuals = (jnp.where(seen, response, 0) - level[:, None]) - jnp.sum(
            params.coefficients[:, :, None] * offsets, 1
        )
        largest = float(jnp.finfo(residuals.dtype).max) ** 0.4
        return seen, offsets, jnp.clip(residuals / params.scale[:, None], -largest, largest)

    def log_prob(self, view: tuple[Array, Array, Array]) -> Array:
        seen, _, residuals = view
        return jnp.where(seen, -0.5 * (residuals**2 + math.log(2 * math.pi)) - self.params.log_scale[:, None], 0)

    def sums(self, view: tuple[Array, Array, Array], q: Array) -> Stats:
        seen, offsets, residuals = view
        return {
            "count": q.sum(-1),
            "moments": self._moments(jnp.ones_like(q), offsets, residuals, jnp.where(seen, q, 0)),
        }

    def prior_moments(self, prior: NormalInverseGamma) -> Array:
        """The prior acts as one row for the intercept and one for each coefficient."""
        params, locations = self.params, _locations(self.params)
        design = jnp.eye(locations.shape[1], dtype=locations.dtype)
        offsets = design[None, 1:] - params.frame.centre[:, :, None] * design[None, :1]
        constant, strength = (jnp.broadcast_to(part, locations.shape) for part in (design[0], prior.strength))
        return self._moments(constant, offsets, (prior.mean - locations) / params.scale[:, None], strength)

    def _moments(self, constant: Array, offsets: Array, residuals: Array, weights: Array) -> Array:
        # A concatenation would not be vectorised.
        first, *_, last = jnp.eye(len(offsets[0]) + 2, dtype=offsets.dtype)[:, None, :, None]
        v = matmul(jnp.pad(self.whitening, [(0, 0), (1, 1), (0, 0)]), offsets)
        v += first * constant[:, None] + last * residuals[:, None]
        return (weights[:, None] * v) @ v.mT

    def rounding_error(self) -> Array:
        params, eps = self.params, epsilon(self.whitening)
        level = jnp.abs(params.intercept) + jnp.sum(jnp.abs(params.coefficients * params.frame.centre), 1)
        swing = jnp.sum(jnp.abs(params.coefficients[:, :, None] * params.frame.unwhitening), (1, 2))
        return jnp.square(eps * level / params.scale) + eps * (swing / params.scale + jnp.abs(params.log_scale))


def _locations(params: RegressionParams) -> Array:
    return jnp.column_stack([params.intercept, params.coefficients])


def _resolution(magnitude: Array, spread: Array) -> Array:
    """The least standard deviation that is not rounding, for each component's numbers of this size and spread."""
    eps = epsilon(spread)
    return jnp.maximum(
        4 * eps * magnitude + eps ** (2 / 3) * spread, eps**2 * jnp.max(magnitude + spread, 0, keepdims=True)
    )


def _check_values(values: Any) -> None:
    for name, value in values.items():
        (POSITIVE if name == "scale" else REAL).check(name, value)
