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
from jaxem.models.hmm.chain import Chain, ChainParams, stack
from jaxem.models.hmm.packing import Steps, step_weights, steps_of
from jaxem.models.hmm.passes import Pass
from jaxem.models.hmm.sequences import Sequences, flatten, length_of
from jaxem.models.importance import combine, misfit, weighted_mean
from jaxem.models.labels import favourites
from jaxem.numerics.pytree import Tree, zeros_like
from jaxem.numerics.simplex import softmax
from jaxem.protocols.starts import Guide, Observations, Starts

WINDOW = 32
_NEARBY = 9  # steps
_HEDGE = 0.02
_LABELS_FIRST = 1e3  # the weight of known states in a grouping, against distances of about 1


class ChainStarts(Starts):
    def _connected(self, rows: Sequences) -> Sequences:
        return rows.replace(connected=not (self.model.holds("initial") or self.model.holds("transition")))

    def guided(self, rows: Any, guide: Guide) -> Sequences:
        model, data, shape = self.model, rows.data(), (rows.size, rows.length)
        owner, held = guide.owner.reshape(shape), guide.held.reshape(shape)
        if model.m > 1:
            owner, held = grouped(owner, data, model.k, model.m), held | held.any()
        if model.holds("transition") and data.labels is None:
            one_way = jnp.all(jnp.tril(model.fixed["transition"], -1) == 0)
            owner = jnp.where(one_way, in_order(owner, data, model.active, model.m), owner)
            held |= one_way & held.any()
        weights = None if guide.weights is None else rows.tiled(guide.weights.reshape(shape))
        tiled = Guide(rows.tiled(owner), rows.tiled(held), jnp.tile(guide.closed, (len(rows.tiles.index), 1)), weights)
        return self._connected(rows.replace(tiles=rows.tiles.replace(guide=tiled)))

    def before_guide(self, params: Tree) -> Tree:
        if self.model.gate is not None:
            return params.replace(mixing=params.mixing.replace(first=zeros_like(params.mixing.first)))
        return params.replace(mixing=hedged(self.model.mixer, params.mixing, 0.0))

    def after_guide(self, params: Tree, rows: Rows, key: Array) -> Tree:
        if self.model.gate is not None:  # a partition may separate the moves perfectly, and leave the gate saturated
            return params.replace(mixing=self.model.blank(rows, key).mixing)
        # Where emissions overlap, a partition switches far more often than the chain does. So some starts are stickier.
        stay = jnp.where(jax.random.key_data(key)[-1] % 4 == 0, 0.8, 0).astype(rows.dtype)
        return params.replace(mixing=hedged(self.model.mixer, params.mixing, stay))

    def in_context(self, rows: Rows, misfit: Array) -> Array:
        real = step_weights(rows.data()) > 0
        return window_means(misfit.reshape(real.shape), real).reshape(-1)

    def assess(self, params: Tree, rows: Any) -> tuple[Array, Array]:
        model, rows = self.model, self._connected(rows)

        def visit(tile: Tile) -> tuple[Array, Array, Array]:
            work = Pass(model, rows, tile)
            smoothed = work.smooth(params, precise=True)
            total = work.layout.total(work.weights * smoothed.evidence)
            return work.log_joint(params), work.layout.join(jnp.nan_to_num(smoothed.marginals)), total

        logits, marginals, totals = rows.map(visit)
        expected = _expected_states(marginals, jnp.exp(model.log_table(params, rows)[1:]), step_weights(rows.data()))
        logits += jnp.repeat(jnp.log(expected), model.m, 2)
        return totals.sum() + model.smoothing(params, rows), flatten(logits).T

    def subsample(self, params: Tree, rows: Any, size: int, key: Array) -> Sequences:
        """Windows; or whole sequences, if they are short or fixed transitions may tie the states to the time."""
        model, data = self.model, rows.data()
        logits = flatten(rows.map(lambda tile: Pass(model, rows.replace(small=True), tile).log_joint(params))).T
        importance = step_importance(logits, time_steps(data), rows)
        windows = rows.length > 2 * WINDOW and not model.holds("transition")
        window = WINDOW if windows else rows.length
        # Neighbouring steps tell less than independent rows do, so the sample is larger.
        count = max(16, math.ceil(4 * size / window))
        sample = model.prepare(draw_windows(data, importance, window, count, key, rows.axis_name), rows.dtype)
        weights = step_weights(sample.data())
        pseudo_count = 0.1 * jnp.min(jnp.where(weights > 0, weights, jnp.inf)) if model.gate is None else None
        # On windows, `initial` learns how common each state is. Equal shares would tax a rare state in every window.
        return sample.replace(pseudo_count=pseudo_count, any_first=windows and model.holds("initial"))


def time_steps(data: Data) -> Observations:
    """The time steps, sequence by sequence. Padding has weight 0."""
    labels = None if data.labels is None else favourites(flatten(data.labels))
    return Observations(flatten(data.x), step_weights(data).reshape(-1), labels)


