"""Moving components from where they are least needed to where the fit is worst."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.assign import arg_max, softmax
from jaxem.core.pytree import Node, select
from jaxem.fitting.probe import Trials
from jaxem.fitting.starts import Space

_SEEDS, _ROUNDS = 4, 3  # each component's split is tried from this many rows, for this many rounds each


class Fit(Node):
    """What a repair needs to know of a fit.

    Attributes:
        logits: (k, u) log p(x, z) of each unit.
        flawed: (k,) which components are spurious.
        optimism: (k,) by how much each component flatters F, if the units are a sample.
    """

    logits: Array
    flawed: Array
    optimism: Array


def repair(space: Space, fit: Fit, active: Array, failures: Array, noise: Array) -> Array:
    """(k, u) responsibilities, after some components have each left to split another, as rules of thumb suggest.

    The more repairs have failed, the fewer components move and the more is left to chance.
    """
    logits, (k, u) = fit.logits, fit.logits.shape
    index = jnp.arange(k, dtype=jnp.int32)
    daring = jnp.minimum(failures / (2 + k / 8), min(2, 0.5 + 6 / k)).astype(logits.dtype)
    jitter = noise[u : u + 2 * k].reshape(2, k) ** -daring
    leaves, leaving = _least_needed(fit, space.shares, active, jitter[0], failures)

    remaining = jnp.where(leaves[:, None], -jnp.inf, logits)
    # A component that has taken in the rows of another will often split into the same two again.
    owner, members, surprise = _members(jnp.where((failures % 2 == 0) & ~fit.flawed[:, None], logits, remaining), space)
    points = space.points[(noise[-1] < 0.5 * jnp.minimum(daring, 1)).astype(jnp.int32)]
    side, gain, _ = _split(points, owner, members, surprise, noise[:u])
    # A cluster inside another has no side: part the rows that fit well from those that fit badly.
    nested = noise[-2] < 0.25 * jnp.minimum(daring, 1)
    side, gain = jnp.where(nested, surprise > 0, side), jnp.where(nested, members.sum(1), gain)

    partner = _partners(leaves, leaving, jnp.where(active & ~leaves, gain * jitter[1], -jnp.inf))
    # Some maxima differ from a better one only by a few rows. Shaking the partition finds those.
    shaken = jnp.where(noise[:u] < 0.3, (noise[:u] / 0.3 * active.sum()).astype(jnp.int32), arg_max(logits))
    shakes = noise[-3] < 0.4 * (daring - 1)
    # Elsewhere q stays soft, so that the components that take no part stay at their maximum.
    moved = shakes | (side & (partner[owner] != owner))
    q = jnp.where(moved, index[:, None] == jnp.where(shakes, shaken, partner[owner]), softmax(remaining)[0])
    return q * active[:, None]


def measured_repair(
    probe: Callable[..., Trials], space: Space, fit: Fit, active: Array, failures: Array, noise: Array
) -> Array:
    """`repair` by the moves that trials show to pay. Among many components, rules of thumb seldom pick those."""

    def melt() -> Array:
        """A small component fits its own rows so well that EM never trades one. Tempering frees them."""
        return fit.logits * jnp.array([0.5, 0.3, 0.7], noise.dtype)[failures // 8 % 3]

    logits = lax.cond(failures % 8 == 5, melt, lambda: _best_moves(probe, space, fit, active, failures, noise))
    return softmax(jnp.maximum(jnp.nan_to_num(logits, nan=-jnp.inf), -1e30))[0] * active[:, None]


def _best_moves(
    probe: Callable[..., Trials], space: Space, fit: Fit, active: Array, failures: Array, noise: Array
) -> Array:
    """(k, u) logits after some components have each left to take the second half of another."""
    logits, (k, u) = fit.logits, fit.logits.shape
    owner, members, surprise = _members(logits, space)
    side, _, cap = _split(space.points[failures % 2], owner, members, surprise, noise[:u])
    # A small cluster in the skirts of a large one starts best from the rows that fit worst.
    spread, kind = jnp.sqrt((members @ surprise**2) / members.sum(1))[owner], noise[u : u + k][owner]
    side = jnp.where(kind < 0.55, jnp.where(kind < 0.35, side, cap), surprise > 5.5 * (kind - 0.55) * spread)
    chance, regroup = noise[u + k : u + 2 * k], failures % 4 == 3
    sizes, confused = _confusion(logits, space.shares)
    neighbour = arg_max(confused)
    side ^= regroup & (chance < 0.5)[owner]
    trials = probe(sizes, jnp.where(side, owner, -1), neighbour, regroup)

    partner = lax.cond(
        regroup,
        lambda: _regroupings(jnp.where(active & active[neighbour], trials.gain, 0), neighbour),
        lambda: _trades(trials, fit, active, neighbour, failures, chance),
    )
    splits = partner != jnp.arange(k)
    takes = splits[:, None] & (partner[:, None] == jnp.arange(k))
    stayed = jnp.where(splits[:, None], trials.halves[0], logits)
    return jnp.where(takes.any(0)[:, None], trials.halves[1][arg_max(takes)], stayed)


def _trades(trials: Trials, fit: Fit, active: Array, neighbour: Array, failures: Array, chance: Array) -> Array:
    """`_partners` that pair the splits that gain most with the merges that lose least."""
    gain = jnp.where(active & ~fit.flawed, trials.gain - fit.optimism, -jnp.inf)
    loss = jnp.where(fit.flawed, -jnp.inf, trials.loss - fit.optimism)
    # Trials overstate a loss, since the other components would adapt too. So one move is made even if none pays.
    hopeless = (failures > 0) & (gain.max() < jnp.where(active, loss, jnp.inf).min())
    loss *= jnp.where(hopeless & (loss > 0), 0.3 + chance, 1)
    may_leave, order = _order_of_leaving(loss, fit.flawed, active, neighbour)
    pays = (order[:, None] == _rank(-gain)) & (gain > loss[:, None]) & may_leave[:, None]
    leaves = may_leave & (order < jnp.clip(pays.sum() // (1 + failures), 1, active.sum() // 2))
    heirs = jnp.any((leaves & ~fit.flawed)[:, None] & (neighbour[:, None] == jnp.arange(len(gain))), 0)
    return _partners(leaves, order, jnp.where(leaves, -jnp.inf, jnp.where(heirs, jnp.minimum(gain, 0), gain)))


def _regroupings(gain: Array, neighbour: Array) -> Array:
    """`_partners` for the neighbours that gain by sharing their rows anew. A component joins only its best pair."""
    index, order = jnp.arange(len(gain), dtype=jnp.int32), _rank(-gain)
    pairs = jnp.stack([index, neighbour])
    beaten = jnp.any((pairs[:, None, :, None] == pairs[:, None]) & (order < order[:, None]), (0, 1, 3))
    return jnp.where((gain > 0) & ~beaten, neighbour, index)


def _members(logits: Array, space: Space) -> tuple[Array, Array, Array]:
    """Each unit's most probable component; the (k, u) shares that those own; and how much worse than usual it fits."""
    owner, density = arg_max(logits), logits.max(0)
    members = (owner == jnp.arange(len(logits))[:, None]) * space.shares
    return owner, members, ((members @ density) / members.sum(1))[owner] - density


