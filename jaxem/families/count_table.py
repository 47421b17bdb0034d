"""The kernel for counts with a long formula: small counts recur, so each is worked out once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.control import any_lane
from jaxem.core.kernel import Stats
from jaxem.core.pytree import Tree
from jaxem.families.cells import CellFamily, CellKernel, masked

_LISTED = 512
_MISSING = _LISTED - 1
View = tuple[Array, Array | None]


class TableKernel(CellKernel):
    """Looks up the cells of a long tile, unless it holds a count beyond the tables.

    Attributes:
        log_probs: (d, listed, k).
        moments: (m + 1, k, d, listed), the last all ones. In both tables the last count stands for a missing cell.
    """

    log_probs: Array
    moments: Array

    @classmethod
    def of(cls, family: CellFamily, params: Tree) -> "TableKernel":
        cells, like = jax.tree.map(lambda leaf: leaf[..., None], lax.stop_gradient(params)), jax.tree.leaves(params)[0]
        counts = jnp.tile(jnp.arange(_LISTED, dtype=like.dtype), (like.shape[1], 1))
        moments = jnp.stack(jnp.broadcast_arrays(*family.moments(cells, counts), jnp.ones_like(counts)))
        log_probs, moments = (
            masked(table, counts < _MISSING) for table in (family.cell_log_prob(cells, counts[None]), moments)
        )
        return cls(family, params, jnp.moveaxis(log_probs, 0, -1), moments)

    def log_prob(self, view: View) -> Array:
        return _either(TableKernel._look_up, CellKernel.log_prob, self, view)

    def sums(self, view: View, q: Array) -> Stats:
        return _either(TableKernel._tally, CellKernel.sums, self, view, q)

    def _look_up(self, view: View) -> Array:
        table = lax.collapse(self.log_probs, 0, 2)
        return table.at[_places(view)].get(mode="promise_in_bounds", wrap_negative_indices=False).sum(0).T

    def _tally(self, view: View, q: Array) -> Stats:
        empty = jnp.zeros_like(q, shape=(len(view[0]) * _LISTED, len(q)))
        tally = empty.at[_places(view)].add(q.T, mode="promise_in_bounds", wrap_negative_indices=False)
        *moments, seen = jnp.sum(self.moments * tally.T.reshape(1, len(q), -1, _LISTED), -1)
        return {"count": q.sum(1), "moments": moments} | ({} if view[1] is None else {"seen": seen})


def _places(view: View) -> Array:
    x, seen = view
    counts = x if seen is None else jnp.where(seen, x, _MISSING)
    return counts.astype(jnp.int32) + _LISTED * jnp.arange(len(x), dtype=jnp.int32)[:, None]


def _either(listed: Callable[..., Any], direct: Callable[..., Any], kernel: TableKernel, view: View, *rest: Any) -> Any:
    """One of two ways to the same result. Derivatives take the direct one, since a table has none by the counts."""
    if view[0].shape[-1] < 2 * _LISTED:
        return direct(kernel, view, *rest)

    @jax.custom_jvp
    def quicker(kernel: TableKernel, view: View, *rest: Any) -> Any:
        beyond = ~jnp.all((view[0] >= 0) & (view[0] < _MISSING))
        return lax.cond(any_lane(beyond), direct, listed, kernel, view, *rest)

    quicker.defjvp(lambda primals, tangents: jax.jvp(direct, primals, tangents))
    return quicker(kernel, view, *rest)
