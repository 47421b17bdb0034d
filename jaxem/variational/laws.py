"""Expectations, divergences and marginals of gamma and Dirichlet posteriors.

Their textbook forms are small differences of terms that grow with the number of rows. Here those terms are cancelled
by hand, so float32 is enough.
"""

import abc
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from jaxem.numerics.pytree import Node
from jaxem.numerics.special import digamma_gap, offset_deviance, remainder


def shape_divergence(shape: Array, prior: Array) -> Array:
    """KL between two gamma distributions with these shapes and the same mean."""
    return (prior - shape) * digamma_gap(shape) + jnp.log(shape / prior) - remainder(shape) + remainder(prior)


def log_terms(shape: Array, prior: Array) -> Array:
    """KL between two gamma distributions with these shapes and the same rate, less `shape − prior`."""
    return shape_divergence(shape, prior) - prior * jnp.log(shape / prior)


def _with_total(concentration: Array, where: Any) -> Array:
    """The concentrations, with 1 for those that are left out, and then their sum."""
    total = jnp.where(where, concentration, 0).sum(-1, keepdims=True)
    return jnp.concatenate([jnp.where(where, concentration, 1), total], -1)


def dirichlet_divergence(concentration: Array, prior: Array, where: Any = True) -> Array:
    """KL between Dirichlet distributions over the entries of the last axis that `where` picks."""
    terms = log_terms(
        _with_total(concentration, where), _with_total(jnp.broadcast_to(prior, concentration.shape), where)
    )
    return terms[..., :-1].sum(-1) - terms[..., -1]


def expected_logs(concentration: Array, where: Any = True) -> Array:
    """E log p under a Dirichlet distribution over the entries of the last axis that `where` picks."""
    sizes = _with_total(concentration, where)
    gaps = digamma_gap(sizes)
    return jnp.log(sizes[..., :-1] / sizes[..., -1:]) - gaps[..., :-1] + gaps[..., -1:]


def log_rising(a: Array, x: Array) -> Array:
    """log Γ(a + x) − log Γ(a) − x log a: how much likelier x counts are than if their probability were known."""
    return (a + x) * offset_deviance(-x / (a + x), a / (a + x)) + remainder(a + x) - remainder(a) - jnp.log1p(x / a)


class Law(Node, abc.ABC):
    """The marginal posterior of each entry of one value."""

    @property
    @abc.abstractmethod
    def deviation(self) -> Array:
        """The standard deviation, which may be infinite."""

    @abc.abstractmethod
    def quantile(self, p: float) -> np.ndarray:
        """For concrete arrays."""


def is_law(node: Any) -> bool:
    return isinstance(node, Law)


class BetaLaw(Law):
    """A probability. With `a` or `b` at 0 it is certain."""

    a: Array
    b: Array

    @classmethod
    def of(cls, concentration: Array, where: Any = True) -> "BetaLaw":
        """The marginals of a Dirichlet distribution over the entries of the last axis that `where` picks."""
        own = jnp.where(where, concentration, 0)
        rest = own.sum(-1, keepdims=True) - own
        largest = own == own.max(-1, keepdims=True)  # its rest may be lost in the rounding of the sum
        exact = (
            jnp.where(largest, 0, own).sum(-1, keepdims=True)
            + (largest.sum(-1, keepdims=True, dtype=own.dtype) - 1) * own
        )
        return cls(own, jnp.where(largest, exact, rest))

    @property
    def deviation(self) -> Array:
        total = self.a + self.b
        return jnp.sqrt(self.a / total * self.b / total / (total + 1))

    def quantile(self, p: float) -> np.ndarray:
        a, b = np.asarray(self.a, float), np.asarray(self.b, float)
        return np.where((a > 0) & (b > 0), special.betaincinv(a, b, p), a > 0)


class GammaLaw(Law):
    shape: Array
    mean: Array

    @property
    def deviation(self) -> Array:
        return self.mean / jnp.sqrt(self.shape)

    def quantile(self, p: float) -> np.ndarray:
        shape = np.asarray(self.shape, float)
        return special.gammaincinv(shape, p) / shape * self.mean


class StudentLaw(Law):
    df: Array
    centre: Array
    scale: Array

    @property
    def deviation(self) -> Array:
        return self.scale * jnp.sqrt(self.df / jnp.maximum(self.df - 2, 0))

    def quantile(self, p: float) -> np.ndarray:
        return self.centre + self.scale * special.stdtrit(np.asarray(self.df, float), p)


class ScaleLaw(Law):
    """A standard deviation whose square is inverse gamma."""

    shape: Array
    scale: Array

    @property
    def deviation(self) -> Array:
        """To second order in 1 / shape."""
        excess = jnp.maximum(self.shape - 1, 0)
        return jnp.sqrt(self.scale / excess / (4 * excess + 0.5))

    def quantile(self, p: float) -> np.ndarray:
        return np.sqrt(self.scale / special.gammaincinv(np.asarray(self.shape, float), 1 - p))


class CovarianceLaw(Law):
    """An inverse Wishart matrix, or a diagonal one. Entries off the diagonal get the quantiles of a normal.

    Attributes:
        shape, scale: (k, 1, 1) and (k, d, d). Each variance is inverse gamma with these.
    """

    shape: Array
    scale: Array
    is_diagonal: Any

    @property
    def deviation(self) -> Array:
        roots, excess = jnp.sqrt(jnp.diagonal(self.scale, axis1=1, axis2=2)), jnp.maximum(self.shape - 1, 1)
        size = roots[:, :, None] * roots[:, None]
        square = ((excess + 1) * (self.scale / size) ** 2 + excess) / ((2 * excess + 1) * (excess - 1))
        return jnp.where(self.is_diagonal & (self.scale == 0), 0, size * jnp.sqrt(square) / excess)

    def quantile(self, p: float) -> np.ndarray:
        shape = np.asarray(self.shape, float)
        others = self.scale / np.maximum(shape - 1, 1) + special.ndtri(p) * np.asarray(self.deviation)
        return np.where(np.eye(self.scale.shape[1], dtype=bool), self.scale / special.gammaincinv(shape, 1 - p), others)
