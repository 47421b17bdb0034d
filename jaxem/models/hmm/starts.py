"""Chains to start from, and samples of large data for the search."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.arrays import Data
from jaxem.data.rows import Rows
from jaxem.data.sampling import draw
from jaxem.data.tiling import Tile
from jaxem.models.hmm.chain import ChainParams, stack
from jaxem.models.hmm.passes import Pass
from jaxem.models.hmm.sequences import Sequences, flatten, length_of, present
from jaxem.models.importance import combine, misfit, weighted_mean
from jaxem.models.labels import favourites
from jaxem.numerics.pytree import Tree
from jaxem.numerics.simplex import softmax
from jaxem.protocols.starts import Guide, Observations, Starts

WINDOW = 32
_NEARBY = 9  # steps
_HEDGE = 0.02


class ChainStarts(Starts):
    def guided(self, rows: Any, guide: Guide) -> Sequences:
        data, shape = rows.data(), (rows.size, rows.length)
        owner, held = guide.owner.reshape(shape), guide.held.reshape(shape)
        if self.model.holds("transition") and data.labels is None:
            one_way = jnp.all(jnp.tril(self.model.fixed["transition"], -1) == 0)
            ordered = in_order(
                owner, self.model.observations(rows).weights.reshape(shape), data.lengths, self.model.active
            )
            owner, held = jnp.where(one_way, ordered, owner), held | (one_way & held.any())
        weights = None if guide.weights is None else rows.tiled(guide.weights.reshape(shape))
        tiled = Guide(rows.tiled(owner), rows.tiled(held), jnp.tile(guide.closed, (len(rows.tiles.index), 1)), weights)
        return rows.replace(tiles=rows.tiles.replace(guide=tiled))

    def before_guide(self, params: Tree) -> Tree:
        return params.replace(mixing=hedged(self.model.mixer.log_probs(params.mixing), self.model.active, 0.0))

    def after_guide(self, params: Tree, rows: Rows, key: Array) -> Tree:
        # Where emissions overlap, a partition switches far more often than the chain does. So some starts are stickier.
        stay = jnp.where(jax.random.key_data(key)[-1] % 4 == 0, 0.8, 0).astype(rows.dtype)
        return params.replace(mixing=hedged(self.model.mixer.log_probs(params.mixing), self.model.active, stay))

    def in_context(self, rows: Any, misfit: Array) -> Array:
        real = self.model.observations(rows).weights.reshape(rows.size, -1) > 0
        return window_means(misfit.reshape(real.shape), real).reshape(-1)

    def assess(self, params: Tree, rows: Any) -> tuple[Array, Array]:
        chain = self.model.log_table(params, rows)

        def visit(tile: Tile) -> tuple[Array, Array, Array]:
            work = Pass(self.model, rows, tile)
            smoothed, log_prob = work.smooth(params, chain, precise=True)
            return work.log_densities(params), work.layout.join(smoothed.marginals), log_prob

        logits, marginals, log_prob = rows.map(visit)
        weights = self.model.observations(rows).weights.reshape(rows.size, -1)
        logits += jnp.log(_expected_states(marginals, jnp.exp(chain[1:]), weights))
        return jnp.sum(weights[:, 0] * log_prob) + self.model.smoothing(params, rows), flatten(logits).T

    def subsample(self, params: Tree, rows: Any, size: int, key: Array) -> Sequences:
        """Windows; or whole sequences, if they are short or fixed transitions may tie the states to the time."""
        observations, data = self.model.observations(rows), rows.data()
        logits = flatten(
            rows.map(lambda tile: Pass(self.model, rows.replace(small=True), tile).log_densities(params))
        ).T
        importance = step_importance(logits, observations, rows)
        windows = rows.length > 2 * WINDOW and not self.model.holds("transition")
        window = WINDOW if windows else rows.length
        # Neighbouring steps tell less than independent rows do, so the sample is larger.
        count = max(16, math.ceil(4 * size / window))
        sample = self.model.prepare(draw_windows(data, importance, window, count, key, rows.axis_name), rows.dtype)
        least = jnp.min(jnp.where(sample.tiles.weights > 0, sample.tiles.weights, jnp.inf))
        # On windows, `initial` learns how common each state is. Equal shares would tax a rare state in every window.
        return sample.replace(pseudo_count=0.1 * least, any_first=windows and self.model.holds("initial"))


def time_steps(data: Data) -> Observations:
    """The time steps, sequence by sequence. Padding has weight 0."""
    weights = jnp.where(present(data), data.weights[:, None], 0).reshape(-1)
    return Observations(flatten(data.x), weights, None if data.labels is None else favourites(flatten(data.labels)))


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


def _expected_states(marginals: Array, transition: Array, weights: Array) -> Array:
    """(n, t, k) the probability of each state given the step before, hedged with the states' overall shares."""
    shares = jnp.einsum("ntk,nt->k", marginals, weights / weights.sum())
    expected = jnp.concatenate([jnp.broadcast_to(shares, marginals[:, :1].shape), marginals[:, :-1] @ transition], 1)
    return 0.9 * expected + 0.1 * shares


def step_importance(logits: Array, observations: Observations, rows: Sequences) -> Array:
    """(u,) how much a sample favours each step, by its (k, u) log densities under a fit."""
    axis_name = rows.axis_name
    q, log_prob = softmax(logits)
    rare = (1 / (weighted_mean(q.T, observations, axis_name) + 1 / rows.count)) @ q
    return combine([rare, misfit(log_prob, observations, axis_name)], observations, axis_name)


def draw_windows(data: Data, importance: Array, window: int, size: int, key: Array, axis_name: Any) -> Data:
    """About `size` reweighted windows of the sequences, drawn by the mean `importance` of their steps."""
    n, count = len(data.lengths), math.ceil(length_of(data.x) / window)

    def cut(leaf: Array) -> Array:
        widths = [(0, 0), (0, -leaf.shape[1] % window)] + [(0, 0)] * (leaf.ndim - 2)
        return jnp.pad(leaf, widths).reshape(n * count, window, *leaf.shape[2:])

    lengths = jnp.clip(data.lengths[:, None] - window * jnp.arange(count, dtype=jnp.int32), 0, window).reshape(-1)
    weights = jnp.where(lengths > 0, jnp.repeat(data.weights, count), 0)
    x, labels = jax.tree.map(cut, (data.x, data.labels))
    total = cut(jnp.where(present(data), importance.reshape(n, -1), 0)).sum(1)
    mean = jnp.where(lengths > 0, total / jnp.maximum(lengths, 1).astype(total.dtype), 1)
    return draw(Data(x, weights, labels, lengths=lengths), mean, size, key, axis_name)