def grouped(owner: Array, data: Data, k: int, m: int) -> Array:
    """An (n, t) partition into k m parts, renumbered so that each m in a row make a state.

    The components of one state are followed and preceded by the same parts, however far apart they lie. So parts are
    exchanged between the states for as long as that brings like profiles together. Known states come first.
    """
    weights, slots = step_weights(data), jnp.arange(k * m, dtype=owner.dtype)
    weights /= weights.sum()
    members = (owner[..., None] == slots).astype(weights.dtype)
    moves = jnp.where(steps_of(data).position > 0, weights, 0)[:, 1:, None] * members[:, 1:]
    moves = flatten(members[:, :-1]).T @ flatten(moves)
    mass = jnp.maximum(moves.sum(0) + moves.sum(1), 1e-12)
    profiles = jnp.concatenate([moves / jnp.sqrt(mass), moves.T / jnp.sqrt(mass)], 1) / mass[:, None]
    # Ward's distance, by which a rare part with a noisy profile may go anywhere.
    distance = jnp.sum((profiles[:, None] - profiles) ** 2, 2) / (1 / mass[:, None] + 1 / mass)
    against = jnp.zeros((k * m, k), weights.dtype)
    if data.labels is not None:
        known = jax.nn.one_hot(favourites(flatten(data.labels)), k, dtype=weights.dtype) * weights.reshape(-1, 1)
        against = -_LABELS_FIRST * (flatten(members).T @ known) / jnp.maximum(known.sum(), 1e-30)

    def exchange(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        slot, count, _ = loop
        state = slot // m
        cost = (distance @ jax.nn.one_hot(state, k, dtype=distance.dtype) + against)[:, state]
        change = cost - jnp.diagonal(cost)[:, None]
        change = jnp.where(state[:, None] == state, 0, change + change.T - 2 * distance)
        (a, b), helps = jnp.divmod(change.argmin(), k * m), change.min() < 0
        exchanged = jnp.where(slots == a, slot[b], jnp.where(slots == b, slot[a], slot))
        return jnp.where(helps, exchanged, slot), count + 1, helps

    first = slots, jnp.int32(0), jnp.array(True)
    return lax.while_loop(lambda loop: loop[2] & (loop[1] < 2 * k * m), exchange, first)[0][owner]


def hedged(chain: Chain, params: ChainParams, stay: Array | float) -> ChainParams:
    """Parameters like these, with any first state and any move possible, and with a chance to `stay` added.

    EM could hardly revive a probability that starts at 0.
    """
    active, log_probs = chain.active, chain.log_probs(params)
    uniform = active.astype(log_probs.dtype) / active.sum(dtype=log_probs.dtype)
    moves = (1 - _HEDGE) * jnp.exp(log_probs[1:]) + _HEDGE * uniform[None]
    moves = (1 - stay) * moves + stay * jnp.eye(len(active), dtype=moves.dtype)
    return ChainParams(jnp.log(jnp.maximum(stack(uniform, moves), 1e-30)))


def in_order(owner: Array, data: Data, active: Array, m: int) -> Array:
    """An (n, t) partition for a left-to-right chain: its parts are numbered in the order of time.

    Parts that time does not tell apart, such as random ones, give way to equal stretches of time for the
    states. They then only divide each state among its m components.
    """
    weights, steps = step_weights(data), steps_of(data)
    k, dtype = len(active), weights.dtype
    when = (steps.position.astype(dtype) + 0.5) / jnp.maximum(steps.position + steps.remaining, 1).astype(dtype)
    members = jnp.where(owner[None] == jnp.arange(k, dtype=owner.dtype)[:, None, None], weights[None], 0)
    mass = members.sum((1, 2))
    typical = jnp.where(mass > 0, jnp.sum(members * when[None], (1, 2)) / jnp.where(mass > 0, mass, 1), 1)
    place = jnp.argsort(jnp.argsort(jnp.where(active, typical, 2))).astype(owner.dtype)
    stretch = m * jnp.minimum(when * active.sum(dtype=dtype) / m, k // m - 1).astype(owner.dtype) + owner % m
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
    n, count = len(data.weights), math.ceil(length_of(data.x) / window)

    def cut(leaf: Array, mode: str = "constant") -> Array:
        widths = [(0, 0), (0, -leaf.shape[1] % window)] + [(0, 0)] * (leaf.ndim - 2)
        return jnp.pad(leaf, widths, mode).reshape(n * count, window, *leaf.shape[2:])

    real = cut(steps_of(data).remaining > 0)
    lengths = real.sum(1, dtype=jnp.int32)
    weights = jnp.where(lengths > 0, jnp.repeat(data.weights, count), 0)
    total = jnp.where(real, cut(importance.reshape(n, -1)), 0).sum(1)
    mean = jnp.where(lengths > 0, total / jnp.maximum(lengths, 1).astype(total.dtype), 1)
    x, labels, gate = jax.tree.map(lambda leaf: cut(leaf, "edge"), (data.x, data.labels, data.gate))
    own = jax.tree.map(cut, data.lengths) if isinstance(data.lengths, Steps) else lengths
    return draw(Data(x, weights, labels, gate, own), mean, size, key, axis_name)
