"""Chains to start from, and samples of large data for the search."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.assign import softmax
from jaxem.core.data import Data
from jaxem.core.latent import Units
from jaxem.core.sampling import draw
from jaxem.models.hmm.chain import ChainParams, stack
from jaxem.models.hmm.sequences import Sequences, flatten, length_of, present
from jaxem.models.interest import combine, misfit, weighted_mean
from jaxem.models.labels import favourites

WINDOW = 32
_NEARBY = 9  # steps
_HEDGE = 0.02


def units(data: Data) -> Units:
    """The time steps, sequence by sequence. Padding has weight 0."""
    weights = jnp.where(present(data), data.weights[:, None], 0).reshape(-1)
    return Units(flatten(data.x), weights, None if data.labels is None else favourites(flatten(data.labels)))


def hedged(log_probs: Array, active: Array, stay: Array | float) -> ChainParams:
    """A chain like this table of logs, with any first state and any move possible, and with a chance to `stay` added.

    EM could hardly revive a probability that starts at 0.
    """
    uniform = active.astype(log_probs.dtype) / active.sum(dtype=log_probs.dtype)
    moves = (1 - _HEDGE) * jnp.exp(log_probs[1:]) + _HEDGE * uniform[None]
    moves = (1 - stay) * moves + stay * jnp.eye(len(active), dtype=moves.dtype)
    return ChainParams(jnp.log(jnp.maximum(stack(uniform, moves), 1e-30)))


def in_order(owner: Array, weights: Array, lengths: Array, active: Array) -> Array:
    """An (n, t) partition for a left-to-right chain: its parts are numbered in the order of time.

    Parts that time does not tell apart, such as random ones, give way to equal stretches of time.
    """
    k, dtype = len(active), weights.dtype
    when = (jnp.arange(owner.shape[1], dtype=dtype)[None] + 0.5) / lengths[:, None].astype(dtype)
    members = jnp.where(owner[None] == jnp.arange(k, dtype=owner.dtype)[:, None, None], weights[None], 0)
    mass = members.sum((1, 2))
    typical = jnp.where(mass > 0, jnp.sum(members * when[None], (1, 2)) / jnp.where(mass > 0, mass, 1), 1)
    place = jnp.argsort(jnp.argsort(jnp.where(active, typical, 2))).astype(owner.dtype)
    stretch = jnp.minimum(when * active.sum(dtype=dtype), k - 1).astype(owner.dtype)
    explained = 12 * (mass @ (typical - 0.5) ** 2) / mass.sum()  # of the variance of `when`
    return jnp.where(explained < 0.1, stretch, place[owner])


def window_means(values: Array, real: Array) -> Array:
    """(n, t) means over the real steps nearby. A state may stand out only over time."""

    def total(cells: Array) -> Array:
        return lax.reduce_window(jnp.where(real, cells, 0), 0.0, lax.add, (1, _NEARBY), (1, 1), "SAME")

    return total(values) / jnp.maximum(total(jnp.ones_like(values)), 1)


def in_context(marginals: Array, transition: Array, weights: Array) -> Array:
    """(n, t, k) the probability of each state given the step before, hedged with the states' overall shares."""
    shares = jnp.einsum("ntk,nt->k", marginals, weights / weights.sum())
    expected = jnp.concatenate([jnp.broadcast_to(shares, marginals[:, :1].shape), marginals[:, :-1] @ transition], 1)
    return 0.9 * expected + 0.1 * shares


def step_interest(logits: Array, units: Units, rows: Sequences) -> Array:
    """(u,) how much a sample favours each step, by its (k, u) log densities under a fit."""
    axis_name = rows.axis_name
    q, log_prob = softmax(logits)
    rare = (1 / (weighted_mean(q.T, units, axis_name) + 1 / rows.count)) @ q
    return combine([rare, misfit(log_prob, units, axis_name)], units, axis_name)


def draw_windows(data: Data, interest: Array, window: int, size: int, key: Array, axis_name: Any) -> Data:
    """About `size` reweighted windows of the sequences, drawn by the mean `interest` of their steps."""
    n, count = len(data.lengths), math.ceil(length_of(data.x) / window)

    def cut(leaf: Array) -> Array:
        widths = [(0, 0), (0, -leaf.shape[1] % window)] + [(0, 0)] * (leaf.ndim - 2)
        return jnp.pad(leaf, widths).reshape(n * count, window, *leaf.shape[2:])

    lengths = jnp.clip(data.lengths[:, None] - window * jnp.arange(count, dtype=jnp.int32), 0, window).reshape(-1)
    weights = jnp.where(lengths > 0, jnp.repeat(data.weights, count), 0)
    x, labels = jax.tree.map(cut, (data.x, data.labels))
    total = cut(jnp.where(present(data), interest.reshape(n, -1), 0)).sum(1)
    mean = jnp.where(lengths > 0, total / jnp.maximum(lengths, 1).astype(total.dtype), 1)
    return draw(Data(x, weights, labels, lengths=lengths), mean, size, key, axis_name)
