"""Normal-inverse-Wishart posteriors over means and covariances (Attias, 2000).

The point holds the mean of μ, and the inverse of the expected precision. A diagonal covariance has a gamma precision
for each column, and a spherical one has one for all.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.resolution import variance_floor
from jaxem.families.elliptical.student_t import StudentParams, StudentT, decay_of, log_constant
from jaxem.families.gaussian.family import normal_offsets
from jaxem.families.gaussian.m_step import estimate, is_live
from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.gaussian.structures import NAMES
from jaxem.numerics.control import is_concrete
from jaxem.numerics.linalg import diagonal, diagonal_matrix, ldl, matmul
from jaxem.numerics.pytree import Stats, Tree, epsilon, static
from jaxem.numerics.special import digamma_gap, ratio_deviance
from jaxem.protocols.family import Estimate, Family, Kernel, Values
from jaxem.variational.conjugate import Averages, Conjugate, Posterior, ShiftedKernel
from jaxem.variational.laws import CovarianceLaw, StudentLaw, log_terms

_COLLINEAR = 64  # times ε of its variance: a column of which no more is left is a combination of those before it
_LEAST_SHAPE = 1e-6  # an extrapolation may overshoot the least degrees of freedom


def wishart_shapes(df: Array, d: int) -> Array:
    """(k, d) the gamma shapes of a Wishart matrix's pivots (Bartlett, 1933)."""
    return jnp.maximum((df[:, None] - np.arange(d, dtype=df.dtype)) / 2, _LEAST_SHAPE)


def log_determinant_gap(shapes: Array, half_df: Array) -> Array:
    """(k,) E log |Λ| − log |E Λ|, for pivots with these shapes and the common rate `half_df`."""
    return jnp.sum(jnp.log(shapes / half_df) - digamma_gap(shapes), 1)


def whitened_root(params: GaussianParams, other: GaussianParams) -> Array:
    """The factor of the other covariances, in the whitened frame of these: (k, d, d), or its (k, d) diagonal."""
    return other.scale / params.scale if params.slopes is None else matmul(params.whitening, other.cholesky)


def precision_divergence(
    params: GaussianParams, prior: GaussianParams, df: Array, prior_df: Array, shapes: Callable[[Array], Array]
) -> Array:
    """(k,) KL between the distributions of the precisions."""
    d, log_ratios = params.mean.shape[1], jnp.broadcast_to(prior.log_scale - params.log_scale, params.mean.shape)
    mismatch = jnp.sum(jnp.expm1(2 * log_ratios) - 2 * log_ratios, 1)
    if params.slopes is not None:
        mismatch += jnp.sum(jnp.tril(whitened_root(params, prior), -1) ** 2, (1, 2))
    return log_terms(shapes(df), shapes(prior_df)).sum(1) + prior_df / 2 * (d * jnp.log(df / prior_df) + mismatch)


def prior_moments(about: GaussianParams, prior: GaussianParams, strength: Array, rows: Array) -> Stats:
    """The moments that a prior adds: its mean for `strength` rows, and each column of its factor for (k, d) `rows`."""
    centre, root = about.whiten(prior.mean - about.mean), whitened_root(about, prior)
    first = strength[:, None] * centre
    if about.slopes is None:
        return {"first": first, "second": first * centre + rows * root**2}
    return {"first": first, "second": first[:, :, None] * centre[:, None] + matmul(root * rows[:, None], root.mT)}


def where_live(live: Array, params: Tree, prior: Tree) -> Tree:
    """A component without rows is its prior exactly. What the components share is left alone."""

    def pick(own: Array, other: Array) -> Array:
        return own if len(own) < len(live) else jnp.where(live.reshape(-1, *[1] * (own.ndim - 1)), own, other)

    return jax.tree.map(pick, params, prior)


def _collinear_alike(best: Estimate, prior: GaussianParams, live: Array) -> Estimate:
    """Where the prior is singular, its variance is a floor. Else it would shrink with the rows, and favour merging."""
    collinear = prior.scale**2 < 2 * _COLLINEAR * epsilon(prior.mean) * prior.variance
    raised = collinear[: len(prior.log_scale)] & (best.params.log_scale < prior.log_scale)
    params = best.params.replace(log_scale=jnp.where(raised, prior.log_scale, best.params.log_scale))
    return best.replace(params=params, floored=jnp.maximum(best.floored, jnp.where(live, raised.sum(1), 0)))


def regular(variance: Array, mean: Array) -> Array:
    """A constant column gets a variance of its own size."""
    return jnp.where(variance > (epsilon(mean) * mean) ** 2, variance, jnp.where(mean == 0, 1, mean**2))


