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
from jaxem.fitting.soundness import common_floors

_ROUNDS = 8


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


class _Round(Node):
    """Three sets of k components: the first halves, the second halves and the unions. `falls` are by trial."""

    anchors: Tree
    q: Array
    falls: Array
    floored: Array


def probe(model: RowwiseModel, rows: Rows, params: Tree, logits: Array, parted: Array, neighbour: Array) -> Trials:
    """The trials at a fit with these (k, u) logits. `parted` is the (k, u) mask of the units that start a new half."""
    units = model.units(rows)
    shares, (q, log_prob) = units.weights / units.weights.sum(), softmax(logits)
    replaced = jnp.stack([q, q + q[neighbour]])

    def refit(anchor: Tree, q: Array) -> tuple[Tree, Array, Array]:
        update = model.update(anchor, rows.given(q.T))
        return update.params, model.rough_logits(update.params, rows) + jnp.log(jnp.sum(q * shares)), update.floored

    def one_round(state: _Round, _: None) -> tuple[_Round, None]:
        anchors, new_logits, floored = lax.map(lambda pair: refit(*pair), (state.anchors, state.q))
        odds = jnp.exp(jnp.minimum(new_logits - log_prob, 60))
        total = jnp.maximum(1 - replaced, 1e-30) + _by_trial(odds)
        # A trial must pay for any weight that it takes from the others.
        falls = (jnp.log(total) - (_by_trial(state.q) - replaced)) @ shares
        return _Round(anchors, odds / total[jnp.array([0, 0, 1])], jnp.nan_to_num(falls), floored), None

    anchors, none = jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), params), jnp.zeros((3, len(q)), q.dtype)
    start = _Round(anchors, jnp.stack([q * ~parted, q * parted, replaced[1]]), none[:2], none.astype(jnp.int32))
    end = lax.scan(one_round, start, length=_ROUNDS)[0]
    sound = jnp.sum(end.q[:2], -1, where=shares > 0) >= model.family.min_rows(units.x)
    sound &= end.floored[:2] <= common_floors(end.floored[2], model.active)
    return Trials(jnp.where(sound.all(0), end.falls[0], 0), jnp.log(end.q[:2]) + log_prob, -end.falls[1])


def _by_trial(parts: Array) -> Array:
    """(2, ...) for the splits and the merges, from (3, ...) for the first halves, the second halves and the unions."""
    return jnp.stack([parts[0] + parts[1], parts[2]])
