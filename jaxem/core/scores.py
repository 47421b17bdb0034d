"""The information about a user's own parameters, from the spread of the rows' scores.

That is the estimate of Berndt, Hall, Hall and Hausman (1974). It needs first derivatives only, and it has the units
of the Hessian, so a step that is scaled by it does not depend on the units of the data.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.chart import Information, flatten_blocks
from jaxem.core.kernel import Stats
from jaxem.core.linalg import diagonal_matrix
from jaxem.core.pytree import Tree
from jaxem.core.shards import varying_axes

MOST_COUPLED = 32  # larger blocks of scores are scaled entry by entry
_DAMPING = 1e-4  # added to the correlations' diagonal, for parameters that do the same job


def varying_like(params: Tree, rows: Array) -> Tree:
    """Inside `shard_map`, parameters that vary as the rows do, so that a gradient is not summed over the shards."""

    def vary(leaf: Array) -> Array:
        axes = tuple(varying_axes(rows) - varying_axes(leaf))
        return lax.pcast(leaf, axes, to="varying") if axes else leaf

    return jax.tree.map(vary, params)


def score_sums(scores: Tree, q: Array, weights: Array) -> Stats:
    """From leaves (b, ..., t): the sum of the scores under (b, t) q, and of their squares under `weights`."""
    # Without the barrier XLA computes the scores inside the concatenation, unvectorised and five times as slowly.
    leaves = lax.optimization_barrier(jax.tree.leaves(scores))
    flat = jnp.concatenate([leaf.reshape(len(q), -1, q.shape[1]) for leaf in leaves], 1)
    usable = jnp.isfinite(flat.sum(1))
    flat = jnp.where(usable[:, None], flat, 0)
    weighted = weights[:, None] * flat
    return {
        "score": jnp.sum(weighted if weights is q else q[:, None] * flat, -1),
        "squares": weighted @ flat.mT if flat.shape[1] <= MOST_COUPLED else jnp.sum(weighted * flat, -1),
        "unusable": jnp.sum(jnp.where(usable, 0, q), -1),
    }


def score_information(
    about: Tree, stats: Stats, count: Array, log_prior: Callable[[Tree], Array] | None, free: Any = True
) -> Information:
    """The information of each block, with that of a prior whose total log density is `log_prior`."""
    # Where most rows have no score it is NaN, so that a broken gradient does not pass for a maximum.
    broken = stats["unusable"] > count / 2 + 1e-6 * count.sum()
    score, squares = jnp.where(broken[:, None], jnp.nan, stats["score"]), stats["squares"]
    if log_prior is not None:
        # This product is the diagonal of the Hessian if the prior is a sum over the entries, as most are.
        both = jax.jvp(jax.grad(log_prior), (about,), (jax.tree.map(jnp.ones_like, about),))
        slope, bend = (jnp.where(count[:, None] > 0, flatten_blocks(part, len(count)), 0) for part in both)
        bend = jnp.abs(jnp.nan_to_num(bend))
        score, squares = score + slope, squares + (bend if squares.ndim == 2 else diagonal_matrix(bend))
    if squares.ndim == 2:
        # An entry that hardly matters here, such as the weight of a saturated unit, would get huge steps.
        sizes = [leaf.size // len(count) for leaf in jax.tree.leaves(about)]
        parts = jnp.split(squares, np.cumsum(sizes[:-1], dtype=int), axis=1)
        squares = jnp.concatenate([jnp.maximum(part, 1e-3 * part.mean(1, keepdims=True)) for part in parts], 1)
    return Information.of(squares, score, count, free, _DAMPING).replace(custom=True)
