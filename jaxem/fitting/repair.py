"""Moving components from where they are least needed to where the fit is worst."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.assign import arg_max, softmax
from jaxem.fitting.starts import Space

_SEEDS, _ROUNDS = 4, 3  # each component's split is tried from this many rows, for this many rounds each


def repair(space: Space, logits: Array, flawed: Array, active: Array, failures: Array, key: Array) -> Array:
    """(u,) a component for each unit, after some components have each left to split another.

    The more repairs have failed, the fewer components move and the more is left to chance.
    """
    k, u = logits.shape
    noise = jax.random.uniform(key, (u + 2 * k + 3,), logits.dtype, minval=1e-6)
    daring = jnp.minimum(failures / (2 + k / 8), min(2, 0.5 + 6 / k)).astype(logits.dtype)
    jitter = noise[u:-3].reshape(2, k) ** -daring
    leaves, leaving = _least_needed(logits, space.shares, flawed, active, jitter[0], failures)

    remaining = jnp.where(leaves[:, None], -jnp.inf, logits)
    owner, fit = arg_max(remaining), remaining.max(0)
    members = (owner == jnp.arange(k)[:, None]) * space.shares
    surprise = ((members @ fit) / members.sum(1))[owner] - fit
    points = space.points[(noise[-1] < 0.5 * jnp.minimum(daring, 1)).astype(jnp.int32)]
    side, gain = _split(points, owner, members, surprise, noise[:u])
    # A cluster inside another has no side: part the rows that fit well from those that fit badly.
    nested = noise[-2] < 0.25 * jnp.minimum(daring, 1)
    side, gain = jnp.where(nested, surprise > 0, side), jnp.where(nested, members.sum(1), gain)

    splitting = _rank(jnp.where(active & ~leaves, -gain * jitter[1], jnp.inf))
    takes = leaves[:, None] & (leaving[:, None] == splitting)
    partner = jnp.where(takes.any(0), arg_max(takes), jnp.arange(k, dtype=jnp.int32))
    # Some maxima differ from a better one only by a few rows. Shaking the partition finds those.
    shaken = jnp.where(noise[:u] < 0.3, (noise[:u] / 0.3 * active.sum()).astype(jnp.int32), arg_max(logits))
    return jnp.where(noise[-3] < 0.4 * (daring - 1), shaken, jnp.where(side, partner[owner], owner))


def _rank(values: Array) -> Array:
    """The position of each value in sorted order."""
    index = jnp.arange(len(values))
    return jnp.sum((values < values[:, None]) | ((values == values[:, None]) & (index < index[:, None])), 1)


def _least_needed(
    logits: Array, shares: Array, flawed: Array, active: Array, jitter: Array, failures: Array
) -> tuple[Array, Array]:
    """Which components leave, and the order of all by how little F would rise if they merged with a neighbour."""
    q = softmax(logits)[0]
    overlap = (q * shares) @ q.T
    size, confused = overlap.sum(1), jnp.where(jnp.eye(len(q), dtype=bool), 0, overlap)
    confusion = confused.sum(1) / jnp.maximum(size, 1e-30)
    # For two like normal clusters, the cost of merging falls about this fast as their rows get confused.
    loss = size * jnp.exp(-18 * confusion) * -jnp.log(jnp.clip(confusion, 1e-20, 0.5))
    loss = jnp.where(active, jnp.where(flawed, 0, loss * jitter), jnp.inf)
    # Of two components that stand in for each other, only one may leave.
    neighbour = arg_max(confused)
    may_leave = active & (flawed | (loss <= loss[neighbour]))
    order = _rank(jnp.where(may_leave, loss, jnp.inf))
    spare = jnp.sum(may_leave & (confusion > 0.12)) // (1 + failures % 3)
    moves = jnp.clip(jnp.maximum(spare, flawed.sum()), 1, active.sum() // 2)
    return may_leave & (order < moves), order


def _split(points: Array, owner: Array, members: Array, surprise: Array, noise: Array) -> tuple[Array, Array]:
    """Two-means within every component at once: each unit's side, and roughly how far each split lowers F."""
    size = members.sum(1)

    def sums(values: Array) -> Array:
        """(..., k) within each component."""
        return values @ members.T

    offsets = points - (sums(points) / size)[:, owner]
    variance = sums(offsets**2) / size
    offsets *= jnp.where(variance > 0, lax.rsqrt(variance), 0)[:, owner]

    def attempt(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        side, best_side, best_gain = carry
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
        return side, jnp.where(better[owner], side, best_side), jnp.where(better, gain, best_gain)

    nobody = jnp.zeros_like(owner, bool)
    _, side, gain = lax.fori_loop(0, _SEEDS * _ROUNDS, attempt, (nobody, nobody, jnp.full_like(size, -jnp.inf)))
    return side, jnp.maximum(gain, 0.003 * size)


def _bimodality(moments: Array) -> Array:
    """The gain per row of two normal densities over one, for centred values cut in two.

    `moments` are the far side's share, sum and sum of squares, and the variance of all.
    """
    part, first, second, variance = moments
    parts, seconds = jnp.stack([part, 1 - part]), jnp.stack([second, variance - second])
    spreads = jnp.maximum((seconds / parts - (first / parts) ** 2) / variance, 1e-3)
    # With the whole entropy of the cut, a single normal cluster would score below 0; with 0.73 of it, about 0.
    return jnp.sum(parts * (0.73 * jnp.log(parts) - 0.5 * jnp.log(spreads)), 0)
