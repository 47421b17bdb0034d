"""Matrix-normal-inverse-Wishart posteriors over lines.

The precision of a line's locations is `strength` times the second moments of (1, covariates) under `design`. A
design and the lines on it make one normal distribution of covariates and responses, and the M-step is that of a normal.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.resolution import variance_floor
from jaxem.families.elliptical.student_t import StudentParams, StudentT
from jaxem.families.gaussian.family import normal_offsets
from jaxem.families.gaussian.kernels import CentredKernel
from jaxem.families.gaussian.m_step import is_live, maximize
from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.gaussian.structures import Structure
from jaxem.families.gaussian.values import from_matrices
from jaxem.families.regression.base import Pair
from jaxem.families.regression.lines import Frame, Lines
from jaxem.numerics.checks import as_floats
from jaxem.numerics.linalg import invert_unit_lower, matmul, matvec, unit_lower
from jaxem.numerics.pytree import Stats, Tree
from jaxem.numerics.special import ratio_deviance
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate, Kernel, Values
from jaxem.variational.conjugate import Averages, Conjugate, Posterior
from jaxem.variational.laws import CovarianceLaw, ScaleLaw, StudentLaw
from jaxem.variational.normal import (
    log_determinant_gap,
    log_student,
    precision_divergence,
    prior_moments,
    regular,
    student_factors,
    where_live,
    whitened_root,
    wishart_shapes,
)

_NARROWING = 1e-3  # the default prior's variance of the errors over that of the responses, and its worth in rows


def _framed(lines: Lines, design: GaussianParams) -> Lines:
    return lines.replace(frame=lax.stop_gradient(Frame(design.mean, design.log_scale, design.slopes)))


def _joint(lines: Lines, design: GaussianParams) -> GaussianParams:
    """The normal distribution of (covariates, responses)."""
    (k, r, p), lower = lines.coefficients.shape, unit_lower(design.slopes)
    errors = jnp.zeros((k, r, r), lower.dtype) if lines.slopes is None else lines.slopes
    slopes = jnp.block([[lower, jnp.zeros((k, p, r), lower.dtype)], [matmul(lines.coefficients, lower), errors]])
    level = lines.replace(frame=lines.frame.replace(centre=design.mean)).level
    return GaussianParams(jnp.hstack([design.mean, level]), jnp.hstack([design.log_scale, lines.log_scale]), slopes)


def _parted(joint: GaussianParams, like: Lines) -> tuple[Lines, GaussianParams]:
    """The inverse of `_joint`."""
    p = like.coefficients.shape[2]
    design = GaussianParams(joint.mean[:, :p], joint.log_scale[:, :p], joint.slopes[:, :p, :p])
    coefficients = matmul(joint.slopes[:, p:, :p], invert_unit_lower(unit_lower(design.slopes)))
    intercept, slopes = joint.mean[:, p:] - matvec(coefficients, design.mean), joint.slopes[:, p:, p:]
    lines = Lines(intercept, coefficients, joint.log_scale[:, p:], like.frame, None if like.slopes is None else slopes)
    return _framed(lines, design), design


def _leverage(params: Posterior, covariates: Array) -> Array:
    """(k, t) the variance of a line's height at (p, t) covariates, over that of its errors."""
    kernel = CentredKernel(params.design, params.design.whitening)
    return (1 + kernel.distances(kernel.view(covariates))) / params.strength[:, None]


class LineKernel(Kernel):
    """A row is less likely the less certain the line is where it lies."""

    plain: Any
    params: Posterior

    def view(self, x: Pair) -> tuple[Any, Array]:
        return self.plain.view(x), x[0]

    def log_prob(self, view: tuple[Any, Array]) -> Array:
        df, r = self.params.df, view[0].z.shape[1]
        gap = log_determinant_gap(wishart_shapes(df, r), df[:, None] / 2)
        offsets = (gap[:, None] - r * _leverage(self.params, view[1])) / 2
        return self.plain.log_prob(view[0]) + jnp.where(view[0].seen, offsets, 0)

    def sums(self, view: tuple[Any, Array], q: Array) -> Stats:
        return self.plain.sums(view[0], q)

    def rounding_error(self) -> Array:
        return self.plain.rounding_error()


