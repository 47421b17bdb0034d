"""Partitions of the rows to start from."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.latent import ComponentModel, Units
from jaxem.core.linalg import invert_unit_lower, ldl, matmul
from jaxem.core.model import Model
from jaxem.core.pytree import Node, Tree, static
from jaxem.core.rows import Rows

METHODS = ("kmeans", "kmeans++", "random_rows", "random_partition")


class Space(Node):
    """Units as points whose coordinates do not depend on the data's units.

    Attributes:
        points: (2, p, u): with each column standardised, and with the columns decorrelated too.
        shares: (u,) weights that sum to 1.
        labels: (u,) known components with -1 for unknown, or None.
        seed_rows: How many random rows start a component that need not be a cluster of points, or None.
    """

    points: Array
    shares: Array
    labels: Array | None
    seed_rows: int | None = static()

    @classmethod
    def of(cls, model: ComponentModel, units: Units) -> "Space":
        shares = units.weights / units.weights.sum()
        points = model.family.points(units.x).T.astype(shares.dtype)
        known = ~jnp.isnan(points)
        points = jnp.where(known, points, 0)
        points = jnp.where(known, points - points[:, :1], 0)  # makes a constant column exactly 0
        centre = jnp.sum(shares * points, 1, keepdims=True) / jnp.sum(shares * known, 1, keepdims=True)
        points = jnp.where(known, points - centre, 0)
        variance = jnp.sum(shares * points**2, 1, keepdims=True)
        standard = points * jnp.where(variance > 0, lax.rsqrt(variance), 0)
        both = jnp.stack([standard, _decorrelated(standard, shares)])
        return cls(both, shares, units.labels, model.family.seed_rows(units.x))


def _decorrelated(points: Array, shares: Array) -> Array:
    if len(points) > 64:  # there it would cost p³, and mostly blow up noise
        return points
    lower, pivots = ldl((shares * points) @ points.T, 1e-5)
    return matmul(invert_unit_lower(lower) * jnp.where(pivots > 1e-5, lax.rsqrt(pivots), 0)[:, None], points)


def num_candidates(k: int) -> int:
    """How many rows are tried for each seed."""
    return 2 + int(math.log(k))


def draw_noise(space: Space, k: int, key: Array) -> Array:
    """All the uniform numbers that a start or a repair needs: one for each unit, and then some for each component."""
    size = len(space.shares) + k * num_candidates(k) + 4
    return jax.random.uniform(key, (size,), space.shares.dtype, minval=1e-6)


def partition(space: Space, active: Array, method: Array, decorrelate: Array, noise: Array) -> Array:
    """(u,) a component for each unit, by the method of that number in `METHODS`."""
    k, u = len(active), len(space.shares)
    points, shares = space.points[decorrelate.astype(jnp.int32)], space.shares
    spread_out, tries = method <= METHODS.index("kmeans++"), num_candidates(k)
    draws = noise[u : u + k * tries].reshape(k, tries)

    def add_seed(j: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Greedy k-means++ (Arthur and Vassilvitskii, 2007): the best of a few rows drawn by distance."""
        nearest, owner = carry
        scores = shares * jnp.where(spread_out & (j > 0), nearest, nearest > 0)
        if space.labels is not None:
            scores = jnp.where(jnp.any(space.labels == j), shares * (space.labels == j), scores)
        running = jnp.cumsum(scores)
        seeds = jnp.minimum(jnp.sum(running <= draws[j][:, None] * running[-1], 1), u - 1)
        distances = jnp.sum((points - points[:, seeds].T[:, :, None]) ** 2, 1)
        cost = jnp.sum(shares * jnp.minimum(distances, nearest), 1)
        distance = distances[jnp.where(spread_out, jnp.argmin(cost), 0)]
        closer = active[j] & (distance < nearest)
        return jnp.where(closer, distance, nearest), jnp.where(closer, j, owner)

    def known(owner: Array) -> Array:
        return owner if space.labels is None else jnp.where(space.labels >= 0, space.labels, owner)

    def lloyd(_: Array, owner: Array) -> Array:
        members = (known(owner) == jnp.arange(k)[:, None]) * shares
        size = members.sum(1, keepdims=True)
        centres = (members @ points.T) / jnp.where(size > 0, size, 1)
        closeness = centres @ points - 0.5 * jnp.sum(centres**2, 1, keepdims=True)
        return jnp.argmax(jnp.where(size > 0, closeness, -jnp.inf), 0).astype(jnp.int32)

    far = jnp.full(u, jnp.finfo(shares.dtype).max / 4, shares.dtype)
    owner = lax.fori_loop(jnp.int32(0), jnp.int32(k), add_seed, (far, jnp.zeros(u, jnp.int32)))[1]
    owner = lax.fori_loop(0, jnp.where(method == METHODS.index("kmeans"), 5, 0), lloyd, owner)
    scattered = (noise[:u] * active.sum()).astype(jnp.int32)
    if space.seed_rows is not None:
        chance = jnp.where(shares > 0, noise[:u], 1)
        few = jnp.argsort(chance)[: k * space.seed_rows]
        seeded = jnp.full(u, -1, jnp.int32).at[few].set(jnp.arange(len(few), dtype=jnp.int32) % k)
        owner = jnp.where(method == METHODS.index("random_rows"), seeded, owner)
    return known(jnp.where(method == METHODS.index("random_partition"), scattered, owner))


def fresh_partition(space: Space, active: Array, method: int | None, index: Array, noise: Array) -> Array:
    """(k, u) responsibilities for the start of this number: by the given method, or by its turn among all of them."""
    turns = [0, 0, 1, 3, 2, 1, 0, 2] if space.seed_rows is None else [0, 2, 2, 3, 2, 1, 2, 2]
    chosen = jnp.array(turns if method is None else [method] * 8, jnp.int32)[index % 8]
    owners = partition(space, active, chosen, (index + index // 8) % 2 == 1, noise)
    # A unit that has no owner counts a little for all.
    q = jnp.where(owners < 0, 1e-5 / len(owners), owners == jnp.arange(len(active))[:, None])
    return q.astype(noise.dtype) * active[:, None]


def method_number(name: str | None) -> int | None:
    if name is not None and str(name).lower() not in METHODS:
        raise ValueError(f"The starting method must be one of {METHODS}, not {name!r}.")
    return None if name is None else METHODS.index(name.lower())


def sample_size(model: ComponentModel, rows: Rows) -> int | None:
    """How many units the starts are made from; None if the data are small enough to use them all."""
    units = jax.eval_shape(model.units, rows)
    size = max(
        min(len(units.weights) // 4, 8192), 2048, 24 * model.num_components * max(model.family.min_rows(units.x), 12)
    )
    return None if len(units.weights) <= 2 * size and rows.axis_name is None else size


def first_sample(model: ComponentModel, rows: Rows, key: Array) -> Rows:
    """The rows to make starts from."""
    size = sample_size(model, rows)
    return rows if size is None else model.subsample(None, rows, size, key).replace(valid=rows.valid)


def make_start(model: Model, sample: Any, key: Array, method: int | None, index: Array) -> Tree:
    """The start of this number, by the given method or by its turn among all of them."""
    if not isinstance(model, ComponentModel):
        return model.start(sample, key)
    space = Space.of(model, model.units(sample))
    q = fresh_partition(space, model.active, method, index, draw_noise(space, model.num_components, key))
    return model.from_partition(sample, q, key)
