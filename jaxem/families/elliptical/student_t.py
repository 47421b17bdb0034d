"""Multivariate Student-t components.

All is written in tail = 1 / df, in which the log density stays smooth up to the normal at 0. EM's own update of
df slows down as 1 / df², so the step here is Newton's, on the density itself (Liu and Rubin, 1994).
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families import draws
from jaxem.families.gaussian.family import Elliptical, normal_offsets
from jaxem.families.gaussian.m_step import hold
from jaxem.families.gaussian.missing import Conditioned
from jaxem.families.gaussian.values import column_moments
from jaxem.numerics.checks import as_floats
from jaxem.numerics.control import is_concrete
from jaxem.numerics.incomplete import beta_tails
from jaxem.numerics.linalg import sum_rows
from jaxem.numerics.pytree import Node, Params, Stats, Tree, epsilon
from jaxem.numerics.special import stirling_series
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate, Family, Kernel, Values

LEAST_DF, MOST_DF = 0.1, 1e6

_START_DF = 10.0
_OUTLYING = 16.0  # a row's mean squared distance from the centre, in standard deviations


def decay_of(tail: Array, d: Array | int, stretch: Array) -> Array:
    """How far the log density has fallen at a squared distance δ, for stretch = log(1 + δ · tail)."""
    return 0.5 * (1 / tail + d) * stretch


def log_constant(tail: Array, d: Array) -> Array:
    """The log density at the centre, less a normal's. Differences of `gammaln` would cancel for large df."""
    return decay_of(tail, d, jnp.log1p(d * tail)) + _correction(tail, d)


def _correction(tail: Array, d: Array) -> Array:
    remainders = _stirling_remainder(2 * tail / (1 + d * tail)) - _stirling_remainder(2 * tail)
    return remainders - 0.5 * (jnp.log1p(d * tail) + d)


def _stirling_remainder(inverse: Array) -> Array:
    """log Γ(a) less Stirling's formula, for a = 1 / inverse. A small a is first raised by 8."""
    small = inverse > 1 / 8
    a = 1 / jnp.where(small, inverse, 1)
    rungs = a[..., None] + jnp.arange(8, dtype=a.dtype)
    ladder = jnp.sum((rungs + 0.5) * jnp.log1p(1 / rungs) - 1, -1)
    return stirling_series(jnp.where(small, 1 / (a + 8), inverse)) + jnp.where(small, ladder, 0)


def stretch_of(tail: Array, distance: Array) -> tuple[Array, Array]:
    """log(1 + δ · tail) and 1 / (1 + δ · tail). Undoing the rounding of the sum is faster than `log1p`."""
    y = distance * tail
    rounded = jnp.maximum(1 + y, 1 + epsilon(y))
    return y * jnp.log(rounded) / (rounded - 1), 1 / (1 + y)


def powers_of(tail: Array, distance: Array, stretch: Array, shrink: Array) -> tuple[Array, Array, Array]:
    """Three functions of δ in which `row_slopes` is linear. For a normal they are δ, δ² and δ³ / 3."""
    r = distance * shrink
    w = r * tail
    series = r**3 * (1 / 3 + w * (1 / 4 + w * (1 / 5 + w * (1 / 6 + w * (1 / 7)))))
    return r, r * r, jnp.where(w < epsilon(w) ** (1 / 6), series, (stretch - w - w * w / 2) * (1 / tail) ** 3)


def row_slopes(tail: Array, d: Array, first: Array, second: Array, third: Array) -> Stats:
    """Derivatives of -`decay` by the tail: the "score", minus the second one, and the score's by log δ."""
    return {
        "score": second / 4 + tail * third / 2 - d * first / 2,
        "curvature": third - d * second / 2,
        "coupling": ((1 + d * tail) * second - d * first) / 2,
    }


def constant_slopes(tail: Array, d: Array) -> Stats:
    """The "score" and "curvature" of `log_constant`."""

    def slope(tail: Array) -> Array:
        return jax.jvp(lambda tail: _correction(tail, d), (tail,), (jnp.ones_like(tail),))[1]

    first, second = jax.jvp(slope, (tail,), (jnp.ones_like(tail),))
    row = row_slopes(tail, d, *powers_of(tail, d, *stretch_of(tail, d)))
    return {"score": first - row["score"], "curvature": -second - row["curvature"]}


