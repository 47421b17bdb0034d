"""A linear equation with Gaussian noise, and its M-step. A state-space model is three of them.

The regressors ψ are the state, the inputs and a 1, in that order. The statistics are one matrix: the summed second
moments of the residual and of ψ less a centre. Residuals and centring keep float32 accurate.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxem.numerics.linalg import diagonal, diagonal_matrix, invert_unit_lower, ldl, matmul, matvec, unit_lower
from jaxem.numerics.packed import solve_rows
from jaxem.numerics.pytree import Node, epsilon, static

_NO_NOISE = -1000.0  # the log of a scale of 0, which must be finite for an algorithm to take differences
_ROUNDING = 16  # times ε: about the relative error of summed moments
_TINY = 1e-30


class Equation(Node):
    """outcome = weights · ψ + noise, of covariance L · diag(exp(2 · log_scale)) · Lᵀ for L = `unit_lower(lower)`."""

    weights: Array
    lower: Array
    log_scale: Array

    @classmethod
    def of(cls, weights: Array, covariance: Array, is_diagonal: bool = False, floor: Array | None = None) -> "Equation":
        """From a covariance that may be singular. With a `floor`, its conditional variances are at least that."""
        variances = diagonal(covariance)
        least = _ROUNDING * epsilon(covariance) * variances if floor is None else floor
        lower, pivots = (jnp.zeros_like(covariance), variances) if is_diagonal else ldl(covariance, least)
        pivots = jnp.where(pivots <= least, 0 if floor is None else floor, pivots)
        log_scale = jnp.where(pivots == 0, _NO_NOISE, 0.5 * jnp.log(jnp.where(pivots == 0, 1, pivots)))
        return cls(weights, jnp.tril(lower, -1), log_scale)

    @property
    def factor(self) -> Array:
        """The Cholesky factor of the covariance."""
        return unit_lower(self.lower) * jnp.exp(self.log_scale)[..., None, :]

    @property
    def covariance(self) -> Array:
        return matmul(self.factor, self.factor.mT)

    @property
    def is_noisy(self) -> Array:
        """Which outcomes have noise of their own, given the earlier ones."""
        return self.log_scale > _NO_NOISE / 2

    def whitening(self, is_diagonal: bool = False) -> Array:
        """The inverse of `factor`, with rows of zeros where there is no noise."""
        reciprocal = jnp.exp(jnp.where(self.is_noisy, -self.log_scale, _NO_NOISE))
        if is_diagonal:
            return diagonal_matrix(reciprocal)
        return reciprocal[:, None] * invert_unit_lower(unit_lower(self.lower))

    @property
    def log_normalizer(self) -> Array:
        """Minus the log density of a residual of 0."""
        return jnp.sum(jnp.where(self.is_noisy, self.log_scale + 0.5 * math.log(2 * math.pi), 0))

    def misfit(self, sums: Array) -> Array:
        """Half the summed squares of the whitened residuals."""
        whitening, size = self.whitening(), len(self.lower)
        return 0.5 * jnp.sum(matmul(whitening, sums[:size, :size]) * whitening)

    def squared_length(self, change: "Equation", moments: Array, centre: Array, is_diagonal: bool) -> Array:
        """A small change in Fisher's metric, for regressors with these summed moments about `centre`."""
        whitening = self.whitening(is_diagonal)
        shift = matmul(whitening, _about(change.weights, centre))
        spread = 2 * jnp.sum(change.log_scale**2)
        if not is_diagonal:
            spread += jnp.sum(matmul(whitening, jnp.tril(change.lower, -1) * jnp.exp(self.log_scale)) ** 2)
        return jnp.sum(matmul(shift, moments) * shift) + moments[-1, -1] * spread

    def rounding(self, sums: Array, centre: Array) -> Array:
        """The variance of the rounding error in each residual."""
        size = len(self.lower)
        squares = diagonal(sums)[size:] / jnp.maximum(sums[-1, -1], _TINY) + jnp.pad(centre**2, (0, 1))
        return matvec((epsilon(sums) * self.weights) ** 2, squares)

    def recentred(self, sums: Array, other: "Equation", centre: Array) -> Array:
        """Statistics of this equation's residuals as those of the other's."""
        size = len(self.lower)
        change = jnp.eye(len(sums), dtype=sums.dtype).at[:size, size:].set(_about(self.weights - other.weights, centre))
        return change @ sums @ change.T


def _about(weights: Array, centre: Array) -> Array:
    """The same linear function, of the regressors less their centre."""
    is_offset = jnp.arange(weights.shape[1]) == len(centre)
    return weights + jnp.where(is_offset, matvec(weights[:, :-1], centre)[:, None], 0)


