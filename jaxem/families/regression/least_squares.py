"""What families of lines with normal errors share: the M-step, the prior, the values and the metric."""

import abc
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import gammaln

from jaxem.data.resolution import variance_floor
from jaxem.families.columnwise.base import POSITIVE, REAL, column_means
from jaxem.families.gaussian.m_step import best_covariances
from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.gaussian.structures import Structure
from jaxem.families.gaussian.values import check_fixed_matrices, check_matrices, from_matrices
from jaxem.families.regression.lines import Frame, Lines, ResidualKernel
from jaxem.numerics.checks import as_floats, check_names
from jaxem.numerics.control import is_concrete
from jaxem.numerics.linalg import diagonal, diagonal_matrix, invert_unit_lower, ldl, matmul, matvec, unit_lower
from jaxem.numerics.metric import Informed, Scaling
from jaxem.numerics.pytree import Stats, Tree, cast, epsilon, float_type, zeros_like
from jaxem.priors.scalar import NormalInverseGamma
from jaxem.protocols.family import Estimate, Family, Kernel, Values

_SPREADS = ("scale", "covariance", "cholesky")  # the names under which the errors' spread can be given


class Hyperparameters(NamedTuple):
    """A `NormalInverseGamma` prior with every axis written out, for r responses.

    The covariance is inverse Wishart with 2 · shape + r − 1 degrees of freedom and the matrix diag(2 · scale), which
    makes each variance inverse gamma. Given it, each column of the locations is normal with covariance / strength.

    Attributes:
        mean: (k, r, 1 + p).
        strength: (k, 1 + p).
        shape: (k,).
        scale: (k, r).
        drawn: (k,) the components that have a covariance of their own. A tied one is booked to the first.
    """

    mean: Array
    strength: Array
    shape: Array
    scale: Array
    drawn: Array


