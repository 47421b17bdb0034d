"""Normal components whose covariance is of low rank plus noise: their parameters, kernel and M-step.

In units of the noise a row is y = A f + e, with standard normal factors f and errors e. The statistics are
those of a regression of each column's e on g = (1, f), so nothing cancels however small the noise is:

    count    (k,)                   Σ q
    gram     (k, 1 or d + 1, r + 1, r + 1)  Σ q E[g gᵀ] over the rows that have each column, and last over all
    cross    (k, d, r + 1)          Σ q E[e g]
    squares  (k, d)                 Σ q E[e²]

The factors' own mean and covariance are fitted too, and then absorbed into the mean and the loadings (Liu,
Rubin and Wu, 1998). Without that, the smaller the noise the less a step moves them.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.resolution import variance_floor
from jaxem.data.rows import map_rows
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.gaussian.m_step import hold, is_live, least_scales, rest_on_floor, without_idle_outliers
from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.gaussian.values import column_moments, least_variance, out_of_range, place_row, split_columns
from jaxem.numerics.checks import Faults, as_floats, check_names, positive_integer
from jaxem.numerics.control import is_concrete
from jaxem.numerics.linalg import (
    diagonal,
    diagonal_matrix,
    invert_unit_lower,
    ldl,
    matmul,
    matvec,
    outer_rows,
    sum_rows,
    triangular,
)
from jaxem.numerics.packed import solve_rows
from jaxem.numerics.pytree import Node, Params, Stats, cast, epsilon, float_type, static
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate, Family, Kernel, Spread, Values


class FactorParams(Params):
    """Attributes:
    mean: (k, d).
    loadings: (k, d, rank).
    log_scale: (k, d or 1) log standard deviation of the noise.
    """

    mean: Array
    loadings: Array
    log_scale: Array

    value_names = ("mean", "loadings", "noise")

    @property
    def scale(self) -> Array:
        """(k, d) standard deviation of the noise."""
        return jnp.broadcast_to(jnp.exp(self.log_scale), self.mean.shape)

    @property
    def noise(self) -> Array:
        """(k, d) variance of the noise."""
        return self.scale**2

    @property
    def variance(self) -> Array:
        """(k, d) diagonal of the covariance."""
        return self.noise + jnp.sum(self.loadings**2, -1)

    @property
    def covariance(self) -> Array:
        """(k, d, d). A fit never forms it."""
        return matmul(self.loadings, self.loadings.mT) + diagonal_matrix(self.noise)


class Scores(Node):
    """A tile's rows, explained by their factors.

    Attributes:
        factors: (k, r, t) posterior means.
        errors: (k, d, t) what those leave, in units of the noise.
        log_normalizer: (k, t or 1).
        known, spread: If cells can be missing: (d, t) which are not, and the (r, r, k, t) posterior covariances.
    """

    factors: Array
    errors: Array
    log_normalizer: Array
    known: Any = None
    spread: Any = None


class FactorKernel(Kernel):
    """Attributes:
    loadings: (k, d, r) A.
    root: (k, r, r) with rootᵀ · root = (I + Aᵀ A)⁻¹, the posterior covariance of a complete row's factors.
    """

    params: FactorParams
    loadings: Array
    root: Array
    missing: bool = static()

    @classmethod
    def of(cls, params: FactorParams, missing: bool) -> "FactorKernel":
        loadings, (k, _, r) = params.loadings / params.scale[..., None], params.loadings.shape
        identity = jnp.broadcast_to(jnp.eye(r, dtype=loadings.dtype), (k, r, r))
        lower, pivots = triangular(jnp.concatenate([loadings.mT, identity], -1))
        return cls(params, loadings, invert_unit_lower(lower) / jnp.sqrt(pivots)[..., None], missing)

    def view(self, x: Array) -> Scores:
        a, mean, scale = self.loadings, self.params.mean[..., None], self.params.scale
        log_widths = jnp.log(scale) + 0.5 * math.log(2 * math.pi)
        if not self.missing:
            y = (x - mean) * (1 / scale[..., None])
            factors = matmul(self.root.mT, matmul(self.root, a.mT)) @ y
            log_normalizer = jnp.log(diagonal(self.root)).sum(1) - log_widths.sum(1)
            return Scores(factors, y - matmul(a, factors), log_normalizer[:, None])
        known = (~jnp.isnan(x)).astype(x.dtype)
        y = (jnp.where(known > 0, x, 0) - mean) * known / scale[..., None]
        identity = jnp.eye(a.shape[-1], dtype=x.dtype)[..., None, None]
        precision = identity + (a.mT[:, :, None] * a.mT[:, None]).transpose(1, 2, 0, 3) @ known
        spread, factors, log_determinant = solve_rows(precision, (a.mT @ y).swapaxes(0, 1), 0.5)
        factors = factors.swapaxes(0, 1)
        return Scores(
            factors, (y - matmul(a, factors)) * known, -log_widths @ known - log_determinant / 2, known, spread
        )

    def log_prob(self, x: Scores) -> Array:
        distance = jnp.sum(x.errors**2, 1) + jnp.sum(x.factors**2, 1)
        return x.log_normalizer - 0.5 * jnp.minimum(distance, jnp.finfo(distance.dtype).max)

    def sums(self, x: Scores, q: Array) -> Stats:
        g = jnp.concatenate([jnp.ones_like(x.factors[:, :1]), x.factors], 1)
        sums = {"count": q.sum(1), "cross": outer_rows(x.errors, g, q), "squares": sum_rows(q[:, None] * x.errors**2)}
        if not self.missing:
            return sums | {"gram": outer_rows(g, g, q)[:, None]}
        known = jnp.concatenate([x.known, jnp.ones_like(x.known[:1])])
        gram = jnp.einsum("kabt,jt->kjab", (q[:, None] * g)[:, :, None] * g[:, None], known)
        return sums | {"gram": gram, "spread": jnp.einsum("abkt,jt->kjab", q * x.spread, known)}

    def statistics(self, sums: Stats) -> Stats:
        count, d = sums["count"], self.loadings.shape[1]
        spread = sums["spread"] if self.missing else (count[:, None, None] * matmul(self.root.mT, self.root))[:, None]
        unsure = matvec(spread[:, :d], self.loadings) if self.missing else matmul(self.loadings, spread[:, 0])
        return {
            "count": count,
            "gram": sums["gram"] + jnp.pad(spread, ((0, 0), (0, 0), (1, 0), (1, 0))),
            "cross": sums["cross"] - jnp.pad(unsure, ((0, 0), (0, 0), (1, 0))),
            "squares": sums["squares"] + jnp.sum(unsure * self.loadings, -1),
        }

    def rounding_error(self) -> Array:
        p, eps = self.params, epsilon(self.root)
        conditioning = jnp.sum(jnp.sum(self.loadings**2, 1) * jnp.sum(self.root**2, 1), 1)
        cells = eps * (jnp.abs(p.log_scale) + jnp.sqrt(p.variance) / p.scale) + jnp.square(eps * p.mean / p.scale)
        return cells.sum(1) + eps * conditioning * self.missing

    def latent_mean(self, x: Scores, q: Array) -> Array:
        """Each component's own scores. Its factors are not another's, so they are not averaged."""
        return x.factors


def maximize(about: FactorParams, stats: Stats, free: FactorParams, least: Array | None) -> Estimate:
    """New parameters. Only the leaves that are true in `free` move; the anchor holds the values of the others."""
    eps, scale, d = epsilon(about.mean), about.scale, about.mean.shape[1]
    live, shares = is_live(stats["count"])[:, None], stats["count"] / stats["count"].sum()
    count = jnp.broadcast_to(stats["gram"][:, :d, 0, 0], scale.shape)
    seen = live & (count > 1e-30 * stats["count"].sum())
    per_count = 1 / jnp.where(seen, count, 1)
    squares, cross = stats["squares"] * per_count, stats["cross"] * per_count[..., None]
    moving = seen[..., None] & jnp.concatenate([free.mean[..., None], free.loadings], -1)
    change = _regress(stats["gram"][:, :d] * per_count[..., None, None], cross, moving)
    noise = jnp.where(seen, squares - jnp.sum(change * cross, -1), 1)

    old = about.loadings / scale[..., None]
    centre, root, unresolved = _factor_moments(stats["gram"][:, -1], live, free)
    mean = about.mean + scale * (change[..., 0] + matvec(old + change[..., 1:], centre))
    loadings = matmul(old + change[..., 1:], root)
    variance = jnp.maximum(noise, 0) + jnp.sum(loadings**2, -1)

    own, shared = lax.stop_gradient(least_scales(mean, variance * scale**2, shares))
    floor = lax.stop_gradient(jnp.maximum((own / scale) ** 2, eps * (64 * squares + 8 * variance)))
    shared, weights = (shared / scale) ** 2, jnp.where(seen, count, 0)
    weights = jnp.where(live, weights / jnp.where(seen.any(1), weights.sum(1), 1)[:, None], 1 / d)
    if about.log_scale.shape[1] < d:
        noise, variance, squares, floor = (
            jnp.sum(weights * a, 1, keepdims=True) for a in (noise, variance, squares, floor)
        )
        shared = shared.min(1, keepdims=True)
    if least is not None:
        least = (least if about.log_scale.shape[1] > 1 else least.min(keepdims=True))[None]
        floor, shared = jnp.maximum(floor, least * jnp.exp(-2 * about.log_scale)), jnp.where(least > 0, 0, shared)

    # From a far wider anchor the loadings would come out near 0, which is a saddle. Keeping their proportion to
    # the noise lowers F as well, once the mean log variance falls by more than 1.
    shrinkage = jnp.sum(weights * jnp.log(jnp.maximum(variance, floor)), 1)
    far = ((shrinkage < -2) & free.loadings.all((1, 2)) & free.log_scale.all(1))[:, None]
    noise, floored = rest_on_floor(jnp.where(far, variance, noise), floor, shared, live)
    loadings = jnp.where(far[..., None], old * jnp.sqrt(noise)[..., None], loadings) * scale[..., None]
    params = FactorParams(
        mean,
        jnp.where(live[..., None], loadings, about.loadings),
        about.log_scale + jnp.where(live & free.log_scale, 0.5 * jnp.log(noise), 0),
    )
    rough = jnp.any(live & ((squares > 64 * noise) | unresolved))
    return Estimate(params, jnp.sum(jnp.broadcast_to(floored & free.log_scale, scale.shape), 1), rough)


def _regress(gram: Array, cross: Array, moving: Array) -> Array:
    """(k, d, r + 1) least-squares coefficients, which are 0 where they are not `moving`."""
    gram = jnp.where(moving[..., None] & moving[..., None, :], gram, jnp.eye(gram.shape[-1], dtype=gram.dtype))
    floor = lax.stop_gradient(64 * epsilon(gram) * diagonal(gram))
    return solve_rows(gram.T, jnp.where(moving, cross, 0).T, floor.T)[1].T


def _factor_moments(gram: Array, live: Array, free: FactorParams) -> tuple[Array, Array, Array]:
    """The factors' mean and Cholesky factor, where absorbing them moves nothing fixed; and whether they are rough."""
    identity = jnp.eye(gram.shape[-1], dtype=gram.dtype)
    gram = jnp.where(live[..., None], gram / jnp.where(live[..., None], gram[:, :1, :1], 1), identity)
    constant = identity[0] > 0
    gram = jnp.where((constant == constant[:, None]) | free.mean.all(1)[:, None, None], gram, 0)
    floor = lax.stop_gradient(64 * epsilon(gram) * diagonal(gram))
    lower, pivots = ldl(gram, floor)
    root = (lower * jnp.sqrt(jnp.maximum(pivots, floor))[:, None])[:, 1:, 1:]
    root = jnp.where(free.loadings.all((1, 2))[:, None, None], root, identity[1:, 1:])
    return lower[:, 1:, 0], root, jnp.any(diagonal(gram) > 64 * pivots, 1, keepdims=True)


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

    def marginals(self, params: FactorParams, given: None) -> Marginals:
        return Marginals.normal(params.mean, params.variance, params.covariance)

    def sample(self, params: FactorParams, z: Array, key: Array, given: None) -> Array:
        d = params.mean.shape[1]
        draws = jax.random.normal(key, (len(z), d + self.rank), params.mean.dtype)
        shared = jax.lax.map(lambda row: matvec(params.loadings[row[0]], row[1]), (z, draws[:, d:]), batch_size=1024)
        return params.mean[z] + shared + params.scale[z] * draws[:, :d]

    def impute(self, params: FactorParams, x: Array, q: Array) -> Array:
        kernel, k = FactorKernel.of(params, missing=True), len(params.mean)

        def fill(tile: tuple[Array, Array]) -> Array:
            x, q = tile
            return jnp.sum(q[:, None] * (params.mean[..., None] + matmul(params.loadings, kernel.view(x).factors)), 0)

        return jnp.where(jnp.isnan(x), map_rows(fill, (x, q[:, :k]), self.width(x, k)), x)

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
