"""Scores by which a subsample favours the units that a search must not miss."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.latent import Units
from jaxem.core.rows import across
from jaxem.core.sampling import relative


def weighted_mean(values: Array, units: Units, axis_name: Any) -> Array:
    """The mean of (u, ...) values over all shards."""
    shares = units.weights / across(lax.psum, units.weights.sum(), axis_name)
    return across(lax.psum, jnp.tensordot(shares, values, 1), axis_name)


def misfit(log_prob: Array, units: Units, axis_name: Any) -> Array:
    """(u,) how much worse than usual each unit is explained."""
    return jnp.clip(weighted_mean(log_prob, units, axis_name) - log_prob, 0, 1e3) ** 3


def combine(scores: list[Array], units: Units, axis_name: Any) -> Array:
    """(u,) the interest of each unit, at least 1."""
    if units.labels is not None:  # a few labelled units decide which component is which
        scores = [*scores, (units.labels >= 0).astype(units.weights.dtype)]
    return 1 + jnp.stack([relative(score, units.weights, axis_name) for score in scores]).sum(0) / 2