class Constraint(Node):
    """The fixed entries of an equation, with NaN for the free ones. None stands for all free.

    Attributes:
        covariance: Block diagonal in some order of the rows, with each block all fixed or all free.
        is_diagonal: Those blocks are single entries.
        is_uniform: All rows have the same free weights.
    """

    weights: Array | None
    covariance: Array | None
    is_diagonal: bool = static()
    is_uniform: bool = static()

    @property
    def is_free(self) -> bool:
        return self.weights is None and self.covariance is None

    def free_weights(self, equation: Equation) -> Array:
        return jnp.ones(equation.weights.shape, bool) if self.weights is None else jnp.isnan(self.weights)

    def free_covariance(self, equation: Equation) -> Array:
        return jnp.ones(equation.lower.shape, bool) if self.covariance is None else jnp.isnan(self.covariance)

    def apply(self, equation: Equation) -> Equation:
        """The equation with the fixed entries written in. The factor of such a covariance has the same blocks."""
        if self.weights is not None:
            equation = equation.replace(weights=_filled(self.weights, equation.weights))
        if self.covariance is None:
            return equation
        free = jnp.isnan(self.covariance)
        identity = jnp.eye(len(free), dtype=equation.lower.dtype)
        fixed = Equation.of(equation.weights, _filled(self.covariance, identity), self.is_diagonal)
        return equation.replace(
            lower=jnp.where(free, equation.lower, fixed.lower),
            log_scale=jnp.where(jnp.diagonal(free), equation.log_scale, fixed.log_scale),
        )

    def factored(self, weights: Array, covariance: Array, floor: Array | None = None) -> Equation:
        """An equation from the free entries of these values."""
        if self.covariance is not None:
            covariance = jnp.where(jnp.isnan(self.covariance), covariance, diagonal_matrix(diagonal(covariance)))
        return self.apply(Equation.of(weights, covariance, self.is_diagonal, floor))

    def maximize(self, old: Equation, sums: Array, centre: Array) -> Equation:
        """The M-step: generalised least squares for the weights, and then the covariance of what is left."""
        size, count = len(old.lower), sums[-1, -1]
        moments = sums / jnp.maximum(count, _TINY)
        mean, squares = moments[-1], diagonal(moments)
        spread = moments - mean[:, None] * mean
        cross, gram = spread[:size, size:], spread[size:, size:]

        # A row with a free offset regresses on centred regressors, and one without on the raw ones. `levels` are the
        # means of the regressors as each row takes them.
        free, level = self.free_weights(old), mean[size:] + jnp.pad(centre, (0, 1))
        is_offset = jnp.arange(len(level)) == len(centre)
        levels = jnp.where(is_offset, 1, jnp.where(free[:, -1:], 0, level))
        ridge = _ROUNDING * epsilon(sums) * (squares[size:] + _ROUNDING**2 * epsilon(sums) * level**2 + levels**2)
        if self.is_diagonal or self.is_uniform:
            grams = gram[..., None] + levels.T[:, None] * levels.T
            step = solve_free(grams, (cross + mean[:size, None] * levels).T, free.T, ridge.T).T
        else:  # the rows meet through the correlation of their noise
            whitening = old.whitening()
            precision = whitening.T @ whitening
            grams = precision[:, None, :, None] * (gram[:, None] + levels[:, :, None, None] * levels)
            right = precision @ cross + (precision @ mean[:size])[:, None] * levels
            ridge = diagonal(precision)[:, None] * ridge
            step = solve_free(grams.reshape(free.size, -1), right.ravel(), free.ravel(), ridge.ravel())
            step = step.reshape(free.shape)

        bias, explained = mean[:size] - jnp.sum(step * levels, 1), matmul(step, cross.T - 0.5 * matmul(gram, step.T))
        covariance = spread[:size, :size] - explained - explained.T + bias[:, None] * bias
        weights = old.weights + _about(step, -level[:-1])
        # The floor never lifts a variance above its old value, so it cannot raise F.
        floor = _ROUNDING * (epsilon(sums) * squares[:size] + _ROUNDING * old.rounding(sums, centre)) + _TINY
        variances = jnp.exp(2 * old.log_scale)
        covariance = jnp.where(count > 0, covariance, old.covariance)
        return self.factored(jnp.where(free, weights, old.weights), covariance, jnp.minimum(floor, variances))


def _filled(fixed: Array, free: Array) -> Array:
    return jnp.where(jnp.isnan(fixed), free, fixed.astype(free.dtype))


def solve_free(matrix: Array, right: Array, free: Array, ridge: Array) -> Array:
    """Solve (p, p, ...) positive semidefinite systems for the (p, ...) `free` unknowns, with the others at 0."""
    free = free & (ridge > 0)
    if len(free) == 1:
        return jnp.where(free, right, 0) / jnp.where(free, matrix[0] + ridge, 1)
    ridge = jnp.where(free, ridge, 1)
    identity = jnp.expand_dims(jnp.eye(len(free), dtype=bool), range(2, matrix.ndim))
    matrix = jnp.where(free[:, None] & free, matrix, 0) + jnp.where(identity, ridge, 0)
    return solve_rows(matrix, jnp.where(free, right, 0), ridge)[1]
