"""Moving components from where they are least needed to where the fit is worst."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.fitting.starts import Space, pick


def repair(space: Space, logits: Array, flawed: Array, active: Array, moves: Array, daring: Array, key: Array) -> Array:
    """(u,) a component for each unit, after up to `moves` components have each left to split another.

    `daring` is the log-scale noise on both choices: 0 takes what looks best.
    """
    k, u = logits.shape
    noise = jax.random.uniform(key, (u + 2 * k + 2,), logits.dtype, minval=1e-6)
    jitter = noise[u:-2].reshape(2, k) ** -daring
    loss, heir = _need(logits, space.shares)
    loss = jnp.where(active, jnp.where(flawed, 0, jnp.maximum(loss, 1e-9) * jitter[0]), jnp.inf)
    # Of two components that stand in for each other, only one may leave.
    order = _rank(loss)
    may_leave = active & (flawed | (order < order[heir]))
    leaving = _rank(jnp.where(may_leave, loss, jnp.inf))
    leaves = may_leave & (leaving < jnp.minimum(moves, active.sum() // 2))

    remaining = jnp.where(leaves[:, None], -jnp.inf, logits)
    owner = jnp.argmax(remaining, 0).astype(jnp.int32)
    members = (owner == jnp.arange(k)[:, None]) * space.shares
    points = space.points[(noise[-1] < 0.5 * jnp.minimum(daring, 1)).astype(jnp.int32)]
    side, gain = _split(points, owner, members, noise[:u])
    # A cluster inside another has no side: part the rows that fit well from those that fit badly.
    fit = remaining.max(0)
    typical = jnp.sum(members * fit, 1) / members.sum(1)
    nested = noise[-2] < 0.25 * jnp.minimum(daring, 1)
    side, gain = jnp.where(nested, fit < typical[owner], side), jnp.where(nested, members.sum(1), gain)

    splitting = _rank(jnp.where(active & ~leaves, -gain * jitter[1], jnp.inf))
    takes = leaves[:, None] & (leaving[:, None] == splitting)
    partner = jnp.where(takes.any(0), jnp.argmax(takes, 0), jnp.arange(k)).astype(jnp.int32)
    return jnp.where(side, partner[owner], owner)


def _rank(values: Array) -> Array:
    """The position of each value in sorted order."""
    index = jnp.arange(len(values))
    return jnp.sum((values < values[:, None]) | ((values == values[:, None]) & (index < index[:, None])), 1)


def _need(logits: Array, shares: Array) -> tuple[Array, Array]:
    """For each component, the rise in F were it removed, and the one that would inherit most of its rows."""
    best = logits.max(0)
    owns = logits == best
    others = jnp.where(owns, -jnp.inf, logits)
    second = others.max(0)
    members = owns * shares
    loss = members @ jnp.minimum(best - second, 1e3)
    return loss, jnp.argmax(members @ (others == second).T.astype(shares.dtype), 1)


def _split(points: Array, owner: Array, members: Array, noise: Array) -> tuple[Array, Array]:
    """Two-means within every component at once: each unit's side, and roughly how far each split lowers F."""
    size = members.sum(1)

    def mean(values: Array, among: Array | float = 1.0) -> Array:
        """(p, k) means within each component."""
        weights = members * among
        return (values @ weights.T) / jnp.maximum(weights.sum(1), 1e-30)

    offsets = points - mean(points)[:, owner]
    variance = mean(offsets**2)
    offsets *= jnp.where(variance > 0, lax.rsqrt(variance), 0)[:, owner]
    seeds = offsets[:, pick(members * jnp.sum(offsets**2, 0), noise)]

    def refine(_: Array, carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        near, far, _, _ = carry
        along = jnp.sum((offsets - ((near + far) / 2)[:, owner]) * (far - near)[:, owner], 0)
        side = along > 0
        return mean(offsets, ~side), mean(offsets, side), side, along

    start = (-0.5 * seeds, seeds, jnp.zeros_like(owner, bool), jnp.zeros_like(noise))
    _, _, side, along = lax.fori_loop(0, 5, refine, start)
    powers = jnp.stack([jnp.ones_like(along), along, along**2])
    count, first, second = jnp.stack([powers * side, powers * ~side, powers], 1) @ members.T
    spread = jnp.maximum(second / count - (first / count) ** 2, 1e-4 * second[2] / count[2])
    part = count[:2] / size
    gain = 0.5 * jnp.log(spread[2]) - jnp.sum(part * (0.5 * jnp.log(spread[:2]) - jnp.log(part)), 0)
    # Halving a normal cluster scores -0.19 by this measure.
    return side, size * jnp.maximum(jnp.nan_to_num(gain, nan=-1) + 0.19, 0.01)
