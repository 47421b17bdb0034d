"""Priors on probabilities, rates and normal scales. Their densities are over the natural values."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from jaxem.numerics.checks import as_floats
from jaxem.numerics.control import is_concrete
from jaxem.numerics.pytree import Node


class _Prior(Node):
    """Hyperparameters are numbers, or arrays that broadcast against the value. All but a `mean` are positive."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = -np.inf if name == "mean" else 0
            if is_concrete(value) and not np.all(np.isfinite(value) & np.greater(value, least)):
                wanted = "finite" if name == "mean" else "positive and finite"
                raise ValueError(f"The {name} of a {type(self).__name__} prior must be {wanted}, not {value!r}.")
        self._set(**{name: as_floats(value) for name, value in vars(self).items()})


class Dirichlet(_Prior):
    """A prior on probabilities that sum to 1 along the last axis. It adds `concentration - 1` to each count."""

    concentration: Any

    def counts(self, like: Array) -> Array:
        """What the prior adds to counts of this shape and type."""
        return jnp.broadcast_to(self.concentration - 1, like.shape).astype(like.dtype)

    def log_prob(self, log_probs: Array, where: Any = True) -> Array:
        """The log density over the entries of the last axis that `where` picks."""
        alpha = jnp.where(where, self.counts(log_probs) + 1, 0)
        terms = (alpha - 1) * jnp.where(where, log_probs, 0) - gammaln(jnp.where(where, alpha, 1))
        return gammaln(alpha.sum(-1)) + terms.sum(-1)


class DirichletProcess(_Prior):
    """Stick-breaking weights for `Variational(Mixture(...))`, of which the first k may hold rows (Sethuraman, 1994).

    Each component takes a Beta(1, `concentration`) share of what the earlier ones leave. Among n rows, about
    concentration · log n components are expected.
    """

    concentration: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        if jnp.ndim(self.concentration):
            raise ValueError(f"A DirichletProcess has one concentration, not {jnp.shape(self.concentration)}.")

    def counts(self, *_: Any) -> Array:
        raise ValueError("A DirichletProcess has no mode to fit. Wrap the mixture in jaxem.Variational.")

    log_prob = counts


class Beta(_Prior):
    """A prior on a probability p, proportional to p^(alpha − 1) · (1 − p)^(beta − 1)."""

    alpha: Any
    beta: Any

    def log_prob(self, log_p: Array, log_complement: Array) -> Array:
        normalizer = gammaln(self.alpha + self.beta) - gammaln(self.alpha) - gammaln(self.beta)
        return normalizer + (self.alpha - 1) * log_p + (self.beta - 1) * log_complement


class Gamma(_Prior):
    """A prior on a rate r, proportional to r^(shape − 1) · exp(−rate · r)."""

    shape: Any
    rate: Any

    def log_prob(self, log_value: Array) -> Array:
        normalizer = self.shape * jnp.log(self.rate) - gammaln(self.shape)
        return normalizer + (self.shape - 1) * log_value - self.rate * jnp.exp(log_value)


class NormalInverseGamma(_Prior):
    """A prior on locations and the variance around them.

    The variance v is inverse gamma with this `shape` and `scale`. Given v, each location is normal with this
    `mean` and variance v / `strength`. A regression's locations are its intercept and then its coefficients.
    """

    mean: Any
    strength: Any
    shape: Any
    scale: Any

    def variance_log_prob(self, log_sigma: Array) -> Array:
        normalizer = self.shape * jnp.log(self.scale) - gammaln(self.shape)
        return normalizer - 2 * (self.shape + 1) * log_sigma - self.scale * jnp.exp(-2 * log_sigma)

    def location_log_prob(self, location: Array, log_sigma: Array) -> Array:
        squares = self.strength * jnp.square((location - self.mean) * jnp.exp(-log_sigma))
        return 0.5 * (jnp.log(self.strength / (2 * jnp.pi)) - squares) - log_sigma
