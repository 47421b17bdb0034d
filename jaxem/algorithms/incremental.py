"""Incremental EM (Neal and Hinton, 1998)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.algorithms.blocks import deal, require_statistics
from jaxem.data.rows import Rows
from jaxem.numerics.checks import positive_integer
from jaxem.numerics.control import compiled, when
from jaxem.numerics.pytree import Node, Tree, static, tree_where, zeros_like
from jaxem.protocols.algorithm import Algorithm, State, after_em_steps
from jaxem.protocols.model import Statistics, Update

_SHRINKAGE = 64  # the anchor moves up whenever the gain has shrunk by this factor


class _Memory(Node):
    """What one sweep leaves to the next.

    Attributes:
        stats: Each block's statistics, on a leading axis, all centred on `anchor`.
        checked: The last parameters at which F was found to be no higher.
        anchor_gain: The gain of the step that set the anchor.
        stale: Whether the next step must set a new one.
    """

    blocks: Rows
    stats: Statistics
    anchor: Tree
    checked: Tree
    anchor_gain: Array
    stale: Array


class Incremental(Algorithm):
    """Refresh one block's statistics, then make an M-step from those of all blocks. A step is one sweep.

    Each block's E-step so profits from those before it, and a sweep goes nearly as far as two steps of EM.
    Statistics add only about one anchor, so now and then a sweep moves the anchor and saves its M-step for last.

    Attributes:
        num_blocks: How many blocks the rows are dealt into, whatever their order.
    """

    num_blocks: int = static()

    streams = False

    def __post_init__(self) -> None:
        self._set(num_blocks=positive_integer(self.num_blocks, "num_blocks"))

    @compiled()
    def init(self, model: Any, params: Tree, rows: Any, *, key: Array | None = None) -> State:
        require_statistics(self, model)
        state = State.before(model, params, rows)
        params, blocks = state.params, deal(model, rows, min(self.num_blocks, rows.size))
        stats = zeros_like(jax.eval_shape(lambda: lax.map(lambda block: model.statistics(params, block), blocks)))
        return state.replace(memory=_Memory(blocks, stats, params, params, state.gain, jnp.array(True)))

    @compiled()
    def step(self, model: Any, state: State, rows: Any) -> State:
        start, memory = state.params, state.memory
        count, anchoring = len(memory.blocks.total), memory.stale
        anchor = tree_where(anchoring, start, memory.anchor)

        def visit(carry: tuple[Update, Statistics], turn: Any) -> tuple[tuple[Update, Statistics], Any]:
            (update, earlier), (block, later, last) = carry, turn
            stats = model.statistics(update.params, block, anchor)
            earlier = jax.tree.map(jnp.add, earlier, stats)
            total = jax.tree.map(jnp.add, earlier, later)
            about = anchor if model.anchored else update.params
            update = when(last | ~anchoring, lambda _: model.maximize(about, total), update)
            # The blocks' own log-likelihoods belong to different parameters, so they do not sum to F.
            return (update, earlier), (stats, model.statistics(start, block).log_likelihood)

        nothing = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), memory.stats)
        update = zeros_like(jax.eval_shape(model.maximize, anchor, nothing)).replace(params=start)
        turns = (memory.blocks, jax.tree.map(_sum_of_later, memory.stats), jnp.arange(count) == count - 1)
        (update, _), (stats, log_likelihood) = lax.scan(visit, (update, nothing), turns)
        update = update.replace(energy=-(log_likelihood.sum() + model.log_prior(start)) / rows.total)

        new = after_em_steps(model, state, update, rows, jnp.where(anchoring, 1, 2).astype(rows.dtype))
        anchor_gain = jnp.where(anchoring, jnp.minimum(new.gain, 1), memory.anchor_gain)
        # A family with hidden variables of its own infers them at the anchor and not at the latest parameters, so its
        # sweeps can stall before the maximum.
        least = anchor_gain / _SHRINKAGE
        stale = update.rough | (new.gain <= least)
        new = new.replace(
            remaining=jnp.maximum(new.remaining, 100 * least),
            memory=_Memory(memory.blocks, stats, anchor, start, anchor_gain, stale),
        )
        # A sweep lowers the bound, which need not lower the objective. If it did not, a plain step takes its place.
        undone = state.replace(params=memory.checked, passes=new.passes, memory=memory.replace(stale=jnp.array(True)))
        rose = (
            ~anchoring
            & (update.energy > state.energy + state.noise + update.rounding_error)
            & ~jnp.any(state.floored > 0)
        )
        return tree_where(rose, undone, new)


def _sum_of_later(leaf: Array) -> Array:
    """For each block, the sum over those after it. Subtracting old statistics from a total would cancel."""
    return jnp.concatenate([lax.cumsum(leaf[1:], reverse=True), jnp.zeros_like(leaf[:1])])
