"""Measuring what a split or a merge of each component is worth, by partial EM (Ueda and others, 2000).

Each trial changes one or two components while the others stand still, so all k trials of a kind share their passes.
Four mixtures go through those side by side: the first halves, the second halves, the unions, and the fit itself.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.assign import softmax
from jaxem.core.pytree import Node, Tree
from jaxem.core.rows import Rows
from jaxem.core.rowwise import RowwiseModel
from jaxem.core.tiling import Tile, chop
from jaxem.fitting.soundness import common_floors

_ROUNDS = 8
_BALLAST = 0.25  # rows' worth of its parent that a half keeps, so that it cannot collapse


class Trials(Node):
    """What the trials found for each component.

    Attributes:
        gain: (k,) the fall in F if it splits; 0 if a half would be spurious.
        halves: (2, k, u) log p(x, z) of the halves.
        loss: (k,) the rise in F if it merges with its neighbour.
    """

    gain: Array
    halves: Array
    loss: Array


class _Side(Node):
    """One of the four mixtures. `sizes` are its components' shares of all the weight."""

    params: Tree
    sizes: Array
    floored: Array


@jax.custom_batching.custom_vmap
def _all_four(own: Array) -> Array:
    """The values of all the mixtures in the enclosing `vmap`. `lax.all_gather` fails there inside `shard_map`."""
    return jnp.stack([own] * 4)


@_all_four.def_vmap
def _gather(axis_size: int, batched: list[bool], each: Array) -> tuple[Array, bool]:
    return each, False


def probe(
    model: RowwiseModel, rows: Rows, params: Tree, sizes: Array, parted: Array, neighbour: Array, regroup: Array
) -> Trials:
    """The trials at a fit whose components have these (k,) shares.

    Args:
        parted: (u,) the component whose second half a unit starts in, or -1.
        regroup: Each first half also takes the place of the neighbour, so a split adds no component.
    """
    index, tiled = jnp.arange(len(sizes))[:, None], chop(parted, -1, *rows.tiles.weights.shape)
    fit = _Side(params, sizes, jnp.zeros(len(sizes), jnp.int32))
    ballast = _BALLAST / jnp.maximum(rows.count * sizes[:, None], 1)

    def replaced(own: Array) -> tuple[Array, Array]:
        """What each split and each merge takes the place of."""
        pair = own + own[neighbour]
        return jnp.where(regroup, pair, own), pair

    def densities(odds: Array, q: Array) -> tuple[Array, Array]:
        """(k, t) each row's density after each split and each merge. These and `odds` are relative to the fit's."""
        whole, pair = replaced(q)
        return jnp.maximum(1 - whole, 1e-30) + odds[0] + odds[1], jnp.maximum(1 - pair, 1e-30) + odds[2]

    def refit(own: _Side, side: Array, first: Array) -> _Side:
        def assign(logits: Array, tile: Tile) -> tuple[Array, Array]:
            q, log_prob = softmax(_all_four(logits)[3])
            odds = own.sizes.sum() * jnp.exp(jnp.minimum(logits - log_prob, 60))
            (whole, pair), second = replaced(q), q * (tiled[tile.index] == index)
            opening = jnp.where(side == 0, whole - second, jnp.where(side == 1, second, pair))
            split, merged = densities(_all_four(odds), q)
            own_q = jnp.where(first, opening, odds / jnp.where(side < 2, split, merged))
            return (own_q + ballast * q) * tile.weights, log_prob

        stats = model.statistics(own.params, rows, assign=assign)
        update, counts = model.maximize(own.params, stats), (stats.mixing or stats.components)["count"]
        new = _Side(update.params, counts / rows.total, update.floored)
        return jax.tree.map(lambda still, moved: jnp.where(side == 3, still, moved), fit, new)

    def one_round(number: Array, sides: _Side) -> _Side:
        return jax.vmap(refit, (0, 0, None))(sides, jnp.arange(4), number == 0)

    end = lax.fori_loop(0, _ROUNDS, one_round, jax.tree.map(lambda leaf: jnp.stack([leaf] * 4), fit))
    logits = jax.vmap(model.rough_logits, (0, None))(end.params, rows) + jnp.log(end.sizes.sum(1))[:, None, None]
    units, (q, log_prob) = model.units(rows), softmax(logits[3])
    odds, shares = jnp.exp(jnp.minimum(logits - log_prob, 60)), units.weights / rows.total
    (split, merged), (whole, pair) = densities(odds, q), replaced(sizes)
    # A trial must pay for any weight that it takes from the others.
    gain = jnp.log(split) @ shares - (end.sizes[0] + end.sizes[1] - whole)
    loss = end.sizes[2] - pair - jnp.log(merged) @ shares

    sound = jnp.sum(odds[:2] / split, -1, where=shares > 0) >= model.family.min_rows(units.x)
    sound &= end.floored[:2] <= common_floors(end.floored[2], model.active)
    return Trials(jnp.where(sound.all(0), jnp.nan_to_num(gain), 0), logits[:2], jnp.nan_to_num(loss))