def log_student(log_normalizer: Array, distance: Array, d: Any, df: Array, inflation: Array) -> Array:
    """The log density of a t, from that of a normal whose covariance is its scale matrix over `inflation`."""
    d, tail = jnp.asarray(d, df.dtype), 1 / df
    stretch = jnp.log1p(tail * distance / inflation)
    return log_normalizer - d / 2 * jnp.log(inflation) + log_constant(tail, d) - decay_of(tail, d, stretch)


def student_factors(key: Array, df: Array) -> Array:
    """What turns normal draws into those of a t."""
    return jnp.sqrt(df / 2 / jax.random.gamma(key, df / 2, dtype=df.dtype))


class NormalConjugate(Conjugate):
    """The sizes are `strength` (k,), the rows behind the mean, and `df` (k or 1,).

    Attributes:
        wishart: A diagonal or spherical point stands for a full Wishart precision, as in scikit-learn.
    """

    wishart: bool = static(default=False)

    @classmethod
    def of(cls, family: Any) -> Self:
        if not family.structure.is_plain:
            raise ValueError(
                f"Variational takes the covariances {tuple(NAMES)}, EEI and EII, which have conjugate priors, "
                f"but not {family.covariance!r}."
            )
        return super().of(family)

    def read(self, x: Any) -> Any:
        prior = self.family.prior
        if prior is not None and is_concrete(prior):
            d = np.shape(x)[-1] if np.ndim(x) > 1 and self.family.has_slopes else 1
            if np.asarray(prior.df).min() <= d - 1:
                raise ValueError(f"Variational needs a proper prior: df must be over {d - 1}, but is {prior.df}.")
        return self.family.read(x)

    def size_shapes(self, point: GaussianParams) -> dict[str, tuple[int, ...]]:
        return {"df": (len(point.log_scale),), "strength": (len(point.mean),)}

    def _shapes(self, point: GaussianParams) -> Callable[[Array], Array]:
        """From the degrees of freedom to (k, d or 1) shapes of independent gamma variables."""
        d, columns = point.mean.shape[1], point.log_scale.shape[1]
        if self.wishart or point.slopes is not None:
            return lambda df: wishart_shapes(df, d)
        return lambda df: jnp.tile(df[:, None] * (d / columns / 2), (1, columns))

    def _prior(self, like: GaussianParams, mean: Array, covariance: Array, strength: Any, df: Any) -> Posterior:
        """From (k or 1, d, d) matrices, or their diagonals if the point has no slopes."""
        owners, slopes, pivots = len(like.log_scale), None, covariance[: len(like.log_scale)]
        if like.slopes is not None:
            floor = _COLLINEAR * epsilon(mean) * diagonal(pivots)
            slopes, pivots = ldl(pivots, floor)
            pivots = jnp.maximum(pivots, floor)
        elif like.log_scale.shape[1] == 1:
            pivots = pivots.mean(1, keepdims=True)
        sizes = {"df": jnp.log(jnp.atleast_1d(df)[:owners]), "strength": jnp.log(strength)}
        return Posterior(GaussianParams(mean, 0.5 * jnp.log(pivots), slopes), sizes)

    def given_prior(self, like: GaussianParams) -> Posterior:
        prior = self.family.prior.expand(like.mean)
        covariance = prior.scale / prior.df[:, None, None]
        covariance = diagonal(covariance) if like.slopes is None else covariance
        return self._prior(like, prior.mean, covariance, prior.strength, prior.df)

    def default_prior(self, like: GaussianParams, x: Array, averages: Averages, floor: Array | None) -> Posterior:
        """With the fewest whole degrees of freedom that are proper, and means that spread as the data do."""
        d, mean, full = x.shape[1], averages.mean(x), like.slopes is not None
        df = float(d if full else 1)
        # A narrow prior costs each full covariance about d² / 2 times the log of how much too narrow it is.
        share = (averages.narrowing(d, 1.0) if self.family.structure == tuple("VVV") else averages.narrowing(d)) / df
        least = next((value for value in (self.family.min_variance, floor) if value is not None), 0)
        if full:
            covariance = share * averages.products(x - mean)
            variance = regular((diagonal(covariance) + least) / share, mean) * share
            covariance = jnp.where(jnp.eye(d, dtype=bool), diagonal_matrix(variance), covariance)
        else:
            covariance = regular(averages.mean((x - mean) ** 2) + least / share, mean) * share
        return self._prior(like, mean, covariance[None], jnp.minimum(share, 0.01), df)

    def expected(self, params: Posterior) -> tuple[Tree, Callable[[Kernel], Kernel]]:
        d, shapes = params.mean.shape[1], self._shapes(params.point)(params.df)
        columns = d / shapes.shape[1]  # that each precision serves
        offsets = (columns * log_determinant_gap(shapes, columns * params.df[:, None] / 2) - d / params.strength) / 2
        return params.point, lambda kernel: ShiftedKernel(kernel, offsets)

    def updated(self, about: Posterior, stats: Stats) -> Estimate:
        prior, count, live = about.prior, stats["count"], is_live(stats["count"])
        shared = len(prior.df) < len(count)
        # A covariance that all components share is drawn once, so they divide its prior among them.
        rows = jnp.where(live, prior.df / live.sum(dtype=count.dtype) if shared else prior.df, 0)
        added = prior_moments(about.point, prior.point, prior.strength, rows[:, None])
        both = stats | {name: stats[name] + part for name, part in added.items()}
        both |= {"count": count + rows, "mass": count + prior.strength}
        best = estimate(self.family.structure, about.point, both, variance_floor(stats, self.family.min_variance))
        sizes = {"df": prior.df + (count.sum() if shared else count), "strength": prior.strength + count}
        if about.slopes is not None:
            best = _collinear_alike(best, prior.point, live)
        point = where_live(live, best.params, prior.point)
        return best.replace(params=Posterior(point, jax.tree.map(jnp.log, sizes)))

    def divergence(self, params: Posterior, prior: Posterior) -> Array:
        (k, d), point = params.mean.shape, params.point
        miss = jnp.sum(point.whiten(prior.mean - point.mean) ** 2, 1)
        of_mean = (d * ratio_deviance(prior.strength / params.strength) + prior.strength * miss) / 2
        of_precision = precision_divergence(point, prior.point, params.df, prior.df, self._shapes(point))
        return of_mean + jnp.where(np.arange(k) < len(params.df), of_precision, 0)

    # What the posterior says. Each column of a new row, and of the mean, follows a t.

    def _student(self, params: Posterior) -> tuple[Array, Array]:
        """(k,) its degrees of freedom, and its squared scale over the point's variance if the mean were known."""
        (k, d), shapes = params.mean.shape, self._shapes(params.point)(params.df)
        df = jnp.broadcast_to(2 * shapes[:, -1], k)
        return df, d / shapes.shape[1] * params.df / df

    def laws(self, params: Posterior) -> Values:
        df, inflation = self._student(params)
        scale = jnp.sqrt(params.variance * (inflation / params.strength)[:, None])
        shape, rate = (part[:, None, None] / 2 for part in (df, df * inflation))
        return {
            "mean": StudentLaw(df[:, None], params.mean, scale),
            "covariance": CovarianceLaw(shape, rate * params.covariance, params.point.slopes is None),
        }

    def predictive(self, params: Posterior) -> tuple[Family, Tree]:
        if params.slopes is None and params.log_scale.shape[1] > 1:
            return super().predictive(params)
        return self._as_student(params)

    def _as_student(self, params: Posterior) -> tuple[StudentT, StudentParams]:
        point, (k, d), (df, inflation) = params.point, params.mean.shape, self._student(params)
        log_scale = point.log_scale + 0.5 * jnp.log(inflation * (1 + 1 / params.strength))[:, None]
        slopes = None if point.slopes is None else jnp.broadcast_to(point.slopes, (k, d, d))
        structure = "full" if slopes is not None else "diag" if log_scale.shape[1] > 1 else "spherical"
        normal = GaussianParams(point.mean, log_scale, slopes)
        return StudentT(structure, missing=self.missing), StudentParams(normal, jnp.log(df))

    def log_predictive(self, params: Posterior, x: Array) -> Array:
        """For diagonal covariances, whose columns are independent."""
        scale, df = params.point.scale[:, :, None], self._student(params)[0][:, None, None]
        z = (jnp.where(jnp.isnan(x), 0, x)[None] - params.mean[:, :, None]) / scale
        inflation = 1 + 1 / params.strength[:, None, None]
        cells = log_student(-jnp.log(scale * (2 * np.pi) ** 0.5), z**2, 1, df, inflation)
        return jnp.where(jnp.isnan(x), 0, cells).sum(1)

    def marginals(self, params: Posterior, given: Tree) -> Tree:
        family, student = self._as_student(params)
        return family.marginals(student, given).replace(covariance=None)

    def sample(self, params: Posterior, z: Array, key: Array, given: Tree) -> Array:
        first, second = jax.random.split(key)
        offsets, df = normal_offsets(params.point, z, first), self._student(params)[0]
        factors = student_factors(second, jnp.broadcast_to(df[z, None], offsets.shape))
        return params.mean[z] + offsets * factors * jnp.sqrt(1 + 1 / params.strength)[z, None]
