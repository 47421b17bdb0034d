"""Counting the parameters that the data can tell apart.

A change of basis z → G·z + g leaves the distribution of the observations as it is. Each such change that keeps the
fixed entries, and moves some free ones, takes one from the count.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.models.state_space.equation import Constraint
from jaxem.models.state_space.params import StateSpaceParams
from jaxem.numerics.linalg import each_matrix

_NULL = 1e-5  # a singular value of a matrix whose rows have length 1


def count_params(params: StateSpaceParams, constraints: list[Constraint]) -> Array:
    """The free entries, less the dimension of the changes of basis that remain."""
    dim, dtype, rng = params.sizes.dim, params.first.lower.dtype, np.random.default_rng(0)
    pairs = list(zip(constraints, params.equations, strict=True))
    free = [(c.free_weights(equation), c.free_covariance(equation)) for c, equation in pairs]
    count = jnp.stack([weights.sum() + jnp.tril(covariance).sum() for weights, covariance in free]).sum()
    if all(c.weights is None for c in constraints) and all(c.covariance is None for c in constraints[:2]):
        return count - dim * (dim + 1)

    # The free entries get generic values, so that the count is that of the model and not of one fit.
    def generic(fixed: Array | None, like: Array, is_symmetric: bool = False) -> Array:
        draws = rng.normal(size=like.shape)
        values = jnp.asarray(draws + draws.T if is_symmetric else draws, dtype)
        return values if fixed is None else jnp.where(jnp.isnan(fixed), values, fixed)

    (first, spread), (dynamics, noise), (observation, _) = (
        (generic(c.weights, equation.weights), generic(c.covariance, equation.lower, True)) for c, equation in pairs
    )

    def change(direction: Array) -> Array:
        """Of all the entries but the emission's covariance, for a small (G − I, g)."""
        turn, shift = direction[:, :dim], direction[:, dim:]
        moved = jnp.column_stack([turn, jnp.zeros((dim, params.sizes.inputs), dtype), shift])  # the state, from ψ
        parts = (
            (turn @ first + shift, turn @ spread + spread @ turn.T),
            ((turn @ dynamics).at[:, -1:].add(shift) - dynamics[:, :dim] @ moved, turn @ noise + noise @ turn.T),
            -observation[:, :dim] @ moved,
        )
        return _flat(parts)

    changes = jax.vmap(change)(jnp.eye(dim * (dim + 1), dtype=dtype).reshape(-1, dim, dim + 1))
    largest = jnp.abs(changes).max(0)
    changes = changes / jnp.where(largest > 0, largest, 1)
    of_fixed = jnp.where(_flat((free[0], free[1], free[2][0])), 0, changes)
    ranks = (each_matrix(jnp.linalg.svdvals, jnp.stack([changes, of_fixed])) > _NULL).sum(1)
    return count - (ranks[0] - ranks[1])


def _flat(parts: object) -> Array:
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(parts)])
