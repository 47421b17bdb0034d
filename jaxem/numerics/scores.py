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

from jaxem.numerics.control import varying_like
from jaxem.numerics.linalg import diagonal, diagonal_matrix
from jaxem.numerics.metric import Information, flatten_blocks
from jaxem.numerics.pytree import Stats, Tree, zeros_like

MOST_COUPLED = 32  # larger blocks of scores are scaled entry by entry
_LEAST_PART = 160  # rows; a smaller part of a tile would save nothing
_CAUTION = 0.1  # more damping far from a maximum; the skew-normal in benchmarks/custom.py needs it
_DAMPING = 1e-4  # added to the correlations' diagonal, for parameters that do the same job


def score_sums(gradient: Tree, count: Array, x: Tree, scores_of: Callable[[Tree], tuple[Tree, Array, Array]]) -> Stats:
    """A tile's summed score, and an estimate of the sum of its squares, for b blocks of parameters.

    The rows' own scores cost far more than their sum, so they are taken on a part of the tile. More parts follow
    while that misrepresents the tile; and all do if a row without a finite score has spoilt the sum.

    Args:
        gradient: The summed score, as reverse mode finds it.
        count: (b,) the weight of each block in the tile.
        x: Whatever `scores_of` needs of the tile, rows last.
        scores_of: From some of those rows, the leaves (b, ..., t) of their scores; and (b, t) weights for the sum of
            the scores and for that of their squares.
    """
    score, size = flatten_blocks(gradient, len(count)), jax.tree.leaves(x)[0].shape[-1]
    parts = next(parts for parts in (8, 4, 2, 1) if parts == 1 or (size % parts == 0 and size >= parts * _LEAST_PART))
    sound, (held, weight, x) = jnp.isfinite(score).all(), lax.stop_gradient((score, count, x))

    @jax.jit
    def of_part(index: Array) -> Stats:
        rows = jax.tree.map(lambda leaf: leaf.reshape(*leaf.shape[:-1], -1, parts)[..., index], x)
        return _sums(*scores_of(rows))

    def scaled(sums: Stats) -> Array:
        ratio = weight / jnp.where(sums["count"] > 0, sums["count"], 1)
        return sums["squares"] * ratio.reshape(-1, *[1] * (sums["squares"].ndim - 1))

    def goes_on(carry: tuple[Array, Stats]) -> Array:
        index, sums = carry
        # By Cauchy and Schwarz the true squares are at least this, so a rare feature that matters is not missed.
        squares = scaled(sums) if sums["squares"].ndim == 2 else diagonal(scaled(sums))
        misses = (4 * squares * weight[:, None] < held**2).any(1) | (4 * parts * sums["count"] < weight)
        return (index < parts) & ((index == 0) | ~sound | jnp.any(misses & (weight > 1e-3 * weight.sum() / size)))

    def add(carry: tuple[Array, Stats]) -> tuple[Array, Stats]:
        return carry[0] + 1, jax.tree.map(jnp.add, carry[1], lax.stop_gradient(of_part(carry[0])))

    first = varying_like((jnp.int32(0), zeros_like(jax.eval_shape(of_part, jnp.int32(0)))), count)
    sums = lax.while_loop(goes_on, add, first)[1]
    return {"score": jnp.where(sound, score, sums["score"]), "squares": scaled(sums), "unusable": sums["unusable"]}


def _sums(scores: Tree, q: Array, weights: Array) -> Stats:
    # Without the barrier XLA computes the scores inside the concatenation, unvectorised and five times as slowly.
    leaves = lax.optimization_barrier(jax.tree.leaves(scores))
    flat = jnp.concatenate([leaf.reshape(len(q), -1, q.shape[1]) for leaf in leaves], 1)
    usable = jnp.isfinite(flat.sum(1))
    flat = jnp.where(usable[:, None], flat, 0)
    weighted = weights[:, None] * flat
    return {
        "score": jnp.sum(weighted if weights is q else q[:, None] * flat, -1),
        "squares": weighted @ flat.mT if flat.shape[1] <= MOST_COUPLED else jnp.sum(weighted * flat, -1),
        "count": q.sum(1),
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
    # The squares lack a term of the Hessian that grows with the gradient, and may be singular where it is not.
    own = (squares if squares.ndim == 2 else diagonal(squares)) * count[:, None]
    steepness = jnp.max(jnp.where(free & (own > 0), jnp.abs(score) * lax.rsqrt(own), 0), 1, keepdims=True)
    damping = _DAMPING + _CAUTION * lax.stop_gradient(jnp.minimum(steepness, 1))
    return Information.of(squares, score, count, free, damping).replace(custom=True)