def tail_information(tail: Array, d: int) -> Array:
    """Roughly the Fisher information of the tail. It is exact in the limits of small and large df."""
    return d * (d + 6) / ((1 + d * tail) * (2 + (d + 6) * tail))


def next_log_df(log_df: Array, stats: Stats, growth: Array, d: int) -> Array:
    """(k,) after a step from the anchor's `log_df`, given that log δ has since changed by about `growth`."""
    tail, live = jnp.exp(-log_df), stats["count"] > 0
    curvature = jnp.maximum(stats["curvature"], 0.5 * stats["count"] * tail_information(tail, d))
    step = (stats["score"] + growth * stats["coupling"]) / jnp.where(curvature > 0, curvature, 1)
    # The slopes are the anchor's, so they count for less the more its scale was off.
    step = jnp.where(live, step / tail / (1 + 16 * growth**2), 0)
    # Towards the normal, outliers can make the curvature grow as df³. The step allows for the worst.
    change = jnp.where(step > 0, -jnp.log1p(jnp.maximum(step, 0)), 0.5 * jnp.log1p(-2 * jnp.where(step > 0, 0, step)))
    return jnp.clip(log_df + change, math.log(LEAST_DF), math.log(MOST_DF))


class StudentParams(Params):
    """Attributes:
    normal: The locations and scale matrices, as the parameters of normal components.
    log_df: (k,).
    """

    normal: Any
    log_df: Array

    value_names = ("mean", "scale", "df")

    @property
    def mean(self) -> Array:
        """(k, d) locations, which are the means if df > 1."""
        return self.normal.mean

    @property
    def scale(self) -> Array:
        """(k, d, d). The covariance is df / (df − 2) times this."""
        return self.normal.covariance

    @property
    def cholesky(self) -> Array:
        """(k, d, d) lower-triangular factor of `scale`."""
        return self.normal.cholesky

    @property
    def df(self) -> Array:
        """(k,) degrees of freedom."""
        return jnp.exp(self.log_df)


class _Distances(Node):
    """The normal kernel's view of a tile, its (k, t) squared distances δ, log(1 + δ / df) and df / (df + δ)."""

    rows: Any
    distance: Array
    stretch: Array
    shrink: Array


class StudentKernel(Kernel):
    """A normal kernel whose rows are weighted by their expected precision, (df + d) / (df + δ).

    Attributes:
        tail: (k, 1) 1 / df.
        dimensions: The numbers of cells that a row may have: d, or 0 to d if some can be missing.
        constants: (k, dimensions) `log_constant` for each.
    """

    normal: Any
    log_normalizer: Array
    tail: Array
    dimensions: Array
    constants: Array

    @classmethod
    def of(cls, normal: Kernel, params: StudentParams, missing: bool) -> "StudentKernel":
        d, tail = params.mean.shape[1], jnp.exp(-params.log_df)[:, None]
        dimensions = jnp.arange(0 if missing else d, d + 1, dtype=tail.dtype)
        return cls(normal, params.normal.plain.log_normalizer, tail, dimensions, log_constant(tail, dimensions))

    def view(self, x: Array) -> _Distances:
        rows = self.normal.view(x)
        distance = jnp.minimum(self.normal.distances(rows), jnp.finfo(x.dtype).max / 1e4)
        return _Distances(rows, distance, *stretch_of(self.tail, distance))

    def _cells(self, rows: Any) -> Array:
        """How many cells each row has."""
        return jnp.sum(~rows.hidden, 0, dtype=self.tail.dtype) if isinstance(rows, Conditioned) else self.dimensions

    def _sizes(self, rows: Conditioned) -> Array:
        """(dimensions, t) one-hot `_cells`."""
        return (self._cells(rows) == self.dimensions[:, None]).astype(self.tail.dtype)

    def log_prob(self, x: _Distances) -> Array:
        decay = decay_of(self.tail, self._cells(x.rows), x.stretch)
        if isinstance(x.rows, Conditioned):
            return x.rows.log_normalizer + self.constants @ self._sizes(x.rows) - decay
        return self.log_normalizer[:, None] + self.constants - decay

    def sums(self, x: _Distances, q: Array) -> Stats:
        scaled = q * x.shrink * (1 + self._cells(x.rows) * self.tail)
        terms = [q * power for power in powers_of(self.tail, x.distance, x.stretch, x.shrink)]
        if isinstance(x.rows, Conditioned):
            sizes = self._sizes(x.rows).T
            powers = [term @ sizes for term in terms]
            return {"normal": self.normal.sums(x.rows, q, scaled), "powers": powers, "counts": q @ sizes}
        return {"normal": self.normal.sums(x.rows, scaled), "powers": [sum_rows(term)[:, None] for term in terms]}

    def statistics(self, sums: Stats) -> Stats:
        stats, powers = self.normal.statistics(sums["normal"]), sums["powers"]
        if (counts := sums.get("counts")) is None:  # 1 = shrink + tail · δ · shrink, which saves a sum
            counts = stats["count"][:, None] / (1 + self.dimensions * self.tail) + self.tail * powers[0]
        slopes = row_slopes(self.tail, self.dimensions, *powers)
        for name, slope in constant_slopes(self.tail, self.dimensions).items():
            slopes[name] += counts * slope
        totals = {name: part.sum(1) for name, part in (slopes | {"count": counts}).items()}
        return stats | totals | {"mass": stats["count"]}

    def rounding_error(self) -> Array:
        return self.normal.rounding_error()


