"""Scores by which a subsample favours the observations that a search must not miss."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.sampling import relative
from jaxem.numerics.control import across
from jaxem.protocols.starts import Observations


def weighted_mean(values: Array, observations: Observations, axis_name: Any) -> Array:
    """The mean of (u, ...) values over all shards."""
    shares = observations.weights / across(lax.psum, observations.weights.sum(), axis_name)
    return across(lax.psum, jnp.tensordot(shares, values, 1), axis_name)


def misfit(log_prob: Array, observations: Observations, axis_name: Any) -> Array:
    """(u,) how much worse than usual each observation is explained."""
    return jnp.clip(weighted_mean(log_prob, observations, axis_name) - log_prob, 0, 1e3) ** 3


def combine(scores: list[Array], observations: Observations, axis_name: Any) -> Array:
    """(u,) the importance of each observation, at least 1."""
    if observations.labels is not None:  # a few labelled observations decide which component is which
        scores = [*scores, (observations.labels >= 0).astype(observations.weights.dtype)]
    return 1 + jnp.stack([relative(score, observations.weights, axis_name) for score in scores]).sum(0) / 2
