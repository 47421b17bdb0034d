"""The observed information, and the scatter of the rows' scores.

Two components of a mixture meet only in the sum over z, so their block of the information is the product of their
scores (Louis, 1982). The other blocks come from Hessian-vector products, and one product serves the same coordinate
of all k components.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.rows import Rows
from jaxem.data.tiling import Tile
from jaxem.numerics.control import any_lane
from jaxem.numerics.pytree import Node, Tree, zeros_like
from jaxem.protocols.model import Model

_ROOM = 2**21  # numbers that a batch of directions may hold


class Curvature(Node):
    """Derivatives of the log posterior in P coordinates.

    Attributes:
        gradient: (P,).
        information: (P, P) minus the Hessian.
        scatter: (P, P) the rows' weighted outer products of scores, plus the information in the prior.
        power: The scatter's size over the information's, where both estimate the Fisher information.
    """

    gradient: Array
    information: Array
    scatter: Array
    power: Array


def curvature_of(model: Any, moved: Callable[[Array], Tree], live: Array, rows: Rows, sandwich: bool) -> Curvature:
    """The derivatives at `moved(0)`. Coordinates that are not `live` are known to change nothing."""
    origin = jnp.zeros(len(live), rows.dtype)
    owner, direction = _share_directions(model, jax.eval_shape(moved, origin))
    live = jnp.zeros(direction.max() + 1, bool).at[direction].max(live)
    is_own = jnp.asarray(np.bincount(direction, owner >= 0) > 0)

    def along(function: Callable[[Array], Tree], number: Array) -> Tree:
        return jax.jvp(function, (origin,), ((number == jnp.asarray(direction, number.dtype)).astype(rows.dtype),))[1]

    def matrix(products: Array, between_components: Array | float) -> Array:
        """(P, P) from the (directions, P) products."""
        shared, full = (jnp.asarray(owner) < 0)[:, None], products[direction]
        within = shared | (owner[:, None] == owner[None])
        full = jnp.where(within, full, jnp.where(shared.T, full.T, between_components))
        return 0.5 * (full + full.T)

    def visit(tile: Tile) -> tuple[Array, Array, Array, Array]:
        weights = tile.weights
        part = rows.replace(tiles=jax.tree.map(lambda leaf: leaf[None], tile), size=len(weights), transposed=True)

        def logits(step: Array) -> Array:
            if model.rowwise:
                return model.observation_logits(moved(step), part)
            return model.log_prob(moved(step), part)[None]

        here, pull_back = jax.vjp(logits, origin)
        q = jax.nn.softmax(here, 0)

        def products(number: Array) -> tuple[Array, Array]:
            def gradient(step: Array) -> tuple[Array, Array]:
                """With q to first order. Along their own coordinates, each component moves as if the others stood."""
                there, pull_back = jax.vjp(logits, step)
                rise = q * (jnp.where(q > 0, there, 0) - jnp.where(q > 0, here, 0))
                score = jnp.where(is_own[number], rise, rise.sum(0, keepdims=True))
                return pull_back(weights[None] * (q + (rise - q * score)))[0], score

            return along(gradient, number)

        bends, scores = map_live(products, live, len(weights) * width * max(model.num_components, 1))
        scores = scores[direction, np.maximum(owner, 0)]
        outer = (weights[None] * scores) @ scores.T
        return (
            pull_back(weights[None] * q)[0],
            bends,
            outer,
            (weights[None] ** 2 * scores) @ scores.T if sandwich else outer,
        )

    width, weights = model.width(rows.data()), rows.tiles.weights
    slope, bends, outer, scatter = rows.sum(visit)
    prior_gradient = jax.grad(lambda step: jnp.asarray(model.log_prior(moved(step)), rows.dtype))
    prior = matrix(-map_live(lambda number: along(prior_gradient, number), live, 16 * len(origin)), 0.0)
    power = jnp.sum(weights**2 if sandwich else weights) / weights.sum()
    return Curvature(slope + prior_gradient(origin), matrix(-bends, outer) + prior, scatter + prior, power)


def curvature_of_whole(model: Model, moved: Callable[[Array], Tree], live: Array, rows: Any) -> Curvature:
    """The same for data without rows. They have no scatter of scores, so the information stands in for it."""
    origin = jnp.zeros(len(live), rows.dtype)

    def gradient(step: Array) -> Array:
        params, pull_back = jax.vjp(moved, step)
        return pull_back(model.score(params, rows))[0]

    slope, bend = jax.linearize(gradient, origin)
    cells = sum(leaf.size for leaf in jax.tree.leaves(rows))
    products = map_live(lambda index: bend(jax.nn.one_hot(index, len(live), dtype=rows.dtype)), live, 16 * cells)
    information = -0.5 * (products + products.T)
    return Curvature(slope, information, information, jnp.ones((), rows.dtype))


def _share_directions(model: Any, params: Tree) -> tuple[np.ndarray, np.ndarray]:
    """For each coordinate, the one component that it moves or else -1, and the number of its direction."""
    owners, directions, count = [], [], 0
    separate = model.rowwise and not isinstance(params.components, list)  # a list has no k axis
    k = model.k if separate else 0
    for path, leaf in jax.tree.leaves_with_path(params):
        own = separate and path[0].name == "components" and leaf.shape[:1] == (k,)
        size = leaf.size // k if own else leaf.size
        owners.append(np.repeat(np.arange(k) if own else -1, size))
        directions.append(count + np.tile(np.arange(size), k if own else 1))
        count += size
    return np.concatenate(owners), np.concatenate(directions)


def map_live(function: Callable[[Array], Tree], live: Array, cost: int) -> Tree:
    """`function` of each index, in batches that fit the room when one takes `cost` numbers.

    It must give zeros where `live` is false, so that batches of those can be skipped.
    """
    size, batched = len(live), jax.vmap(function)
    batches = math.ceil(size / max(1, _ROOM // cost))
    if batches == 1:
        return batched(jnp.arange(size))
    order, batched = jnp.argsort(~live), jax.jit(batched)

    def run(batch: Array) -> Tree:
        return lax.cond(any_lane(live[batch[0]]), batched, lambda _: zeros_like(jax.eval_shape(batched, batch)), batch)

    results = lax.map(run, jnp.pad(order, (0, -size % batches), mode="edge").reshape(batches, -1))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[jnp.argsort(order)], results)