def _partners(leaves: Array, order: Array, gain: Array) -> Array:
    """(k,) for each component the one that comes to split it, or else itself. The first to leave gets the most gain."""
    takes = leaves[:, None] & (order[:, None] == _rank(-jnp.where(jnp.isnan(gain), 0, gain)))
    return jnp.where(takes.any(0), arg_max(takes), jnp.arange(len(gain), dtype=jnp.int32))


def _rank(values: Array) -> Array:
    """The position of each value in sorted order."""
    index = jnp.arange(len(values))
    return jnp.sum((values < values[:, None]) | ((values == values[:, None]) & (index < index[:, None])), 1)


def _confusion(logits: Array, shares: Array) -> tuple[Array, Array]:
    """Each component's share, and the (k, k) parts of it that might as well belong to each other one."""
    q = softmax(logits)[0]
    overlap = (q * shares) @ q.T
    return overlap.sum(1), jnp.where(jnp.eye(len(q), dtype=bool), -1e-30, overlap)


def _order_of_leaving(loss: Array, flawed: Array, active: Array, neighbour: Array) -> tuple[Array, Array]:
    """Which components may leave, and their order by loss. Of two that stand in for each other, only one may."""
    order = _rank(jnp.where(active, loss, jnp.inf))
    may_leave = active & (flawed | (order < order[neighbour]))
    return may_leave, _rank(jnp.where(may_leave, order, len(order)))


