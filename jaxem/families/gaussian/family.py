"""Multivariate normal components, and what other families with a mean and a structured covariance share."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.data.resolution import variance_floor
from jaxem.families.gaussian import prior as gaussian_prior
from jaxem.families.gaussian.kernels import CentredKernel, ExpandedKernel
from jaxem.families.gaussian.m_step import estimate, estimate_about, hold, without_idle_outliers
from jaxem.families.gaussian.missing import MOST_COLUMNS, Conditioned, MissingKernel, PatternKernel, conditional_means
from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.gaussian.second_order import ExactSecondOrder
from jaxem.families.gaussian.structures import ONE_COLUMN, NormalParams, Structure, standard_name
from jaxem.families.gaussian.values import (
    check_fixed_matrices,
    check_matrices,
    column_moments,
    from_matrices,
    largest_sizes,
    least_variance,
    nothing_held,
    out_of_range,
    place_row,
    split_columns,
)
from jaxem.numerics.checks import Faults, as_floats, check_names
from jaxem.numerics.linalg import matmul, matvec, triangular
from jaxem.numerics.pytree import Stats, Tree, cast, float_type, static
from jaxem.priors.normal import NormalInverseWishart
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate, Family, Kernel, Spread, Values

_WIDE = 32  # columns for each component, above which making the d² / 2 features costs more than they save


class Elliptical(Family):
    """Components with a mean and a matrix of some structure. The methods here are those of normal components.

    Attributes:
        covariance: "full", "tied", "diag", "spherical", or a volume-shape-orientation code such as "VEV".
        min_variance: The least eigenvalue that a fitted matrix may have. None follows the data's resolution.
    """

    covariance: str = static(default="full")
    _: dataclasses.KW_ONLY
    min_variance: Any = None

    matrix_name: ClassVar[str] = "covariance"
    other_names: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(covariance=standard_name(self.covariance), min_variance=least_variance(self.min_variance))
        name = self._matrix_in(fixed := self.fixed or {})
        self.check_options(("mean", name, *self.other_names), NormalInverseWishart)
        if name in fixed:
            check_fixed_matrices(fixed[name], name, self.covariance)

    @property
    def has_one_floor(self) -> bool:
        """Whether all columns get the smallest of their floors."""
        return not self.structure.is_plain or self.structure.shape == "I"

    @property
    def structure(self) -> Structure:
        return Structure.named(self.covariance)

    @property
    def has_slopes(self) -> bool:
        return self.structure.orientation != "I"

    # The step.

    def kernel(self, params: Tree) -> Kernel:
        complete = _centred(params.plain)
        return MissingKernel(complete) if self.missing else complete

    def fast_kernel(self, params: Tree, log_weights: Array, precise: bool) -> tuple[Kernel, Array] | None:
        kernel: ExpandedKernel | PatternKernel
        if not self.missing:
            if self.has_slopes and params.mean.shape[1] > _WIDE * len(params.mean):
                return None
            kernel = ExpandedKernel.of(params.plain, log_weights)
        elif self.has_slopes and params.mean.shape[1] <= MOST_COLUMNS:
            kernel = PatternKernel.of(_centred(params.plain), log_weights)
        else:
            return None
        return kernel, kernel.is_accurate(precise)

    def maximize(self, about: Tree, stats: Stats) -> Estimate:
        least = variance_floor(stats, self.min_variance)
        if self.prior is not None:
            stats = gaussian_prior.add_prior(self.prior, self.structure, about.plain, stats)
        if "mean" in (self.fixed or {}):
            best = estimate_about(self.structure, about, stats, least, self._pins(about))
        else:
            best = estimate(self.structure, about, stats, least)
        if not self.fixed:
            return best
        floored = jnp.where(self._free_matrices(about), best.floored, 0)
        return Estimate(hold(best.params, self._pins(about)), floored, best.rough)

    def log_prior(self, params: Tree) -> Array | float:
        return 0.0 if self.prior is None else gaussian_prior.log_prior(self.prior, self.structure, params.plain)

    def width(self, x: Tree, k: int) -> int:
        d = x.shape[1]
        if self.missing:
            return k * d * (d if self.has_slopes and d > MOST_COLUMNS else 2)
        return 2 * k + ((d + 1) * (d + 2) // 2 if self.has_slopes else 2 * d + 1)

    # Observations.

    def faults(self, x: Tree) -> Faults:
        return super().faults(x) | out_of_range(x)

    def extreme_rows(self, x: Tree) -> Tree:
        return largest_sizes(x, self.missing) if isinstance(x, Array) else x

    def measured(self, x: Tree) -> Tree:
        return x

    def spread(self, params: Tree) -> Tree:
        plain = params.plain
        return Spread(plain.mean, jnp.sqrt(plain.variance), plain.scale)

    def sample(self, params: Tree, z: Array, key: Array, given: Tree) -> Tree:
        return params.mean[z] + normal_offsets(params.plain, z, key)

    def impute(self, params: Tree, x: Tree, q: Array) -> Tree:
        return conditional_means(params.plain, x, q)

    def marginal(self, params: Tree, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        plain = params.plain
        kept = split_columns(columns, plain.mean.shape[1])[0]
        return self._restrict(plain, plain.mean, plain.cholesky, kept)

    def condition(self, params: Tree, x: Tree, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        return self._condition(params.plain, x, columns)[:2]

    def _condition(self, params: GaussianParams, x: Tree, columns: Any) -> tuple[Self, GaussianParams, Conditioned]:
        tile, others = place_row(x, columns, params.mean)
        row = MissingKernel(_centred(params)).view(tile)
        factor = params.cholesky if params.slopes is None else matmul(params.cholesky, row.spread[..., 0])
        return *self._restrict(params, params.mean + params.unwhiten(row.z[..., 0]), factor, others), row

    def _restrict(self, like: GaussianParams, mean: Array, factor: Array, kept: Any) -> tuple[Self, GaussianParams]:
        """A family and parameters for some rows of a factor. Only sharing all or nothing survives that."""
        name = self.covariance if self.structure.is_plain else "full" if self.has_slopes else "diag"
        slopes, pivots = (None, like.scale[:, kept] ** 2) if like.slopes is None else triangular(factor[:, kept])
        params = like.replace(mean=mean[:, kept]).with_covariances(0.5 * jnp.log(pivots), slopes)
        return self.replace(covariance=name, prior=None, fixed=None), params

    # Starts.

    def blank(self, x: Tree, weights: Array, k: int, key: Array) -> Tree:
        return self._blank(*column_moments(x, weights, self.missing), k)

    def _blank(self, mean: Array, variance: Array, k: int) -> NormalParams:
        self._check_columns(len(mean))
        variance = variance.mean(keepdims=True) if self.structure.shape == "I" else variance
        return self.structure.diagonal_params(jnp.tile(mean, (k, 1)), 0.5 * jnp.log(variance))

    def _check_columns(self, d: int) -> None:
        if self.covariance in ONE_COLUMN and d > 1:
            raise ValueError(f"The structure {self.covariance!r} is for one column, but there are {d}.")

    def min_rows(self, x: Tree) -> int:
        own_shape = self.has_slopes and "V" in self.structure[1:]
        return max(5, 2 * jax.eval_shape(self.points, x).shape[1] + 2) if own_shape else 5

    # Parameters.

    def params(self, values: Values, k: int) -> Tree:
        name = self._matrix_in(values)
        check_names(values, ("mean", name, *self.other_names), type(self).__name__)
        mean, matrix = as_floats(values["mean"]), as_floats(values[name])
        mean, matrix = cast((mean, matrix), float_type(mean, matrix))
        if mean.ndim != 2 or len(mean) != k:
            raise ValueError(f"mean must have shape (k, d) with k = {k}, but has shape {mean.shape}.")
        self._check_columns(mean.shape[1])
        params = self._from_matrices(mean, matrix, name)
        check_matrices(params, matrix, name, self.covariance)
        return params

    def _from_matrices(self, mean: Array, matrix: Array, name: str) -> NormalParams:
        k, d = mean.shape
        if matrix.shape not in ((k, d, d), (d, d)):
            raise ValueError(f"{name} must have shape {(k, d, d)} for every structure, but has {matrix.shape}.")
        return from_matrices(self.structure, mean, matrix.astype(mean.dtype), name == "cholesky")

    def _matrix_in(self, values: Any) -> str:
        return "cholesky" if "cholesky" in values else self.matrix_name

    def _pins(self, like: NormalParams) -> NormalParams:
        """The leaves that `fixed` holds, and NaN for the others."""
        fixed = self.fixed or {}
        pins = nothing_held(like).replace(mean=self.held("mean", like.mean))
        if (name := self._matrix_in(fixed)) not in fixed:
            return pins
        held, free = self._from_matrices(pins.mean, fixed[name], name), self._free_matrices(like)

        def release(leaf: Array) -> Array:
            return jnp.where(free[: len(leaf)].reshape(-1, *[1] * (leaf.ndim - 1)), jnp.nan, leaf)

        return jax.tree.map(release, held).replace(mean=pins.mean)

    def _free_matrices(self, like: NormalParams) -> Array:
        """(k,) whose matrix is not fixed."""
        k, d = like.mean.shape
        return self.is_free(self._matrix_in(self.fixed or {}), (k, d, d))[:, 0, 0]

    def constrain(self, params: Tree, k: int) -> Tree:
        return hold(params, self._pins(params)) if self.fixed else params

    def stored_values(self, params: Tree) -> Values:
        return {"mean": params.mean, "cholesky": params.cholesky}

    def num_params(self, params: Tree) -> Array:
        matrices = self.structure.num_params(params.mean.shape[1], self._free_matrices(params).sum())
        return self.is_free("mean", params.mean.shape).sum() + matrices

    def standardize(self, about: Tree, change: Tree) -> Tree:
        return about.standardize(change)

    def unstandardize(self, about: Tree, step: Tree) -> Tree:
        return about.unstandardize(step)


def normal_offsets(params: GaussianParams, z: Array, key: Array) -> Array:
    """(n, d) draws from the components `z`, less their means."""
    noise = jax.random.normal(key, (len(z), params.mean.shape[1]), params.mean.dtype)
    if params.slopes is None:
        return params.scale[z] * noise
    factor = params.cholesky
    return jax.lax.map(lambda row: matvec(factor[row[0]], row[1]), (z, noise), batch_size=1024)


def _centred(params: GaussianParams) -> CentredKernel:
    return CentredKernel(params, params.whitening)


class Gaussian(Elliptical):
    """Normal components with values `mean` (k, d) and `covariance` (k, d, d). `variance` (k, d) can be read too.

    A code such as "VEV" constrains Σ = λ · D · A · Dᵀ (Banfield and Raftery, 1993; Celeux and Govaert, 1995). Its
    letters say whether the volume λ, the shape A and the orientation D are Equal in all components, Vary, or
    are the Identity.

    Attributes:
        covariance: "full", "tied" (one full matrix for all), "diag", "spherical", or one of the 14 codes.
            For one column, also "E" or "V".
        min_variance: The least eigenvalue that a fitted covariance may have. None follows the data's resolution.
        prior: A `NormalInverseWishart`.
        fixed: Entries of `mean`, or whole matrices as `covariance` or `cholesky`.
        missing: Whether NaN means missing at random.
    """

    def marginals(self, params: Tree, given: None) -> Marginals:
        return Marginals.normal(params.mean, params.plain.variance, params.plain.covariance)

    def for_posterior(self, params: Tree, x: Array) -> Array:
        return without_idle_outliers(params.plain, x)

    def second_order(self, params: Tree) -> ExactSecondOrder:
        return ExactSecondOrder(params.plain)
