"""Stochastic EM (Celeux and Diebolt, 1985)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.algorithms.exploring import Explorer
from jaxem.data.rows import Rows
from jaxem.data.tiling import Tile
from jaxem.entry import as_key
from jaxem.numerics.checks import positive_integer
from jaxem.numerics.control import is_concrete
from jaxem.numerics.pytree import Tree, tree_where
from jaxem.numerics.simplex import softmax
from jaxem.protocols.algorithm import State
from jaxem.protocols.model import Model, Update
from jaxem.protocols.rowwise import RowwiseModel


class Stochastic(Explorer):
    """q is a draw from the posterior, so the parameters wander, and can cross from one basin to another.

    Such a chain never settles, so after `steps` draws `Squarem` finishes the run from the best point met.
    A row of weight w gets a q with the mean and covariance of the average of w draws.

    Attributes:
        steps: The length of the chain.
    """

    steps: Any = 100

    draws = True

    def __post_init__(self) -> None:
        if is_concrete(self.steps):
            self._set(steps=positive_integer(self.steps, "steps"))

    @property
    def length(self) -> Any:
        return self.steps

    def init(self, model: Model, params: Tree, rows: Any, *, key: Array | None = None) -> State:
        return super().init(model, params, rows, key=as_key(key, "Stochastic"))

    def explore(self, model: RowwiseModel, params: Tree, rows: Rows, count: Array, key: Any) -> Update:
        key = jax.random.fold_in(key, count)
        if rows.axis_name is not None:
            key = jax.random.fold_in(key, lax.axis_index(rows.axis_name))

        def draw(logits: Array, tile: Tile) -> tuple[Array, Array]:
            posterior, log_prob = softmax(logits)
            running = jnp.cumsum(posterior, 0)
            level = 1 - jax.random.uniform(jax.random.fold_in(key, tile.index), log_prob.shape, log_prob.dtype)
            drawn = jnp.arange(len(logits))[:, None] == jnp.sum(running < level * running[-1], 0)
            q = posterior + (drawn.astype(logits.dtype) - posterior) * lax.rsqrt(jnp.maximum(tile.weights, 1))
            return q * tile.weights, log_prob

        update = model.update(params, rows, draw)
        # A component that a draw leaves with a handful of rows would collapse for good, so that draw is void.
        least = model.family.min_rows(jax.eval_shape(model.observations, rows).x)
        shares = update.shares[: model.k]
        shrunk = shares < 0.99 * jnp.exp(model.log_shares(params))
        starved = jnp.any(shrunk & (shares * rows.effective_size < least) & model.active[: model.k])
        return update.replace(params=tree_where(starved, params, update.params))