def _least_needed(fit: Fit, shares: Array, active: Array, jitter: Array, failures: Array) -> tuple[Array, Array]:
    """Which components leave, and the order of all by how little F would rise if they merged with a neighbour."""
    size, confused = _confusion(fit.logits, shares)
    confusion = confused.sum(1) / jnp.maximum(size, 1e-30)
    # For two like normal clusters, the cost of merging falls about this fast as their rows get confused.
    loss = size * jnp.exp(-18 * jnp.maximum(confusion, 0)) * -jnp.log(jnp.clip(confusion, 1e-20, 0.5))
    may_leave, order = _order_of_leaving(jnp.where(fit.flawed, 0, loss * jitter), fit.flawed, active, arg_max(confused))
    spare = jnp.sum(may_leave & (confusion > 0.12)) // (1 + failures % 3)
    moves = jnp.clip(jnp.maximum(spare, fit.flawed.sum()), 1, active.sum() // 2)
    return may_leave & (order < moves), order


def _split(points: Array, owner: Array, members: Array, surprise: Array, noise: Array) -> tuple[Array, Array, Array]:
    """Two-means within every component at once.

    Returns each unit's side; roughly how far each split lowers F; and the units around one surprising seed of each.
    """
    size = members.sum(1)

    def sums(values: Array) -> Array:
        """(..., k) within each component."""
        return values @ members.T

    offsets = points - (sums(points) / size)[:, owner]
    variance = sums(offsets**2) / size
    offsets *= jnp.where(variance > 0, lax.rsqrt(variance), 0)[:, owner]

    def attempt(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        side, best_side, best_gain, cap = carry
        # Later seeds are ever more surprising rows, which may belong to a small cluster. The race of
        # exponential clocks draws one for each component.
        turn = index // _ROUNDS
        clocks = (jnp.maximum(surprise, 0) + 0.5) ** (1.0 + 2 * turn) / -jnp.log((noise * 7.0**turn) % 1)
        clocks = members * jnp.minimum(clocks, 1e30)
        far = jnp.where(index % _ROUNDS == 0, jnp.any((clocks == clocks.max(1, keepdims=True)) & (clocks > 0), 0), side)
        part = sums(far) / size
        centre = sums(offsets * far) / (part * size)
        middle = jnp.sum(centre**2, 0) * (0.5 - part) / (1 - part)
        along = jnp.sum(offsets * centre[:, owner], 0)
        side = along > middle[owner]
        gain = size * _bimodality(sums(jnp.stack([side, side * along, side * along**2, along**2])) / size)
        better = gain > best_gain
        cap = select(index == (_SEEDS - 1) * _ROUNDS, side, cap)
        return side, jnp.where(better[owner], side, best_side), jnp.where(better, gain, best_gain), cap

    nobody = jnp.zeros_like(owner, bool)
    start = nobody, nobody, jnp.full_like(size, -jnp.inf), nobody
    _, side, gain, cap = lax.fori_loop(0, _SEEDS * _ROUNDS, attempt, start)
    return side, jnp.maximum(gain, 0.003 * size), cap


def _bimodality(moments: Array) -> Array:
    """The gain per row of two normal densities over one, for centred values cut in two.

    `moments` are the far side's share, sum and sum of squares, and the variance of all.
    """
    part, first, second, variance = moments
    parts, seconds = jnp.stack([part, 1 - part]), jnp.stack([second, variance - second])
    spreads = jnp.maximum((seconds / parts - (first / parts) ** 2) / variance, 1e-3)
    # With the whole entropy of the cut, a single normal cluster would score below 0; with 0.73 of it, about 0.
    return jnp.sum(parts * (0.73 * jnp.log(parts) - 0.5 * jnp.log(spreads)), 0)
