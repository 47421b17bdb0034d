"""The M-step of a state-space model, and the metric in which algorithms measure its steps."""

import math

import jax.numpy as jnp
from jax import Array

from jaxem.models.state_space.equation import Constraint, Equation, solve_free
from jaxem.models.state_space.params import StateSpaceParams
from jaxem.models.state_space.passes import Sums
from jaxem.numerics.linalg import diagonal, diagonal_matrix, matmul, matvec
from jaxem.numerics.pytree import Node, epsilon, tree_where

# EM moves the initial mean by a share of the way to its maximum, and that share vanishes with the initial covariance.
# Under `_STALLED` a Newton step takes its place, cut to `_DAMPING` since the offsets move at the same time.
_STALLED, _DAMPING = 0.01, 0.8

# For one sequence the initial covariance has its maximum at 0. There the likelihood is unbounded, since an emission
# covariance that turns singular explains the first observation perfectly. A floor at this share of the transition
# covariance bounds that gain to about 3 nats for each state variable, and costs a sound fit a few hundredths of one.
_LEAST_SHARE = 0.003


class Metric(Node):
    """Fisher's information in the complete data, per time step.

    Attributes:
        moments: For each equation, the second moments of its regressors less `centre`.
        initial_mean: The information that the M-step assumed for that value.
    """

    moments: tuple[Array, ...]
    centre: Array
    initial_mean: Array

    @classmethod
    def rough(cls, params: StateSpaceParams) -> "Metric":
        """Before any E-step, the state is taken to vary as much as its noise."""
        variances, inputs = jnp.exp(2 * params.dynamics.log_scale), params.sizes.inputs
        moments = diagonal_matrix(jnp.pad(variances, (0, inputs + 1)).at[-1].set(1))
        precision = jnp.where(variances > 0, 1 / jnp.where(variances > 0, variances, 1), 0)
        centre = jnp.pad(params.initial_mean, (0, inputs))
        return cls((moments[-1:, -1:], moments, moments), centre, diagonal_matrix(precision))

    def squared_length(self, about: StateSpaceParams, change: StateSpaceParams, diagonals: list[bool]) -> Array:
        length = jnp.sum(change.initial_mean * matvec(self.initial_mean, change.initial_mean))
        change = change.replace(first=change.first.replace(weights=jnp.zeros_like(change.first.weights)))
        parts = zip(about.equations, change.equations, self.moments, centres(self.centre), diagonals, strict=True)
        return sum((Equation.squared_length(*part) for part in parts), length)


def centres(centre: Array) -> tuple[Array, Array, Array]:
    """For each equation. That of the first state has no regressors."""
    return centre[:0], centre, centre


def maximize(
    old: StateSpaceParams, constraints: list[Constraint], sums: tuple[Array, ...], centre: Array
) -> StateSpaceParams:
    """The M-step of Shumway and Stoffer (1982), with the fixed entries held."""
    first, dynamics, observation = map(Constraint.maximize, constraints, old.equations, sums, centres(centre))
    return old.replace(first=first, dynamics=dynamics, observation=observation)


def at_floor(first: Equation, dynamics: Equation) -> Equation:
    """The equation of the first state, with the least covariance that a fit to one sequence gives it."""
    return dynamics.replace(weights=first.weights, log_scale=dynamics.log_scale + 0.5 * math.log(_LEAST_SHARE))


def em_step(
    old: StateSpaceParams, constraints: list[Constraint], sums: Sums, centre: Array
) -> tuple[StateSpaceParams, Metric]:
    """`maximize`, with care for a first state that is nearly certain; and the metric of that step."""
    (first, dynamics, observation), dim = sums.equations, old.sizes.dim
    count, steps, factor, whitening = first[-1, -1], observation[-1, -1], old.first.factor, old.first.whitening()
    precision, is_tied = matmul(whitening.T, whitening), jnp.array(False)
    if constraints[0].is_free:
        # On its floor the initial covariance is a multiple of the transition's, so the first state is evidence on
        # both. It leaves the floor when the sequences start further apart than that.
        scatter = first[:dim, :dim] - first[:dim, dim:] * first[dim:, :dim] / count
        gaps = jnp.where(old.dynamics.is_noisy, old.first.log_scale - at_floor(old.first, old.dynamics).log_scale, 0)
        spreads = jnp.sum(precision * scatter) > count * old.first.is_noisy.sum() * (1 + 256 * epsilon(first))
        is_tied = jnp.all(jnp.abs(gaps) < 0.01) & ~spreads
        excess = jnp.where(is_tied, scatter - count * old.first.covariance, 0) / _LEAST_SHARE
        dynamics += jnp.pad(excess, (0, len(dynamics) - dim))
    new = maximize(old, constraints, (first, dynamics, observation), centre)
    initial = tree_where(is_tied, at_floor(new.first, new.dynamics), new.first)

    information, free = sums.information / _DAMPING, constraints[0].free_weights(old.first)[:, 0]
    stalls = is_tied | jnp.any(jnp.sum(factor * matmul(sums.information, factor), 0) < _STALLED * count)
    step = solve_free(information, sums.score, free, 64 * epsilon(centre) * diagonal(information))
    initial = initial.replace(weights=jnp.where(stalls, old.first.weights + step[:, None], initial.weights))
    sizes = dim, dim, old.sizes.columns
    moments = tuple(part[size:, size:] / steps for part, size in zip(sums.equations, sizes, strict=True))
    metric = Metric(moments, centre, jnp.where(stalls, information, count * precision) / steps)
    return new.replace(first=initial), metric


def rounding_error(params: StateSpaceParams, sums: Sums, centre: Array, log_likelihood: Array) -> Array:
    """That of the log-likelihood.

    It comes from its sum, from predictions that are far larger than their errors, and from the M-step for an
    emission covariance that is nearly singular.
    """
    observation, moments, eps = params.observation, sums.equations[2], epsilon(centre)
    steps, precision = moments[-1, -1], jnp.exp(-2 * observation.log_scale)
    blur = steps * observation.rounding(moments, centre) * precision
    misstep = steps * jnp.minimum(4 * eps * diagonal(moments)[: len(precision)] / steps * precision, 1) ** 2
    return eps * jnp.abs(log_likelihood) + jnp.sum(4 * eps * steps + jnp.sqrt(blur) + blur + misstep)
