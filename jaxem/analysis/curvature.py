"""The observed information, and the scatter of the rows' scores.

Two components of a mixture meet only in the sum over z, so their block of the information is the product of their
scores (Louis, 1982). The other blocks come from the family's `SecondOrder`, if it has one. If not, they come from
Hessian-vector products, and one product serves the same coordinate of all k components.
"""

import functools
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
from jaxem.numerics.simplex import softmax
from jaxem.protocols.family import SecondOrder
from jaxem.protocols.model import Model, Prepared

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


class _Directions:
    """Directions from `moved(0)`, each of which moves one shared coordinate, or the same one of every component.

    Attributes:
        owner: (P,) for each coordinate, the one component that it moves, or else -1.
        number: (P,) its direction.
        live: For each direction, whether it changes anything.
    """

    def __init__(self, model: Any, moved: Callable[[Array], Tree], live: Array, dtype: Any) -> None:
        self.moved, self.origin = moved, jnp.zeros(len(live), dtype)
        params, owners, numbers, count = jax.eval_shape(moved, self.origin), [], [], 0
        separate = model.rowwise and not isinstance(params.components, list)  # a list has no k axis
        k = model.k if separate else 0
        for path, leaf in jax.tree.leaves_with_path(params):
            own = separate and path[0].name == "components" and leaf.shape[:1] == (k,)
            size = leaf.size // k if own else leaf.size
            owners.append(np.repeat(np.arange(k) if own else -1, size))
            numbers.append(count + np.tile(np.arange(size), k if own else 1))
            count += size
        self.owner, self.number = np.concatenate(owners), np.concatenate(numbers)
        self.live = jnp.zeros(count, bool).at[self.number].max(live)

    def along(self, function: Callable[[Array], Tree], number: Array) -> Tree:
        """The derivative of a function of the step in one direction."""
        tangent = (number == jnp.asarray(self.number, number.dtype)).astype(self.origin.dtype)
        return jax.jvp(function, (self.origin,), (tangent,))[1]

    def along_all(self, function: Callable[[Array], Tree]) -> Tree:
        """The same in every direction, for a function that reads no rows."""
        return map_live(functools.partial(self.along, function), self.live, 16 * len(self.origin))

    def matrix(self, products: Array, between_components: Array | float = 0.0) -> Array:
        """A symmetric (P, P) matrix from its (directions, P) products."""
        shared, full = (jnp.asarray(self.owner) < 0)[:, None], products[self.number]
        within = shared | (self.owner[:, None] == self.owner[None])
        full = jnp.where(within, full, jnp.where(shared.T, full.T, between_components))
        return 0.5 * (full + full.T)


def curvature_of(model: Any, moved: Callable[[Array], Tree], live: Array, rows: Rows, sandwich: bool) -> Curvature:
    """The derivatives at `moved(0)`. Coordinates that are not `live` are known to change nothing."""
    directions, weights = _Directions(model, moved, live, rows.dtype), rows.tiles.weights
    if (second_order := model.second_order(params := moved(directions.origin))) is None:
        slope, information, scatter = _by_products(model, directions, rows, sandwich)
    else:
        slope, information, scatter = _in_closed_form(model, params, second_order, directions, rows, sandwich)
    prior_gradient = jax.grad(lambda step: jnp.asarray(model.log_prior(moved(step)), rows.dtype))
    prior = directions.matrix(-directions.along_all(prior_gradient))
    power = jnp.sum(weights**2 if sandwich else weights) / weights.sum()
    return Curvature(slope + prior_gradient(directions.origin), information + prior, scatter + prior, power)


def _outer_products(scores: Array, weights: Array, sandwich: bool) -> tuple[Array, Array | None]:
    """Σ w s sᵀ of (P, t) scores, and for the sandwich also Σ w² s sᵀ."""
    return (weights[None] * scores) @ scores.T, (weights[None] ** 2 * scores) @ scores.T if sandwich else None


