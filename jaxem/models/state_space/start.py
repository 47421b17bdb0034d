"""Starting parameters by a subspace method.

The state is taken as a few combinations of a window of observations, found by a reduced-rank regression. All that
this needs are the autocovariances. The first start uses the combinations of the past that best predict the future
(canonical variates: Akaike, 1975; Larimore, 1990). The later ones use principal components, which also find factors
that have no dynamics.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.arrays import Data
from jaxem.models.state_space.equation import Constraint, solve_free
from jaxem.models.state_space.layout import split
from jaxem.models.state_space.m_step import at_floor
from jaxem.models.state_space.params import StateSpaceParams
from jaxem.numerics.control import across
from jaxem.numerics.linalg import diagonal, diagonal_matrix, each_matrix
from jaxem.numerics.pytree import tree_where

_STEPS, _SHORTEST = 2**20, 64  # time steps to read in all, and of each sequence
_WINDOW, _WINDOW_CELLS = 10, 48  # the most steps and cells in a window, unless the state needs more
_RIDGE = 1e-4  # of the variance of a standardised column
_DECAY = 0.3  # of a step's weight against that of the one before, for principal components of the present


class _Series(NamedTuple):
    """Moments of the observations. All but the first three are of standardised residuals from the regression.

    Attributes:
        mean, coefficients, scale: A regression on the inputs, and the spread about it.
        autocovariances: (lags, d, d) of a later step with an earlier one.
        roughness: (d,) half the mean squared change from one step to the next.
        opening: (window, d) the mean of the first steps.
    """

    mean: Array
    coefficients: Array
    scale: Array
    autocovariances: Array
    roughness: Array
    opening: Array
    steps: Array
    sequences: Array


def subspace_start(
    data: Data, dim: int, constraints: list[Constraint], number: Array, key: Array, axis_name: object
) -> StateSpaceParams:
    """The start of this number. From the third on they are partly random."""
    columns = split(data.x)[1].shape[2]
    window = max(math.ceil(dim / columns) + 1, min(_WINDOW, _WINDOW_CELLS // columns))
    series = _moments(lax.stop_gradient(data), window, constraints[2], axis_name)
    noise = jax.random.normal(key, (dim + window * columns,), series.scale.dtype) * (number >= 2)
    transition, emission, first = _subspace(series, dim, number, noise[dim:])
    return _arranged(series, transition, emission, first, lax.stop_gradient(constraints), noise[:dim])


def _moments(data: Data, window: int, constraint: Constraint, axis_name: object) -> _Series:
    length = max(_STEPS // len(data.lengths), _SHORTEST)
    inputs, x = (part[:, :length] for part in split(data.x))
    weights = jnp.where(jnp.arange(x.shape[1]) < data.lengths[:, None], data.weights[:, None], 0)[..., None]
    seen = ~jnp.isnan(x) & (weights > 0)

    def total(values: Array, axis: int | tuple[int, ...] = (0, 1)) -> Array:
        return across(lax.psum, values.sum(axis), axis_name)

    def mean(values: Array, where: Array) -> Array:
        return _ratio(total(jnp.where(where, weights * values, 0)), total(jnp.where(where, weights, 0)), 0)

    def outer(a: Array, b: Array) -> Array:
        return across(lax.psum, jnp.einsum("nti,ntj->ij", weights * a, b), axis_name) / steps

    steps = total(weights)[0]
    centre, share = mean(x, seen), jnp.maximum(mean(seen, weights > 0), 1 / steps)
    x, coefficients = jnp.where(seen, x - centre, 0), jnp.zeros((x.shape[2], inputs.shape[2]), x.dtype)
    if inputs.size:
        level = mean(inputs, weights > 0)
        inputs, free = inputs - level, jnp.ones(coefficients.shape, bool)
        if constraint.weights is not None:
            fixed = constraint.weights[:, -1 - len(level) : -1]
            free, coefficients = jnp.isnan(fixed), jnp.nan_to_num(fixed)
        gram = outer(inputs, inputs)[..., None]
        right = outer(inputs, x) / share - gram[..., 0] @ coefficients.T
        coefficients += solve_free(
            gram, right, free.T, (_RIDGE * (diagonal(gram[..., 0]) + 1e-6 * level**2))[:, None]
        ).T
        x, centre = jnp.where(seen, x - inputs @ coefficients.T, 0), centre - coefficients @ level
    scale = jnp.sqrt(mean(x**2, seen))
    scale = jnp.where(scale > 0, scale, jnp.where(centre == 0, 1, 1e-3 * jnp.abs(centre)))
    x /= scale
    roughness = 0.5 * mean((x - jnp.roll(x, 1, 1)) ** 2, seen & jnp.pad(seen, ((0, 0), (1, 0), (0, 0)))[:, :-1])

    # With zeros for the missing cells and before the start, any window has a positive semidefinite covariance.
    x /= share
    lagged = jnp.pad(x, ((0, 0), (2 * window, window), (0, 0)))
    lags = np.arange(2 * window, 0, -1, dtype=np.int32)
    autocovariances = lax.map(lambda first: outer(x, lax.dynamic_slice_in_dim(lagged, first, x.shape[1], 1)), lags)
    opening = total(weights[:, :1] * lagged[:, 2 * window : 3 * window], 0) / total(data.weights, 0)
    roughness = jnp.where(roughness > 0, roughness, 1)
    return _Series(centre, coefficients, scale, autocovariances, roughness, opening, steps, total(data.weights > 0, 0))


def _ratio(a: Array, b: Array, otherwise: Array | float) -> Array:
    return jnp.where(b > 0, a / jnp.where(b > 0, b, 1), otherwise)


def _eigh(matrix: Array) -> tuple[Array, Array]:
    values, vectors = each_matrix(lambda one: tuple(jnp.linalg.eigh(one, symmetrize_input=False)), matrix[None])
    return values[0], vectors[0]


def _subspace(series: _Series, dim: int, number: Array, noise: Array) -> tuple[Array, Array, Array]:
    """The transition, the emission and the first value of a state whose covariance is the identity."""
    window, d = series.opening.shape
    size, lag = window * d, np.subtract.outer(np.arange(2 * window), np.arange(window))
    blocks = series.autocovariances[np.abs(lag)]
    # The covariance of two windows in a row with the first of them.
    both = jnp.where((lag < 0)[..., None, None], blocks.mT, blocks).transpose(0, 2, 1, 3).reshape(2 * size, size)
    variances, axes = _eigh(both[:size])
    whitening = axes * lax.rsqrt(jnp.maximum(variances, 0) + _RIDGE + size / series.steps * (number == 0))

    emphasis = jnp.where(number == 1, _DECAY ** (np.arange(size) // d), jnp.exp(noise)).astype(both.dtype)
    target = jnp.where(number == 0, whitening.T @ both[size:], emphasis[:, None] * both[:size]) @ whitening
    projection = whitening @ _eigh(target.T @ target)[1][:, : -dim - 1 : -1]
    emission = jnp.where(number == 0, both[size : size + d], both[:d]) @ projection
    return projection.T @ both[d : size + d] @ projection, emission, series.opening.ravel() @ projection


def _arranged(
    series: _Series, transition: Array, emission: Array, first: Array, constraints: list[Constraint], noise: Array
) -> StateSpaceParams:
    """Parameters in the units of the data, and in a basis of the state that suits the fixed values."""
    (initial, dynamics, observation), scale, dim = constraints, series.scale, len(first)
    identity, roughness = jnp.eye(dim, dtype=scale.dtype), series.roughness
    spread, innovation = identity, identity - transition @ transition.T
    innovation += diagonal_matrix(0.1 * diagonal(innovation) + _RIDGE)
    residual = 0.5 * (series.autocovariances[0] - emission @ emission.T) + diagonal_matrix(0.1 * roughness)
    level = jnp.zeros_like(first)

    if any(part is not None for part in (dynamics.weights, dynamics.covariance, observation.weights)):
        held_transition, held_variances = (_part(dynamics.weights, identity), _part(dynamics.covariance, identity))
        held_emission = _part(observation.weights, emission) / scale[:, None]
        basis, units = _basis(emission, held_emission, diagonal(innovation), diagonal(held_variances))
        emission = jnp.where(jnp.isnan(held_emission), emission @ basis * units, held_emission)
        inverse = _least_squares(basis, identity, jnp.ones_like(basis, bool), 1e-6) / units[:, None]
        spread, first = inverse @ inverse.T, inverse @ first
        transition, innovation = inverse @ transition @ basis * units, inverse @ innovation @ inverse.T

        # Dynamics with a structure of their own start from separate state variables, on the scale of the data.
        structured, loads = ~jnp.isnan(held_transition).all(), jnp.sum(emission != 0, 0)
        variances = _ratio(loads, jnp.sum(emission**2 / roughness[:, None], 0), 0.01 * roughness.mean() / units**2)
        decays = jnp.tanh(jnp.linspace(1.2, 0.5, dim, dtype=scale.dtype) + 0.5 * noise)
        own = decays, 0.5 * variances * jnp.exp(2 * noise), variances / roughness.mean(), 0.5 * roughness
        transition, innovation, spread, residual = (
            jnp.where(structured, diagonal_matrix(new), old)
            for new, old in zip(own, (transition, innovation, spread, residual), strict=True)
        )
        transition = jnp.where(jnp.isnan(held_transition), transition, held_transition)

        # The level of the state makes up for offsets that are fixed.
        gap = (series.mean - _part(observation.weights, series.mean[:, None], -1)[:, 0]) / scale
        targets = jnp.stack([jnp.nan_to_num(gap), series.opening[0]], 1)
        used = jnp.stack([~jnp.isnan(gap), jnp.ones_like(gap, bool)], 1)
        level, opening = (_least_squares(emission / units, targets, used, 1e-7) / units[:, None]).T
        first = jnp.where(structured, opening, first)

    emission, inputs = (
        scale[:, None] * emission,
        jnp.zeros_like(series.coefficients, shape=(dim, series.coefficients.shape[1])),
    )
    values = [
        ((level + first)[:, None], spread),
        (jnp.column_stack([transition, inputs, level - transition @ level]), innovation),
        (
            jnp.column_stack([emission, series.coefficients, series.mean - emission @ level]),
            scale[:, None] * residual * scale,
        ),
    ]
    start, *others = (
        c.factored(weights, cov, _RIDGE * diagonal(cov)) for c, (weights, cov) in zip(constraints, values, strict=True)
    )
    if initial.is_free:  # for one sequence its covariance would only crawl towards the floor
        start = tree_where(series.sequences == 1, at_floor(start, others[0]), start)
    return StateSpaceParams(start, *others)


def _part(fixed: Array | None, like: Array, first: int = 0) -> Array:
    """The fixed entries in as many columns as `like` has, with NaN for the free ones."""
    return jnp.full_like(like, jnp.nan) if fixed is None else fixed[:, first:][:, : like.shape[1]]


def _least_squares(design: Array, targets: Array, used: Array, ridge: float, prior: Array | float = 0.0) -> Array:
    """(m, k) coefficients of an (r, m) design for (r, k) targets, each on the rows that it has `used`."""
    used = used.astype(design.dtype)
    grams, right = jnp.einsum("ra,rb,rk->abk", design, design, used), design.T @ (used * targets) + ridge * prior
    return solve_free(grams, right, jnp.ones_like(right, bool), jnp.full_like(right, ridge))


def _basis(emission: Array, fixed: Array, variances: Array, fixed_variances: Array) -> tuple[Array, Array]:
    """A change of basis that brings the emission near its fixed entries, and a unit for each of its columns.

    The unit of a state variable follows from its fixed loadings, or else from its fixed variance, or else from the
    other variables.
    """
    known = jnp.nan_to_num(fixed)
    units = _ratio(jnp.sum(known**2, 0), jnp.sum(known != 0, 0), _ratio(variances, jnp.nan_to_num(fixed_variances), 0))
    units = jnp.sqrt(jnp.where(units > 0, units, _ratio(units.sum(), jnp.sum(units > 0), 1)))
    identity = jnp.eye(len(units), dtype=units.dtype)
    return _least_squares(emission, known / units, ~jnp.isnan(fixed), 1e-3, identity), units