class StudentT(Elliptical):
    """Student-t components with values `mean` (k, d), `scale` (k, d, d) and `df` (k,) (Peel and McLachlan, 2000).

    The density falls as (1 + δ / df) ** -((df + d) / 2) at a squared Mahalanobis distance δ, so outliers pull
    little on the fit. The degrees of freedom are fitted between 0.1 and a million, unless `fixed={"df": 4}`.

    Attributes:
        covariance: The structure of the scale matrices, as for `Gaussian`.
        min_variance: The least eigenvalue that a fitted scale matrix may have.
        prior: A `NormalInverseWishart` on the means and scale matrices.
        fixed: Entries of `mean` or `df`, or whole matrices as `scale` or `cholesky`.
        missing: Whether NaN means missing at random.
    """

    matrix_name = "scale"
    other_names = ("df",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fixed and "df" in self.fixed:
            _check_df(self.fixed["df"], free=True)

    def kernel(self, params: StudentParams) -> Kernel:
        return StudentKernel.of(super().kernel(params.normal), params, self.missing)

    def fast_kernel(self, params: StudentParams, log_weights: Array, precise: bool) -> tuple[Kernel, Array] | None:
        offer = super().fast_kernel(params.normal, log_weights, precise)
        return None if offer is None else (StudentKernel.of(offer[0], params, self.missing), offer[1])

    def maximize(self, about: StudentParams, stats: Stats) -> Estimate:
        best = super().maximize(about.normal, stats)
        growth = 2 * jnp.mean(about.normal.log_scale - best.params.log_scale, 1)
        log_df = next_log_df(about.log_df, stats, growth, about.mean.shape[1])
        return best.replace(params=StudentParams(best.params, self._hold_df(log_df)))

    def width(self, x: Array, k: int) -> int:
        return max(super().width(x, k), 56)  # longer tiles push the extra (k, t) arrays out of the cache

    def log_prior(self, params: StudentParams) -> Array | float:
        return super().log_prior(params.normal)

    def spread(self, params: StudentParams) -> Tree:
        return super().spread(params.normal)

    def marginals(self, params: StudentParams, given: None) -> Marginals:
        """For df ≤ 2 the variances are infinite and the covariances NaN. For df ≤ 1 the means are NaN too."""
        df, normal = params.df[:, None], params.normal.plain
        inflation = df / jnp.where(df > 2, df - 2, 1)
        law = Marginals.continuous(
            jnp.where(df > 1, params.mean, jnp.nan),
            jnp.where(df > 2, inflation * normal.variance, jnp.inf),
            lambda x: student_cdf(df, (x - params.mean) / jnp.sqrt(normal.variance)),
        )
        undefined = jnp.where(jnp.eye(params.mean.shape[1], dtype=bool), jnp.inf, jnp.nan)
        return law.replace(covariance=jnp.where(df[..., None] > 2, inflation[..., None] * params.scale, undefined))

    def sample(self, params: StudentParams, z: Array, key: Array, given: None) -> Array:
        direction, radius = jax.random.split(key)
        log_precision = draws.log_gamma_ratio(radius, params.df[z] / 2)
        return params.mean[z] + normal_offsets(params.normal.plain, z, direction) * jnp.exp(-log_precision / 2)[:, None]

    def impute(self, params: StudentParams, x: Array, q: Array) -> Array:
        return super().impute(params.normal, x, q)

    def marginal(self, params: StudentParams, columns: tuple[Any, ...]) -> tuple[Family, StudentParams]:
        family, normal = super().marginal(params.normal, columns)
        return family, params.replace(normal=normal)

    def condition(self, params: StudentParams, x: Array, columns: tuple[Any, ...]) -> tuple[Family, StudentParams]:
        """Each given cell adds a degree of freedom, and a distant row widens the scale (Ding, 2016)."""
        family, normal, row = self._condition(params.normal.plain, x, columns)
        df = params.df + jnp.sum(~row.hidden, dtype=params.df.dtype)
        widening = 0.5 * jnp.log((params.df + jnp.sum(row.z**2, (1, 2))) / df)
        log_scale, slopes = normal.log_scale + widening[:, None], normal.slopes
        if slopes is not None:
            slopes = jnp.broadcast_to(slopes, (len(df), *slopes.shape[1:]))
        name = "full" if self.has_slopes else "spherical" if self.structure.shape == "I" else "diag"
        normal = normal.replace(log_scale=log_scale, slopes=slopes)
        return family.replace(covariance=name), StudentParams(normal, jnp.log(df))

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> StudentParams:
        """From moments without the gross outliers: a start as wide as those would end as a spike on them."""

        def trim(_: int, moments: tuple[Array, Array]) -> tuple[Array, Array]:
            distance = jnp.nan_to_num((x - moments[0]) ** 2 / moments[1]).mean(1)
            kept = (_OUTLYING / jnp.maximum(distance, _OUTLYING)) ** 2
            # A trace of each row stays, or a column that is nearly constant would lose its scale.
            return column_moments(x, weights * jnp.maximum(kept, epsilon(x) ** 4), self.missing)

        mean, variance = lax.fori_loop(0, 12, trim, column_moments(x, weights, self.missing))
        return StudentParams(self._blank(mean, variance, k), jnp.full(k, np.log(_START_DF), x.dtype))

    def params(self, values: Values, k: int) -> StudentParams:
        normal, df = super().params(values, k), as_floats(values["df"])
        if df.shape not in ((), (k,)):
            raise ValueError(f"df must be a number or have shape ({k},), but has shape {df.shape}.")
        _check_df(df)
        return StudentParams(normal, jnp.broadcast_to(jnp.log(df.astype(normal.mean.dtype)), (k,)))

    def _hold_df(self, log_df: Array) -> Array:
        return hold(log_df, jnp.log(self.held("df", log_df))) if self.fixed else log_df

    def constrain(self, params: StudentParams, k: int) -> StudentParams:
        return StudentParams(super().constrain(params.normal, k), self._hold_df(params.log_df))

    def stored_values(self, params: StudentParams) -> Values:
        return super().stored_values(params.normal) | {"df": params.df}

    def num_params(self, params: StudentParams) -> Array:
        return super().num_params(params.normal) + self.is_free("df", params.df.shape).sum()

    def standardize(self, about: StudentParams, change: StudentParams) -> Tree:
        return StudentParams(about.normal.standardize(change.normal), change.log_df / _df_unit(about))

    def unstandardize(self, about: StudentParams, step: StudentParams) -> Tree:
        return StudentParams(about.normal.unstandardize(step.normal), step.log_df * _df_unit(about))


def student_cdf(df: Array, t: Array) -> Array:
    """That of a standard t. Near 0 it follows its tangent, since the tail's derivative by t² is infinite there."""
    near = jnp.abs(t) < epsilon(t) ** 0.5
    square = jnp.minimum(jnp.where(near, 1, jnp.abs(t)), jnp.finfo(t.dtype).max ** 0.5 / 2) ** 2
    tail = beta_tails(df / 2, jnp.full_like(df, 0.5), df / (df + square), square / (df + square))[0] / 2
    peak = jnp.exp(log_constant(1 / df, jnp.ones_like(df))) / math.sqrt(2 * math.pi)
    return jnp.where(near, 0.5 + peak * jnp.where(near, t, 0), jnp.where(t < 0, tail, 1 - tail))


def _df_unit(params: StudentParams) -> Array:
    """The change of log df that one observation can just detect."""
    return params.df * tail_information(1 / params.df, params.mean.shape[1]) ** -0.5


def _check_df(df: Array, free: bool = False) -> None:
    if is_concrete(df):
        values = np.asarray(df)
        if not np.all(((values > 0) & (values < np.inf)) | (free & np.isnan(values))):
            raise ValueError(f"df must be positive and finite, but is {values}. For infinite df, use Gaussian.")