class LeastSquares(Family, Informed):
    """Responses that are linear in covariates, with normal errors. Its parameters have `lines` and `like`."""

    @property
    @abc.abstractmethod
    def structure(self) -> Structure:
        """That of the errors' covariances."""

    def check_fixed(self, names: tuple[str, ...], structure: str) -> None:
        """Raise `ValueError` for a bad prior, or bad fixed values."""
        self.check_options(names, NormalInverseGamma)
        for name, value in (self.fixed or {}).items():
            (POSITIVE if name == "scale" else REAL).check(name, value)
            if name in ("covariance", "cholesky"):
                check_fixed_matrices(value, name, structure)

    def _free(self, params: Tree) -> Array:
        """(k, r, 1 + p) which of the locations are not fixed."""
        free = {name: self.is_free(name, getattr(params, name).shape) for name in ("intercept", "coefficients")}
        return params.replace(**free).lines.locations

    def _free_errors(self, lines: Lines) -> Array:
        """(k,) whose errors are not fixed."""
        k, r = lines.intercept.shape
        matrices = self.is_free("covariance", (k, r, r)) & self.is_free("cholesky", (k, r, r))
        return self.is_free("scale", (k,)) & matrices[:, 0, 0]

    def _framed(self, params: Tree) -> Lines:
        """A shift of the covariates is absorbed by the intercept, so it needs both to be free."""
        frame, free = lax.stop_gradient(params.frame), self._free(params).any(1)
        return params.lines.replace(frame=frame.replace(centre=jnp.where(free[:, :1] & free[:, 1:], frame.centre, 0)))

    # The step.

    def residual_kernel(self, params: Tree) -> ResidualKernel:
        lines = self._framed(params)
        whitening = jnp.where(self._free(params).any(1)[:, None, 1:], lines.frame.whitening, 0)
        return ResidualKernel(lines, whitening, self.missing and lines.intercept.shape[1] > 1)

    def kernel(self, params: Tree) -> Kernel:
        return self.residual_kernel(params)

    def lines_width(self, p: int, r: int, k: int) -> int:
        """`width` for p covariates and r responses."""
        return k * (2 * (p + r + 1) + (r * r if self.missing and r > 1 else 0))

    def maximize(self, about: Tree, stats: Stats) -> Estimate:
        """Least squares of the anchor's whitened residuals on its whitened covariates."""
        kernel, free, eps = self.residual_kernel(about), self._free(about), epsilon(about.intercept)
        old, frame, prior = kernel.params, kernel.params.frame, self.hyperparameters(about)
        (k, r, p), seen = old.coefficients.shape, stats["moments"][:, 0, 0]
        live = seen > 1e-30 * stats["count"].sum()
        moments = stats["moments"] if prior is None else stats["moments"] + _prior_moments(kernel, prior)
        moments = jnp.where(live[:, None, None], moments, jnp.eye(moments.shape[1], dtype=moments.dtype)[None])
        weight, moments, centred = moments[:, 0, 0], moments / moments[:, :1, :1], free.any(1)[:, :1]
        mean, squares = jnp.where(centred, moments[:, 1:, 0], 0), diagonal(moments)[:, 1:]
        scatter = moments[:, 1:, 1:] - mean[:, :, None] * mean[:, None]

        # The covariates are made uncorrelated. Those of which only rounding is left take no step.
        centre = frame.centre + matvec(frame.unwhitening, mean[:, :p])
        variance = jnp.sum(matmul(frame.unwhitening, scatter[:, :p, :p]) * frame.unwhitening, -1)
        centre, spread = lax.stop_gradient((centre, jnp.sqrt(jnp.maximum(variance, 0))))
        least, rounding = _resolution(jnp.abs(centre), spread) * jnp.exp(-frame.log_spread), 64 * eps * squares
        floor = lax.stop_gradient(jnp.maximum(rounding[:, :p], jnp.where(least > 0, least**2, 1)))
        lower, pivots = ldl(scatter[:, :p, :p], floor)
        steady = jnp.maximum(pivots, floor)
        features = invert_unit_lower(lower) * jnp.where(pivots > floor, lax.rsqrt(steady), 0)[:, :, None]

        level, slopes = mean[:, p:], matmul(scatter[:, p:, :p], features.mT)
        residual, basis = scatter[:, p:, p:] - matmul(slopes, slopes.mT), matmul(features, kernel.whitening)
        origin = -matvec(features, mean[:, :p])  # the features at the frame's centre
        restricted = r > 1 and not set(self.fixed or {}) <= set(_SPREADS)
        if restricted:
            at_zero = jnp.concatenate([centred.astype(basis.dtype), origin - matvec(basis, frame.centre)], 1)
            to_locations = jnp.concatenate([at_zero[:, :, None], jnp.pad(basis, [(0, 0), (1, 0), (0, 0)])], 2)
            excess = _excess(jnp.concatenate([level[:, :, None], slopes], 2), old.cholesky, to_locations, ~free)
            level, slopes = level - excess[:, :, 0], slopes - excess[:, :, 1:]
            residual += matmul(excess, excess.mT)
        coefficients = old.coefficients + jnp.where(free[:, :, 1:], old.unwhiten(matmul(slopes, basis)), 0)
        level = old.errors.unwhiten(level + matvec(slopes, origin))
        intercept = old.intercept + (level - matvec(coefficients - old.coefficients, frame.centre))

        count = jnp.where(live, seen, 0)
        if prior is not None:
            root = old.whiten(diagonal_matrix(jnp.sqrt(2 * prior.scale) * prior.drawn[:, None]))
            count += jnp.where(live, 1 + p, 0) + prior.drawn * (2 * prior.shape + 2 * r)
            residual = jnp.where(live, weight, 0)[:, None, None] * residual + matmul(root, root.mT)
            residual /= jnp.where(count > 0, count, 1)[:, None, None]
        size = jnp.abs(intercept) + matvec(jnp.abs(coefficients), jnp.abs(centre) + spread)
        errors, floored, rough = _errors(old, residual, squares[:, p:], size, count, live, variance_floor(stats))
        if restricted:  # the lines were weighted by the anchor's covariance, so a new one calls for a repeat
            change = old.errors.standardize(jax.tree.map(jnp.subtract, errors, old.errors))
            rough |= self._free_errors(old).any() & (sum(jnp.sum(v**2) for v in jax.tree.leaves(change)) > 16 * eps)

        ratio = jnp.exp(frame.log_spread[:, :, None] - frame.log_spread[:, None])
        frame = Frame(centre, frame.log_spread + 0.5 * jnp.log(steady), matmul(unit_lower(frame.slopes), lower * ratio))
        intercept, coefficients, frame = jax.tree.map(
            lambda new, kept: jnp.where(live.reshape(k, *[1] * (new.ndim - 1)), new, kept),
            (intercept, coefficients, lax.stop_gradient(frame)),
            (old.intercept, old.coefficients, about.frame),
        )
        return Estimate(
            about.like(Lines(intercept, coefficients, errors.log_scale, frame, errors.slopes)),
            jnp.where(self._free_errors(old), floored.sum(1), 0),
            rough | jnp.any(live[:, None] & (squares[:, :p] > 64 * steady)),
        )

    def hyperparameters(self, params: Tree) -> Hyperparameters | None:
        if (prior := cast(self.prior, params.intercept.dtype)) is None:
            return None
        (k, r, p), shape = params.lines.coefficients.shape, params.intercept.shape
        return Hyperparameters(
            jnp.broadcast_to(prior.mean, (*shape, 1 + p)).reshape(k, r, 1 + p),
            jnp.broadcast_to(prior.strength, (k, 1 + p)),
            jnp.broadcast_to(prior.shape, (k,)),
            jnp.broadcast_to(prior.scale, shape).reshape(k, r),
            (jnp.arange(k) < len(params.log_scale)).astype(params.intercept.dtype),
        )

    def log_prior(self, params: Tree) -> Array | float:
        if (prior := self.hyperparameters(params)) is None:
            return 0.0
        lines = params.lines
        k, r = lines.intercept.shape
        log_root = jnp.broadcast_to(lines.log_scale, (k, r)).sum(1)
        squares = jnp.sum(lines.whiten(lines.locations - prior.mean) ** 2, 1)
        locations = 0.5 * (r * jnp.log(prior.strength / (2 * math.pi)) - prior.strength * squares) - log_root[:, None]
        half_df, trace = prior.shape + (r - 1) / 2, lines.whiten(diagonal_matrix(jnp.sqrt(prior.scale))) ** 2
        gammas = gammaln(prior.shape[:, None] + jnp.arange(r, dtype=log_root.dtype)[None] / 2).sum(1)
        normalizer = half_df * jnp.log(prior.scale).sum(1) - gammas - r * (r - 1) / 4 * math.log(math.pi)
        return locations.sum(1) + prior.drawn * (normalizer - 2 * (prior.shape + r) * log_root - trace.sum((1, 2)))

    # Parameters.

    def _structure(self, r: int) -> Structure:
        """One response has no slopes, whatever the structure."""
        return self.structure._replace(orientation="I") if r == 1 else self.structure

    def blank_lines(self, covariates: Array, response: Array, weights: Array, k: int) -> Lines:
        """Level lines through the mean of (n, p) and (n, r) rows."""
        columns, p = jnp.column_stack([covariates, response]), covariates.shape[1]
        mean = column_means(columns, weights, k)
        variance = column_means(jnp.square(columns - mean[:1]), weights, k)
        variance = jnp.where(variance > 0, variance, jnp.where(mean == 0, 1, mean**2))
        spread = variance[0, p:].mean(keepdims=True) if self.structure.shape == "I" else variance[0, p:]
        errors: Any = self._structure(r := len(mean[0]) - p).diagonal_params(mean[:, p:], 0.5 * jnp.log(spread))
        frame = Frame.upright(mean[:, :p], 0.5 * jnp.log(variance[:, :p]))
        return Lines(errors.mean, jnp.zeros((k, r, p), mean.dtype), errors.log_scale, frame, errors.slopes)

    def read_values(self, values: Values, spread: str) -> tuple[Values, str]:
        """The values as checked arrays of one type, and the name of the errors' spread among them."""
        spread = next((name for name in _SPREADS[1:] if name in values), spread)
        check_names(values, ("intercept", "coefficients", spread), type(self).__name__)
        arrays = {name: as_floats(value) for name, value in values.items()}
        for name, value in arrays.items():
            (POSITIVE if name == "scale" else REAL).check(name, value)
        return cast(arrays, float_type(arrays)), spread

    def lines_of(self, intercept: Array, coefficients: Array, matrix: Array, name: str, structure: str) -> Lines:
        """From (k, r) and (k, r, p) locations, and the errors' matrices under this `name`."""
        k, r, p = coefficients.shape
        if matrix.shape not in ((k, r, r), (r, r)):
            raise ValueError(f"{type(self).__name__} needs a {name} of shape {(k, r, r)}, but got {matrix.shape}.")
        errors: Any = from_matrices(self._structure(r), intercept, matrix, name == "cholesky")
        if is_concrete(matrix) and not np.isnan(matrix).any():  # NaN marks what `fixed` leaves free
            check_matrices(errors, matrix, name, structure)
        zeros = jnp.zeros((k, p), intercept.dtype)
        return Lines(intercept, coefficients, errors.log_scale, Frame.upright(zeros, zeros), errors.slopes)

    def stored_values(self, params: Tree) -> Values:
        values = self.values(params)
        return values if values.pop("covariance", None) is None else values | {"cholesky": params.cholesky}

    def num_params(self, params: Tree) -> Array:
        free = self._free(params)
        return free.sum() + self.structure.num_params(free.shape[1], self._free_errors(params.lines).sum())

    def constrain(self, params: Tree, k: int) -> Tree:
        return super().constrain(params, k).replace(frame=params.frame)

    # Distances between parameters.

    def information(self, about: Tree, stats: Stats) -> Scaling:
        """Coordinates in the frame of these statistics: parameters built from values have none of their own."""
        frame = self.maximize(about, stats).params.frame
        # Of a combination of other columns only rounding is left, which would pass for a covariate. So it stays whole.
        whole = jnp.linalg.norm(frame.unwhitening, axis=-1)
        lost = jnp.exp(frame.log_spread) <= 2 * _resolution(jnp.abs(frame.centre), whole)
        slopes = jnp.where(lost[:, :, None] | lost[:, None], 0, frame.slopes)
        frame = Frame(frame.centre, jnp.where(lost, jnp.log(whole), frame.log_spread), slopes)
        return Scaling(True, self, about.replace(frame=frame))

    def standardize(self, about: Tree, change: Tree) -> Tree:
        lines, change = self._framed(about), change.lines
        level = change.intercept + matvec(change.coefficients, lines.frame.centre)
        errors = lines.errors.standardize(change.errors.replace(mean=level))
        slopes = lines.whiten(matmul(change.coefficients, lines.frame.unwhitening))
        return about.like(Lines(errors.mean, slopes, errors.log_scale, zeros_like(lines.frame), errors.slopes))

    def unstandardize(self, about: Tree, step: Tree) -> Tree:
        lines, step = self._framed(about), step.lines
        errors = lines.errors.unstandardize(step.errors)
        coefficients = lines.unwhiten(matmul(step.coefficients, lines.frame.whitening))
        intercept = errors.mean - matvec(coefficients, lines.frame.centre)
        return about.like(Lines(intercept, coefficients, errors.log_scale, zeros_like(lines.frame), errors.slopes))


