"""Chains to start from, and samples of large data for the search."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.assign import softmax
from jaxem.core.data import Data
from jaxem.core.family import Family
from jaxem.core.latent import Units
from jaxem.core.preparation import as_rows
from jaxem.core.sampling import draw
from jaxem.core.tiling import Use
from jaxem.models.hmm.chain import ChainParams, stack
from jaxem.models.hmm.sequences import Sequences, flatten, length_of, present
from jaxem.models.interest import combine, misfit, remoteness, weighted_mean
from jaxem.models.labels import favourites

WINDOW = 32


def units(data: Data) -> Units:
    """The time steps, sequence by sequence. Padding has weight 0."""
    weights = jnp.where(present(data), data.weights[:, None], 0).reshape(-1)
    return Units(flatten(data.x), weights, None if data.labels is None else favourites(flatten(data.labels)))


def start_chain(q: Array, weights: Array, active: Array, key: Array) -> ChainParams:
    """Transitions counted from (k, n, t) responsibilities with (n, t) weights, so sticky or not as the data are.

    Where emissions overlap, a partition switches far more often than the chain does. So some starts are stickier.
    """
    k, dtype = len(q), q.dtype
    uniform = active.astype(dtype) / active.sum().astype(dtype)
    counts = (q[:, :, :-1] * weights[:, 1:]).reshape(k, -1) @ q[:, :, 1:].reshape(k, -1).T
    counts += weights.max() * uniform  # EM could hardly revive a probability that starts at 0
    stay = jnp.where(jax.random.uniform(key) < 0.25, 0.8, 0).astype(dtype)
    transition = (1 - stay) * counts / counts.sum(1, keepdims=True) + stay * jnp.eye(k, dtype=dtype)
    return ChainParams(jnp.log(jnp.maximum(stack(uniform, transition), 1e-30)))


def in_order(q: Array, weights: Array, lengths: Array, active: Array, key: Array) -> Array:
    """A partition for a left-to-right chain: this one's parts in the order of time, or equal stretches of time."""
    k = len(q)
    when = (jnp.arange(q.shape[2], dtype=q.dtype) + 0.5) / lengths[:, None].astype(q.dtype)
    mass = jnp.sum(q * weights, (1, 2))
    typical = jnp.where(mass > 0, jnp.sum(q * weights * when, (1, 2)) / jnp.where(mass > 0, mass, 1), 1)
    stretches = (when * active.sum().astype(q.dtype)).astype(jnp.int32) == jnp.arange(k)[:, None, None]
    ordered = q[jnp.argsort(jnp.where(active, typical, 2))]
    return jnp.where(jax.random.uniform(key) < 0.3, stretches.astype(q.dtype), ordered)


def in_context(marginals: Array, transition: Array, weights: Array) -> Array:
    """(n, t, k) the probability of each state given the step before, hedged with the states' overall shares."""
    shares = jnp.einsum("ntk,nt->k", marginals, weights / weights.sum())
    expected = jnp.concatenate([jnp.broadcast_to(shares, marginals[:, :1].shape), marginals[:, :-1] @ transition], 1)
    return 0.9 * expected + 0.1 * shares


def step_interest(family: Family, logits: Array | None, units: Units, rows: Sequences) -> Array:
    """(u,) how much a sample favours each step: if it lies far out, or by its (k, u) log densities under a fit."""
    axis_name = rows.axis_name
    if logits is None:
        width = jax.eval_shape(family.points, units.x).shape[1]
        flat = Data(units.x, units.weights)
        steps = as_rows(flat, rows.dtype, axis_name, lambda _: {}, lambda data: data, width, None, Use.ONCE)
        return combine([remoteness(family, steps)], units, axis_name)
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
