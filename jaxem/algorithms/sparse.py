"""Sparse EM (Neal and Hinton, 1998)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.algorithms.base import Algorithm, State
from jaxem.algorithms.blocks import require_statistics
from jaxem.algorithms.pace import after_em_steps
from jaxem.algorithms.reassigned import require_rowwise
from jaxem.algorithms.shortlists import GROUPS, full_pass, sparse_pass
from jaxem.core.control import compiled, when
from jaxem.core.model import Update
from jaxem.core.options import positive_integer
from jaxem.core.pytree import Node, Tree, select, static, subtract, zeros_like
from jaxem.core.tiling import tile_size

_MOST_PASSES = 32  # sparse ones for each full one
_SHRINKAGE = 64  # they also end once their gain has shrunk by this factor


class _Memory(Node):
    """What one step leaves to the next.

    Attributes:
        order: (n,) the rows, sorted by their most probable component.
        plain: Where one plain step from the last full pass would have led.
    """

    order: Array
    plain: Tree


class _Refinement(Node):
    """The sparse passes so far.

    Attributes:
        point: Where the next E-step is made: beyond `update`, since the frozen part of q holds each step back.
        plain: The outcome of the first pass, which is that of plain EM.
        early: The squared length of the second step.
    """

    update: Update
    point: Tree
    plain: Tree
    count: Array
    early: Array
    goes_on: Array


class Sparse(Algorithm):
    """Update q for the plausible components only. A step is one full pass, then up to 32 sparse ones.

    The rows are sorted by their most probable component, so a group of neighbours finds the same few plausible, and
    a sparse pass multiplies by just those. The rest of q stays as the full pass left it, so the maxima are those of
    plain EM. In `passes`, a sparse pass counts as the share of the components that it visits.

    Attributes:
        top: How many components are plausible for a row. A group takes twice as many, as its rows differ.
    """

    top: int = static()

    streams = False

    def __post_init__(self) -> None:
        self._set(top=positive_integer(self.top, "top"))

    @compiled()
    def init(self, model: Any, params: Tree, rows: Any, *, key: Array | None = None) -> State:
        require_rowwise(self, model)
        require_statistics(self, model)
        state = State.before(model, params, rows)
        order = jnp.argsort(model.predict(state.params, rows)).astype(jnp.int32)
        return state.replace(passes=state.passes + 1, memory=_Memory(order, state.params))

    @compiled()
    def step(self, model: Any, state: State, rows: Any) -> State:
        start, order, m = state.params, state.memory.order, min(2 * self.top, model.k)
        data = jax.tree.map(lambda leaf: leaf[order], rows.data())
        most = min(GROUPS * max(rows.size // (2 * model.k), 32), tile_size(model.width(data)))
        tiled = model.prepare(data, rows.dtype, rows.axis_name, most).part_of(rows)
        lists = full_pass(model, start, tiled, m)

        def refine(run: _Refinement) -> _Refinement:
            update = model.maximize(start, sparse_pass(model, run.point, tiled, start, lists))
            length = model.squared_length(start, subtract(update.params, run.update.params), update.shares)
            momentum = jnp.maximum(run.count - 1, 0) / (run.count + 2)  # Nesterov's (1983)
            point = jax.tree.map(lambda old, new: new + momentum * (new - old), run.update.params, update.params)
            plain, early = (
                select(run.count == 0, update.params, run.plain),
                jnp.where(run.count <= 1, length, run.early),
            )
            return _Refinement(
                update, point, plain, run.count + 1, early, (length * _SHRINKAGE > early) & ~update.rough
            )

        zero = jnp.zeros((), rows.dtype)
        blank = zeros_like(jax.eval_shape(model.maximize, start, lists.frozen)).replace(params=start)
        run = _Refinement(blank, start, start, zero, zero, jnp.array(True))
        most = min(4 * model.k // m, _MOST_PASSES)
        run = lax.fori_loop(0, most, lambda _, run: when(run.goes_on, refine, run), run)
        update, count = run.update, run.count

        order = lax.sort_key_val(lists.best.reshape(-1)[: rows.size], order)[1]
        new = after_em_steps(model, state, update, rows, count, passes=1 + count * m / model.k)
        # Momentum can overshoot, and a family's own hidden variables lag. If F rose, the plain step takes over.
        undone = state.replace(params=state.memory.plain, passes=new.passes)
        rose = (update.energy > state.energy + state.noise + update.noise) & ~jnp.any(state.floored > 0)
        return select(rose, undone, new.replace(memory=_Memory(order, run.plain)))