def _prior_moments(kernel: ResidualKernel, prior: Hyperparameters) -> Array:
    """The prior acts as one row for the intercept and one for each coefficient."""
    lines, design = kernel.params, jnp.eye(prior.strength.shape[1], dtype=prior.mean.dtype)[None]
    offsets = design[:, 1:] - lines.frame.centre[:, :, None] * design[:, :1]
    return kernel.moments(design[:, 0], offsets, lines.whiten(prior.mean - lines.locations), prior.strength)


def _excess(step: Array, factor: Array, to_locations: Array, held: Array) -> Array:
    """The least that must come off a (k, r, f) step for it to move no `held` location.

    The step changes the locations by factor · step · to_locations. Responses that differ in what is fixed are seemingly
    unrelated regressions (Zellner, 1962), and this is their generalised least squares.
    """
    k, size = len(step), step[0].size
    constraints = factor[:, :, None, :, None] * to_locations.mT[:, None, :, None, :]
    constraints = jnp.where(held.reshape(k, size, 1), constraints.reshape(k, size, size), 0)
    squares = jnp.sum(constraints**2, 2, keepdims=True)
    constraints *= lax.rsqrt(jnp.where(squares > 0, squares, 1))
    lower, pivots = ldl(matmul(constraints, constraints.mT), least := 16 * epsilon(step))
    rows = matmul(invert_unit_lower(lower), constraints)
    weights = jnp.where(pivots > least, matvec(rows, step.reshape(k, size)) / jnp.maximum(pivots, least), 0)
    return matvec(rows.mT, weights).reshape(step.shape)


