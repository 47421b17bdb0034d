"""Sparse EM (Neal and Hinton, 1998)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.algorithms.base import Algorithm, State
from jaxem.algorithms.blocks import require_statistics
from jaxem.algorithms.pace import after_em_steps
from jaxem.algorithms.reassigned import require_rowwise
from jaxem.algorithms.shortlists import full_pass, sparse_pass
from jaxem.core.control import compiled, when
from jaxem.core.latent import positive_integer
from jaxem.core.model import Update
from jaxem.core.pytree import Node, Tree, select, static, subtract, zeros_like
from jaxem.core.rows import tile_size

_MOST_PASSES = 32  # sparse ones for each full one
_SHRINKAGE = 256  # they also end once their gain has shrunk by this factor


class _Memory(Node):
    """What one step leaves to the next.

    Attributes:
        order: (n,) the rows, sorted by their most probable component.
        plain: Where one plain step from the last full pass would have led.
    """

    order: Array
    plain: Tree


class Sparse(Algorithm):
    """Update q for the plausible components only. A step is one full pass, then up to 32 sparse ones.

    The rows are sorted by their most probable component, so the rows of a tile find the same few plausible, and a
    sparse pass multiplies by just those. The rest of q stays as the full pass left it, so F never rises and the
    maximum is that of plain EM. In `passes`, a sparse pass counts as the share of the components that it visits.

    Attributes:
        top: How many components are plausible for a row. A tile takes twice as many, for it mostly straddles two.
    """

    top: int = static()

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
        most = min(max(rows.size // model.k, 64), tile_size(model.width(data)))
        tiled = model.prepare(data, rows.dtype, rows.axis_name, most).replace(few=rows.few)
        lists = full_pass(model, start, tiled, m)

        def refine(carry: tuple[Update, Tree, Array, Array, Array]) -> tuple[Update, Tree, Array, Array, Array]:
            last, plain, count, first, _ = carry
            update = model.maximize(start, sparse_pass(model, last.params, tiled, start, lists))
            length = model.squared_length(start, subtract(update.params, last.params), update.shares)
            plain, first = select(count == 0, (update.params, length), (plain, first))
            return update, plain, count + 1, first, (length * _SHRINKAGE > first) & ~update.rough

        zero = jnp.zeros((), rows.dtype)
        blank = zeros_like(jax.eval_shape(model.maximize, start, lists.frozen)).replace(params=start)
        carry = (blank, start, zero, zero, jnp.array(True))
        length = min(2 * model.k // m, _MOST_PASSES)
        update, plain, count, _, _ = lax.fori_loop(0, length, lambda _, carry: when(carry[-1], refine, carry), carry)

        order = lax.sort_key_val(lists.best.reshape(-1)[: rows.size], order)[1]
        new = after_em_steps(model, state, update, count, passes=1 + count * m / model.k)
        # A family with hidden variables of its own infers them only in a full pass, and then F can rise.
        undone = state.replace(params=state.memory.plain, passes=new.passes)
        rose = (update.energy > state.energy + state.noise + update.noise) & ~jnp.any(state.floored > 0)
        return select(rose, undone, new.replace(memory=_Memory(order, plain)))
