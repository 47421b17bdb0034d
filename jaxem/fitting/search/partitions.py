"""Partitions of the rows to start from. One procedure makes them all: empty some components, and seed them anew."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.rows import Rows
from jaxem.fitting.search import settings
from jaxem.fitting.search.settings import Move
from jaxem.numerics.control import array_module, compiled
from jaxem.numerics.linalg import invert_lower, matmul
from jaxem.numerics.pytree import Node, static
from jaxem.numerics.simplex import arg_max
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.starts import Guide


class Space(Node):
    """The observations as points.

    Attributes:
        points: (p, u) standardised: (x − centre) / scale.
        shares: (u,) weights that sum to 1.
        labels: (u,) known components with -1 for unknown, or None.
        seed_rows: How many random rows start a component that need not be a cluster of points, or None.
    """

    points: Array
    centre: Array
    scale: Array
    whitening: Array | None
    shares: Array
    labels: Array | None
    seed_rows: int | None = static()

    def seen_in(self, geometry: Any) -> Array:
        """(p, u) the points in a `Move.geometry`."""
        stretch = jnp.where(geometry == 2, self.scale / self.scale.max(), 1)
        if self.whitening is None:
            return stretch[:, None] * self.points
        return matmul(jnp.where(geometry == 1, self.whitening, jnp.diag(stretch)), self.points)


@compiled()
def space_of(model: ComponentModel, rows: Rows) -> Space:
    observations = lax.stop_gradient(model.observations(rows))
    shares, points = (
        observations.weights / observations.weights.sum(),
        model.family.points(observations.x).T.astype(rows.dtype),
    )
    known = ~jnp.isnan(points)
    first = jnp.where(known[:, 0], points[:, 0], 0)
    points = jnp.where(known, points - first[:, None], 0)  # makes a constant column exactly 0
    mean = (points @ shares) / jnp.maximum(known.astype(shares.dtype) @ shares, 1e-30)
    points = jnp.where(known, points - mean[:, None], 0)
    scale = jnp.sqrt(jnp.maximum(points**2 @ shares, jnp.finfo(shares.dtype).tiny))
    points, whitening = points / scale[:, None], None
    if len(points) <= settings.MOST_WHITENED:
        correlation = (shares[None] * points) @ points.T + 1e-5 * np.eye(len(points), dtype=shares.dtype)
        whitening = jnp.nan_to_num(invert_lower(lax.linalg.cholesky(correlation, symmetrize_input=False)))
    return Space(
        points, first + mean, scale, whitening, shares, observations.labels, model.family.seed_rows(observations.x)
    )


def uniform(seed: Any, stream: Any, size: int) -> Any:
    """(size,) numbers in (0, 1) for a (1,) uint32 seed, the same in NumPy and in JAX.

    They are hashes of their positions (the finaliser of MurmurHash3), which fuse into the kernel that reads them. Each
    use of `jax.random` would compile a dozen kernels of its own.
    """
    xp = array_module(seed, stream)
    bits = scramble(scramble(seed, stream), xp.arange(size, dtype=np.uint32))
    return ((bits >> np.uint32(9)).astype(np.float32) + np.float32(0.5)) * np.float32(2**-23)


def scramble(seed: Any, number: Any) -> Any:
    """A new seed for each number."""
    bits = seed ^ ((array_module(seed, number).atleast_1d(number).astype(np.uint32) + 1) * np.uint32(0x9E3779B9))
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(factor)
    return bits ^ (bits >> np.uint32(16))


class Repair(Node):
    """What a partition keeps of a fit.

    Attributes:
        owner: (u,) each observation's most probable component.
        misfit: (u,) how much worse than is usual there each is explained.
        vacant: (k,) the components to seed anew. For a fresh start, all of them.
    """

    owner: Array
    misfit: Array
    vacant: Array


@compiled("tries")
def partition(space: Space, repair: Repair, active: Array, move: Array, seed: Array, tries: int = 1) -> Guide:
    """The partition that a `Move`, as an array, makes. Of several `tries`, the one whose clusters are tightest."""
    (k,), (u,), how = active.shape, space.shares.shape, Move(*move)
    if tries == 1:
        owner = _cluster(space, repair, active, how, seed)[0]
    else:
        owners, costs = lax.map(lambda i: _cluster(space, repair, active, how, scramble(seed, i)), jnp.arange(tries))
        owner = owners[jnp.argmin(costs)]
    chance, weights = uniform(seed, k, u), None
    anywhere = (uniform(seed, k + 1, u) * active.sum(dtype=np.float32)).astype(jnp.int32)
    scattered = 100 * chance < jnp.float32(how.scatter)
    if space.seed_rows is not None:
        # A few random rows make each component. The others count a little, so that none is left undetermined.
        sparse = (how.spread_out + how.scatter + how.peel == 0) & jnp.all(repair.vacant == active)
        rank = jnp.argsort(jnp.argsort(jnp.where(space.shares > 0, chance, 1))).astype(jnp.int32)
        count = active.sum(dtype=jnp.int32)
        anywhere, scattered = jnp.where(sparse, rank % count, anywhere), scattered | sparse
        weights = jnp.where(sparse & (rank >= count * space.seed_rows), 1e-5 / u, jnp.ones_like(space.shares))
    owner = _labelled(space, jnp.where(scattered, anywhere, owner))
    return Guide(owner, scattered | repair.vacant[owner], repair.vacant, weights)


def _labelled(space: Space, owner: Array) -> Array:
    return owner if space.labels is None else jnp.where(space.labels >= 0, space.labels, owner)


def _cluster(space: Space, repair: Repair, active: Array, move: Move, seed: Array) -> tuple[Array, Array]:
    """(u,) the components after seeding and Lloyd's algorithm, and the mean squared distance to their centres."""
    points, shares, index = space.seen_in(move.geometry), space.shares, jnp.arange(len(active), dtype=jnp.int32)
    far, peels, extreme = jnp.finfo(shares.dtype).max / 2**40, move.peel > 0, move.peel > 1

    def lloyd(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Before the seeding, this gives the observations of vacant components to the others."""
        owner = _labelled(space, state[0])
        members = jnp.where(owner[None] == index[:, None], shares[None], 0)
        size = members.sum(1)
        centres = (members @ points.T) / jnp.where(size > 0, size, 1)[:, None]
        allowed = active & (size > 0) & ((step >= 0) | ~repair.vacant)
        closeness = centres @ points - 0.5 * jnp.sum(centres**2, 1, keepdims=True)
        nearest = arg_max(jnp.where(allowed[:, None], closeness, -jnp.inf))
        owner = jnp.where((step >= 0) | ~allowed[owner], nearest, owner)
        return owner, jnp.where(allowed[owner], jnp.sum((points - centres.T[:, owner]) ** 2, 0), far)

    def add_seed(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """Greedy k-means++ (Arthur and Vassilvitskii, 2007): the best of a few rows drawn by distance."""
        owner, distance = state
        appeal = jnp.where(move.spread_out > 0, distance, jnp.sign(distance))
        appeal = shares * jnp.where(peels, jnp.clip(repair.misfit, 1e-3, 1e4) ** jnp.where(extreme, 6, 2), appeal)
        if space.labels is not None:
            appeal = jnp.where(jnp.any(space.labels == j), jnp.where(space.labels == j, shares, 0), appeal)
        chance = uniform(seed, j, len(shares)).astype(shares.dtype)
        seeds, clocks = _race(appeal / chance)
        options = jnp.sum((points[None] - points[:, seeds].T[:, :, None]) ** 2, 1)
        costs = jnp.where(move.spread_out > 0, jnp.minimum(options, distance[None]) @ shares, -clocks)
        best = jnp.argmin(jnp.where(clocks > 0, costs, jnp.inf))
        bar = jnp.where(extreme, 0.3 + 0.3 * chance[0], chance[0] ** 2) * repair.misfit[seeds[best]]
        worse = (extreme | (owner == owner[seeds[best]])) & (repair.misfit >= bar)
        joins = jnp.where(peels, worse, options[best] < distance)
        return jnp.where(joins, j, owner), jnp.where(joins, options[best], distance)

    def advance(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        """One loop makes every step, so that each kind is compiled once."""
        seeding = (step >= 0) & (step < len(active))
        kind = jnp.where(seeding, jnp.where(repair.vacant[step], 1, 2), 0)
        return lax.switch(kind, [lloyd, add_seed, lambda _, state: state], step, state)

    start = repair.owner, jnp.zeros_like(shares)
    owner, distance = lax.fori_loop(jnp.int32(-1), len(active) + move.lloyd, advance, start)
    return owner, distance @ shares


def _race(clocks: Array) -> tuple[Array, Array]:
    """The observations with the largest clock in each of a few interleaved groups, and those clocks.

    For clocks of weight / uniform, that draws about in proportion to the weights, with no sort or running sum.
    """
    groups = settings.SEED_TRIES
    table = jnp.pad(clocks, (0, -len(clocks) % groups)).reshape(-1, groups)
    winners = groups * jax.lax.argmax(table, 0, jnp.int32) + jnp.arange(groups, dtype=jnp.int32)
    return winners, table.reshape(-1)[winners]