def _errors(
    old: Lines, scatter: Array, squares: Array, size: Array, count: Array, live: Array, recorded: Array | None
) -> tuple[GaussianParams, Array, Array]:
    """The covariances for a (k, r, r) scatter of whitened residuals, whose terms were of this (k, r) `size`."""
    variance = jnp.sum(matmul(old.cholesky, scatter) * old.cholesky, -1)
    least = _resolution(size, jnp.sqrt(jnp.maximum(lax.stop_gradient(variance), 0)))
    least = jnp.maximum(least, jnp.finfo(least.dtype).tiny ** 0.5) / old.errors.scale
    floor = lax.stop_gradient(jnp.maximum(least**2, 64 * epsilon(squares) * squares))
    scatter, none = diagonal(scatter) if old.slopes is None else scatter, jnp.zeros_like(floor)
    shares = count / jnp.maximum(count.sum(), jnp.finfo(count.dtype).tiny)
    return best_covariances(old.errors, scatter, squares, floor, shares, live[:, None], recorded, none, none[:, :1])


def _resolution(magnitude: Array, spread: Array) -> Array:
    """The least standard deviation that is not rounding, for each component's numbers of this size and spread."""
    eps = epsilon(spread)
    return jnp.maximum(
        4 * eps * magnitude + eps ** (2 / 3) * spread, eps**2 * jnp.max(magnitude + spread, 0, keepdims=True)
    )
