"""Priors on probabilities and rates."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

from jaxem.core.family import as_floats
from jaxem.core.pytree import Node


class Dirichlet(Node):
    """A prior on probabilities that sum to 1 along the last axis. It adds `concentration - 1` to each count."""

    concentration: Any

    def __post_init__(self) -> None:
        self._set(concentration=as_floats(self.concentration))

    def counts(self, like: Array) -> Array:
        """What the prior adds to counts of this shape and type."""
        return jnp.broadcast_to(self.concentration - 1, like.shape).astype(like.dtype)

    def log_prob(self, log_probs: Array, where: Any = True) -> Array:
        """The log density over the entries of the last axis that `where` picks."""
        alpha = jnp.where(where, self.counts(log_probs) + 1, 0)
        terms = (alpha - 1) * jnp.where(where, log_probs, 0) - gammaln(jnp.where(where, alpha, 1))
        return gammaln(alpha.sum(-1)) + terms.sum(-1)


# PLACEHOLDER
Beta = Gamma = NormalInverseGamma = None
