"""Hard, or classification, EM (Celeux and Govaert, 1992)."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxem.algorithms.exploring import require_rowwise
from jaxem.data.tiling import Tile
from jaxem.numerics.control import across, compiled
from jaxem.numerics.pytree import Tree
from jaxem.numerics.simplex import arg_max
from jaxem.protocols.algorithm import Algorithm, State, after_em_steps
from jaxem.protocols.model import Model


class Hard(Algorithm):
    """Give each row wholly to its most probable component, and stop when no row changes sides.

    It lowers F over such q, which is the mean of −max log p(x, z). That is not the likelihood: where components
    overlap they come out narrower and farther apart. The result still reports the true log-likelihood.
    """

    tight = False
    whole_passes = True

    def init(self, model: Model, params: Tree, rows: Any, *, key: Array | None = None) -> State:
        require_rowwise(self, model)
        return State.before(model, params, rows)

    @compiled()
    def step(self, model: Any, state: State, rows: Any) -> State:
        return after_em_steps(model, state, model.update(state.params, rows, _winner), rows)

    def objective(self, model: Any, params: Tree, rows: Any) -> Array:
        best = model.map_joint(params, rows, lambda logits: logits.max(0), precise=True)
        total = across(lax.psum, jnp.sum(rows.data().weights * best), rows.axis_name)
        return (total + model.log_prior(params)) / rows.total


def _winner(logits: Array, tile: Tile) -> tuple[Array, Array]:
    return jnp.where(jnp.arange(len(logits))[:, None] == arg_max(logits), tile.weights, 0), logits.max(0)
