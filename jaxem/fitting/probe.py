"""Measuring what a split or a merge of each component is worth, by partial EM (Ueda and others, 2000).

Each trial changes one or two components while the others stand still, so all k trials of a kind share their passes.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.assign import softmax
from jaxem.core.pytree import Node, Tree
from jaxem.core.rows import Rows
from jaxem.core.rowwise import RowwiseModel

_ROUNDS = 8


class Trials(Node):
    """For each component.

    Attributes:
        gain: (k,) the fall in F if it splits; 0 if a half would be spurious.
        halves: (2, k, u) log p(x, z) of the halves.
        loss: (k,) the rise in F if it merges with its neighbour.
    """

    gain: Array
    halves: Array
    loss: Array


def probe(model: RowwiseModel, rows: Rows, params: Tree, logits: Array, parted: Array, neighbour: Array) -> Trials:
    """The trials at a fit with these (k, u) logits. `parted` is the (k, u) mask of the units that start a new half."""
    units = model.units(rows)
    shares, (q, log_prob) = units.weights / units.weights.sum(), softmax(logits)
    replaced = jnp.stack([q, q + q[neighbour]])

    def refit(anchor: Tree, q: Array) -> tuple[Tree, Array, Array]:
        update = model.update(anchor, rows.given(q.T))
        return update.params, model.rough_logits(update.params, rows) + jnp.log(jnp.sum(q * shares)), update.floored

    def round_(carry: tuple[Tree, Array, Array, Array], _: None) -> tuple[tuple[Tree, Array, Array, Array], None]:
        anchors, new_logits, floored = lax.map(lambda pair: refit(*pair), carry[:2])
        odds = jnp.exp(jnp.minimum(new_logits - log_prob, 60))
        total = jnp.maximum(1 - replaced, 1e-30) + jnp.stack([odds[0] + odds[1], odds[2]])
        new_q = odds / total[jnp.array([0, 0, 1])]
        # A trial must pay for any weight that it takes from the others.
        taken = jnp.stack([carry[1][0] + carry[1][1], carry[1][2]]) - replaced
        return (anchors, new_q, (jnp.log(total) - taken) @ shares, floored), None

    k = len(q)
    anchors = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), params)
    start = (
        anchors,
        jnp.stack([q * ~parted, q * parted, replaced[1]]),
        jnp.zeros((2, k), q.dtype),
        jnp.zeros((3, k), jnp.int32),
    )
    _, new_q, falls, floored = lax.scan(round_, start, length=_ROUNDS)[0]
    sizes = new_q[:2] @ (shares > 0)
    sound = (sizes >= model.family.min_rows(units.x)) & (
        floored[:2] <= jnp.min(jnp.where(model.active, floored[2], floored.max()))
    )
    return Trials(
        jnp.where(sound.all(0), jnp.nan_to_num(falls[0]), 0), jnp.log(new_q[:2]) + log_prob, -jnp.nan_to_num(falls[1])
    )