class LineConjugate(Conjugate):
    """The sizes are `strength` and `df`, both (k,)."""

    def size_shapes(self, point: Tree) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("df", "strength"), (len(point.intercept),))

    def sharp(self, point: Tree) -> Posterior:
        frame = point.frame
        return super().sharp(point).replace(design=GaussianParams(frame.centre, frame.log_spread, frame.slopes))

    def _prior(self, like: Tree, locations: Array, variance: Array, design: Pair, strength: Any, df: Any) -> Posterior:
        """From (k or 1, r, 1 + p) locations, the errors' variances, and the covariates' means and variances."""
        frame = Frame.upright(design[0], 0.5 * jnp.log(design[1]))
        slopes = None if like.lines.slopes is None else jnp.zeros_like(like.lines.slopes)
        lines = Lines(locations[:, :, 0], locations[:, :, 1:], 0.5 * jnp.log(variance), frame, slopes)
        return self.sharp(like.like(lines)).replace(log_sizes={"df": jnp.log(df), "strength": jnp.log(strength)})

    def given_prior(self, like: Tree) -> Posterior:
        prior = self.family.hyperparameters(like)
        df, variance = 2 * prior.shape + prior.scale.shape[1] - 1, prior.strength[:, 1:] / prior.strength[:, :1]
        design = jnp.zeros_like(variance), variance
        return self._prior(like, prior.mean, 2 * prior.scale / df[:, None], design, prior.strength[:, 0], df)

    def default_prior(self, like: Tree, x: Pair, averages: Averages, floor: Array | None) -> Posterior:
        """Level lines through the mean, whose slopes are scaled by the spread of each covariate."""
        columns, (_, r, p) = jnp.column_stack(x), like.lines.coefficients.shape
        mean = averages.mean(columns)
        mean, variance = mean[None], regular(averages.mean((columns - mean) ** 2), mean)[None]
        errors = variance[:, p:] * (_NARROWING / r) + (0 if floor is None else floor)
        locations = jnp.pad(mean[:, p:, None], [(0, 0), (0, 0), (0, p)])
        return self._prior(like, locations, errors, (mean[:, :p], variance[:, :p]), _NARROWING, float(r))

    def expected(self, params: Posterior) -> tuple[Tree, Callable[[Kernel], Kernel]]:
        return params.point, lambda kernel: LineKernel(kernel, params)

    def updated(self, about: Posterior, stats: Stats) -> Estimate:
        prior, moments, lines = about.prior, stats["moments"], about.point.lines
        (_, r, p), seen, frame = lines.coefficients.shape, moments[:, 0, 0], lax.stop_gradient(lines.frame)
        anchor = _joint(lines, GaussianParams(frame.centre, frame.log_spread, frame.slopes))
        live, strength, df = is_live(stats["count"]), prior.strength + seen, prior.df + seen
        rows = jnp.where(np.arange(p + r) < p, prior.strength[:, None], prior.df[:, None])
        added = prior_moments(anchor, _joint(prior.point.lines, prior.design), prior.strength, rows)
        both = {"first": moments[:, 1:, 0] + added["first"], "second": moments[:, 1:, 1:] + added["second"]}
        joint, floored, rough = maximize(anchor, both | {"count": jnp.where(live, strength, 0), "error": 0 * seen})
        lines, design = _parted(joint, lines)
        log_scale, floored = lines.log_scale + 0.5 * jnp.log(strength / df)[:, None], floored[:, p:]
        if (least := variance_floor(stats)) is not None:
            least = 0.5 * jnp.log(least)
            log_scale, floored = jnp.maximum(log_scale, least), floored | (log_scale < least)
        point, design = where_live(
            live, (about.point.like(lines.replace(log_scale=log_scale)), design), (prior.point, prior.design)
        )
        sizes = {"df": jnp.log(df), "strength": jnp.log(strength)}
        return Estimate(Posterior(point, sizes, design), jnp.where(live, floored.sum(1), 0), rough)

    def divergence(self, params: Posterior, prior: Posterior) -> Array:
        lines, before, design = params.point.lines, prior.point.lines, params.design
        (_, r, p), ratio = lines.coefficients.shape, prior.strength / params.strength
        # The spread of the locations, against the prior's.
        volume = p * jnp.log(ratio) + 2 * jnp.sum(prior.design.log_scale - design.log_scale, 1)
        trace = jnp.sum(design.whiten(prior.design.mean - design.mean) ** 2, 1)
        trace += jnp.sum(whitened_root(design, prior.design) ** 2, (1, 2))
        spread = ratio_deviance(ratio) + ratio * trace - p - volume
        # Their centre, against the prior's, at the prior's own covariates.
        turn = lines.coefficients - before.coefficients
        level = lines.intercept - before.intercept + matvec(turn, prior.design.mean)
        miss = lines.whiten(jnp.concatenate([level[:, :, None], matmul(turn, prior.design.cholesky)], 2))
        errors = precision_divergence(
            lines.errors, before.errors, params.df, prior.df, lambda df: wishart_shapes(df, r)
        )
        return errors + (r * spread + prior.strength * jnp.sum(miss**2, (1, 2))) / 2

    # What the posterior says. Locations and new responses follow a t.

    def _student(self, params: Posterior) -> tuple[Array, Array]:
        """(k, 1) its degrees of freedom, and its squared scale over the errors' variance if the line were known."""
        df = 2 * wishart_shapes(params.df, params.point.lines.intercept.shape[1])[:, -1:]
        return df, params.df[:, None] / df

    def laws(self, params: Posterior) -> Values:
        point, (df, inflation) = params.point, self._student(params)
        lines, variance = point.lines, inflation * point.lines.errors.variance
        at_zero = _leverage(params, jnp.zeros((lines.coefficients.shape[2], 1), df.dtype))
        slopes = jnp.sum(params.design.whitening**2, 1) / params.strength[:, None]
        scales = {"intercept": variance * at_zero, "coefficients": variance[:, :, None] * slopes[:, None]}

        def student(name: str) -> StudentLaw:
            centre = getattr(point, name)
            return StudentLaw(
                df.reshape(-1, *[1] * (centre.ndim - 1)), centre, scales[name].reshape(centre.shape) ** 0.5
            )

        laws: Values = {name: student(name) for name in scales}
        if "scale" in point.value_names:
            return laws | {"scale": ScaleLaw(params.df / 2, params.df / 2 * point.scale**2)}
        rate = params.df[:, None, None] / 2
        return laws | {"covariance": CovarianceLaw(df[:, :, None] / 2, rate * lines.covariance, False)}

    def log_predictive(self, params: Posterior, x: Pair) -> Array:
        view, (df, inflation) = self.family.kernel(params.point).view(x), self._student(params)
        normal = params.point.lines.errors.log_normalizer[:, None], jnp.sum(view.z**2, 1), view.z.shape[1]
        if (known := view.conditioned) is not None:
            normal = known.log_normalizer, known.distance, jnp.sum(~known.hidden, 0)
        return jnp.where(view.seen, log_student(*normal, df, inflation * (1 + _leverage(params, x[0]))), 0)

    def marginals(self, params: Posterior, given: Tree) -> Marginals:
        plain, errors = self.family.marginals(params.point, given), params.point.lines.errors
        (df, inflation), shape = self._student(params), plain.mean.shape
        inflation *= 1 + _leverage(params, jnp.reshape(given, (-1, 1)).astype(df.dtype))
        normal = errors.replace(
            mean=plain.mean.reshape(errors.mean.shape), log_scale=errors.log_scale + jnp.log(inflation) / 2
        )
        law: Any = StudentT().marginals(StudentParams(normal, jnp.log(df[:, 0])), None)
        return plain.replace(
            mean=law.mean.reshape(shape),
            variance=law.variance.reshape(shape),
            cdf=lambda x: law.cdf(x).reshape(shape),
            covariance=law.covariance if len(shape) == 2 else None,
        )

    def sample(self, params: Posterior, z: Array, key: Array, given: Tree) -> Pair:
        (first, second), (df, inflation) = jax.random.split(key), self._student(params)
        covariates, mean = self.family.given_predictors(params.point, z, given)
        inflation = (inflation * (1 + _leverage(params, covariates.T)))[z, jnp.arange(len(z))][:, None]
        offsets = normal_offsets(params.point.lines.errors, z, first) * student_factors(second, df[z])
        return covariates, mean + (offsets * jnp.sqrt(inflation)).reshape(mean.shape)

    # Parameters.

    def params(self, values: Values, k: int) -> Posterior:
        params = super().params({name: value for name, value in values.items() if name != "design"}, k)
        if "design" not in values:
            return params
        mean, factor = (as_floats(values["design"][name]) for name in ("mean", "cholesky"))
        design: Any = from_matrices(Structure.named("full"), mean, factor, True)
        return params.replace(point=params.point.like(_framed(params.point.lines, design)), design=design)

    def stored_values(self, params: Posterior) -> Values:
        return super().stored_values(params) | {
            "design": {"mean": params.design.mean, "cholesky": params.design.cholesky}
        }

    def anchored(self, params: Posterior) -> Posterior:
        design = params.prior.design
        return params.replace(point=params.point.like(_framed(params.point.lines, design)), design=design)