def _by_products(model: Any, directions: _Directions, rows: Rows, sandwich: bool) -> tuple[Array, Array, Array]:
    """The gradient, the information and the scatter of the log-likelihood, by a Hessian-vector product a direction."""
    moved, owner, width = directions.moved, directions.owner, model.width(rows.data())
    is_own = jnp.asarray(np.bincount(directions.number, owner >= 0) > 0)

    def visit(tile: Tile) -> Tree:
        weights = tile.weights
        part = rows.replace(tiles=jax.tree.map(lambda leaf: leaf[None], tile), size=len(weights), transposed=True)

        def logits(step: Array) -> Array:
            if model.rowwise:
                return model.map_joint(moved(step), part, lambda logits: logits, precise=True).T
            return model.log_prob(moved(step), part)[None]

        here, pull_back = jax.vjp(logits, directions.origin)
        q = jax.nn.softmax(here, 0)

        def products(number: Array) -> tuple[Array, Array]:
            def gradient(step: Array) -> tuple[Array, Array]:
                """With q to first order. Along their own coordinates, each component moves as if the others stood."""
                there, pull_back = jax.vjp(logits, step)
                rise = q * (jnp.where(q > 0, there, 0) - jnp.where(q > 0, here, 0))
                score = jnp.where(is_own[number], rise, rise.sum(0, keepdims=True))
                return pull_back(weights[None] * (q + (rise - q * score)))[0], score

            return directions.along(gradient, number)

        bends, scores = map_live(products, directions.live, len(weights) * width * max(model.num_components, 1))
        scores = scores[directions.number, np.maximum(owner, 0)]
        return pull_back(weights[None] * q)[0], bends, *_outer_products(scores, weights, sandwich)

    slope, bends, outer, scatter = rows.sum(visit)
    return slope, directions.matrix(-bends, outer), outer if scatter is None else scatter


def _in_closed_form(
    model: Any, params: Tree, second_order: SecondOrder, directions: _Directions, rows: Rows, sandwich: bool
) -> tuple[Array, Array, Array]:
    """The same from one pass, in each component's own coordinates and its log weight; and then by the chain rule."""
    kernel, m = model.family.kernel(params.components), model.num_components
    joint = model.joint(params, kernel)

    def with_weight(array: Array, axes: int) -> Array:
        """With a first entry for the log weight on some axes, and a last component for the background."""
        widths = [(0, m - model.k), *[(1, 0)] * axes, *[(0, 0)] * (array.ndim - 1 - axes)]
        return jnp.pad(array, widths)

    def visit(tile: Tile) -> Tree:
        view = kernel.view(tile.x)
        q = softmax(joint(tile, view))[0]
        scores, information = second_order.derivatives(view, (tile.weights[None] * q)[: model.k])
        scores = with_weight(scores, 1).at[:, 0].set(1)
        expected = q[:, None] * scores
        # The information that the hidden z takes from each component.
        missing = ((tile.weights[None] * (1 - q))[:, None] * expected) @ scores.mT
        outer = _outer_products(lax.collapse(expected, 0, 2), tile.weights, sandwich)
        return expected @ tile.weights, with_weight(information, 2) - missing, *outer

    slope, own, outer, scatter = rows.sum(visit)

    def coordinates(step: Array) -> Array:
        moved = directions.moved(step)
        log_weights = model.mixer.log_shares(moved.mixing, m)
        return with_weight(second_order.coordinates(moved.components), 1).at[:, 0].set(log_weights)

    def with_gradient(step: Array) -> tuple[Array, Array]:
        position, pull_back = jax.vjp(coordinates, step)
        return position, pull_back(slope)[0]

    changes, bends = directions.along_all(with_gradient)
    moves = (directions.owner[:, None] < 0) | (directions.owner[:, None] == np.arange(m))
    jacobian = lax.collapse(jnp.where(moves[..., None], changes[directions.number], 0), 1, 3)
    same = np.eye(m, dtype=bool)[:, None, :, None]
    information = jnp.where(same, own[:, :, None], outer.reshape(*slope.shape, *slope.shape)).reshape(outer.shape)
    return (
        jacobian @ slope.ravel(),
        jacobian @ information @ jacobian.T - directions.matrix(bends),
        jacobian @ (outer if scatter is None else scatter) @ jacobian.T,
    )


def curvature_of_whole(model: Model, moved: Callable[[Array], Tree], live: Array, rows: Prepared) -> Curvature:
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
