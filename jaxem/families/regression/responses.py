"""The distribution of a generalised linear model's response, given its natural parameter η.

In a tile, η is (k, t), or (k, classes, t) for a category.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.families import draws
from jaxem.families.columnwise.base import is_count
from jaxem.families.columnwise.bernoulli import bernoulli_marginals
from jaxem.families.columnwise.poisson import poisson_marginals
from jaxem.families.simplex.categorical import code_marginals
from jaxem.numerics.design import Basis, carried_back, steadied
from jaxem.numerics.linalg import matvec
from jaxem.numerics.metric import Information
from jaxem.numerics.pytree import Stats, Tree
from jaxem.numerics.softmax_regression import log_softmax, softmax_information, softmax_sums
from jaxem.numerics.special import remainder
from jaxem.protocols.distribution import Marginals

_REACH = 50.0  # the largest |η| whose rate, times a covariate squared, is safe in float32
_RARE = 1e-6  # the least mean or probability that a start gives


class Response(abc.ABC):
    safe_step: ClassVar[float]
    """How far each η may move without any variance growing over e-fold, so that Newton's step still gains."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """That of one component's η for one row."""

    @property
    @abc.abstractmethod
    def support(self) -> str:
        """In words."""

    @abc.abstractmethod
    def in_support(self, response: Array) -> Array: ...

    @abc.abstractmethod
    def log_density(self, eta: Array, response: Array) -> Array:
        """(k, t) for a (1, t) response."""

    @abc.abstractmethod
    def sums(self, eta: Array, response: Array, design: Array, weights: Array) -> Stats:
        """The score and the information of the coefficients of a basis, whose features are the `design`."""

    @abc.abstractmethod
    def information(self, stats: Stats, basis: Basis) -> Information: ...

    @abc.abstractmethod
    def start(self, response: Array, shares: Array) -> Array:
        """The η, kept finite, that suits (n,) responses with these shares of the weight."""

    @abc.abstractmethod
    def draw(self, key: Array, eta: Array) -> Array:
        """(n,) for η with the rows first."""

    @abc.abstractmethod
    def marginals(self, eta: Array) -> Marginals:
        """Of one row, for η with the components first."""

    @abc.abstractmethod
    def imputed(self, eta: Array, q: Array) -> Array:
        """(t,) what stands in for missing responses, given (k, t) responsibilities."""


class Number(Response):
    """A response with one natural parameter."""

    safe_step = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @abc.abstractmethod
    def residual_and_variance(self, eta: Array, response: Array) -> tuple[Array, Array]:
        """The first derivative of `log_density` in η, and minus the second, whose log has a slope within ±1."""

    def sums(self, eta: Array, response: Array, design: Array, weights: Array) -> Stats:
        residual, variance = self.residual_and_variance(eta, response)
        working, pull = (weights * steadied(variance, residual))[:, None] * design, weights * residual
        if len(design) == 1:  # one matrix product serves all components
            return {"score": pull @ design[0].T, "information": working @ design[0].T}
        return {"score": matvec(design, pull), "information": working @ design.mT}

    def information(self, stats: Stats, basis: Basis) -> Information:
        on_basis = Information.of(stats["information"], stats["score"], stats["count"], basis.free)
        return carried_back(on_basis, *basis.maps())

    def imputed(self, eta: Array, q: Array) -> Array:
        return jnp.sum(q * -self.residual_and_variance(eta, jnp.zeros_like(eta))[0], 0)


class Count(Number):
    """Poisson, with the log of the mean for η."""

    @property
    def support(self) -> str:
        return "a count"

    def in_support(self, response: Array) -> Array:
        return is_count(response)

    def log_density(self, eta: Array, response: Array) -> Array:
        # About the log of the count, so that large counts do not cancel.
        scale = jnp.where(response > 0, response, 1)
        excess = jnp.minimum(eta, _REACH) - jnp.log(scale)
        return response * excess - scale * jnp.expm1(excess) + ((response - scale) - remainder(response))

    def residual_and_variance(self, eta: Array, response: Array) -> tuple[Array, Array]:
        return response - _rate(eta), _rate(eta)

    def start(self, response: Array, shares: Array) -> Array:
        return jnp.log(jnp.maximum(jnp.sum(shares * response), _RARE))

    def draw(self, key: Array, eta: Array) -> Array:
        return draws.poisson(key, _rate(eta))

    def marginals(self, eta: Array) -> Marginals:
        return poisson_marginals(_rate(eta))


def _rate(eta: Array) -> Array:
    return jnp.exp(jnp.clip(eta, -_REACH, _REACH))


class Binary(Number):
    """0 or 1, with the log odds for η."""

    @property
    def support(self) -> str:
        return "0 or 1. For more classes, give LogisticRegression their number"

    def in_support(self, response: Array) -> Array:
        return (response == 0) | (response == 1)

    def log_density(self, eta: Array, response: Array) -> Array:
        return jax.nn.log_sigmoid((2 * response - 1) * eta)

    def residual_and_variance(self, eta: Array, response: Array) -> tuple[Array, Array]:
        one, zero = jax.nn.sigmoid(eta), jax.nn.sigmoid(-eta)
        return jnp.where(response > 0, zero, -one), one * zero

    def start(self, response: Array, shares: Array) -> Array:
        return jax.scipy.special.logit(jnp.clip(jnp.sum(shares * response), _RARE, 1 - _RARE))

    def draw(self, key: Array, eta: Array) -> Array:
        return jax.random.bernoulli(key, jax.nn.sigmoid(eta)).astype(eta.dtype)

    def marginals(self, eta: Array) -> Marginals:
        return bernoulli_marginals(eta)


@dataclasses.dataclass(frozen=True)
class Category(Response):
    """One of several classes, whose probabilities are the softmax of η. Each component is fitted as a gate is."""

    classes: int

    safe_step = 0.5

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.classes,)

    @property
    def support(self) -> str:
        return f"a whole number from 0 to {self.classes - 1}"

    def in_support(self, response: Array) -> Array:
        return is_count(response) & (response < self.classes)

    def _marks(self, response: Array) -> Array:
        """(classes, t) from (1, t)."""
        return response == jnp.arange(self.classes, dtype=response.dtype)[:, None]

    def log_density(self, eta: Array, response: Array) -> Array:
        return jnp.where(self._marks(response)[None], log_softmax(eta), 0).sum(1)

    def _each_component(self, function: Callable[..., Tree], bases: Tree, *args: Tree) -> Tree:
        """`function(bases, *args)`. There is one basis for all, one for each class, or that many for each component."""
        if len(jax.tree.leaves(bases)[0]) <= self.classes:
            return jax.vmap(lambda *own: function(bases, *own))(*args)
        return jax.vmap(function)(jax.tree.map(lambda a: a.reshape(-1, self.classes, *a.shape[1:]), bases), *args)

    def sums(self, eta: Array, response: Array, design: Array, weights: Array) -> Stats:
        probs, q = jnp.exp(log_softmax(eta)), jnp.where(self._marks(response)[None], weights[:, None], 0)
        return self._each_component(lambda design, probs, q: softmax_sums(probs, design, q), design, probs, q)

    def information(self, stats: Stats, basis: Basis) -> Information:
        blocks = self._each_component(lambda basis, own: softmax_information(own, own["count"], basis), basis, stats)
        return jax.tree.map(lambda leaf: leaf[:, 0], blocks)

    def start(self, response: Array, shares: Array) -> Array:
        return jnp.log(jnp.maximum(jnp.where(self._marks(response[None]), shares[None], 0).sum(1), _RARE))

    def draw(self, key: Array, eta: Array) -> Array:
        return jax.random.categorical(key, eta).astype(eta.dtype)

    def marginals(self, eta: Array) -> Marginals:
        return code_marginals(jax.nn.softmax(eta), self.classes - 1)

    def imputed(self, eta: Array, q: Array) -> Array:
        """The most probable class."""
        return jnp.argmax(jnp.sum(q[:, None] * jax.nn.softmax(eta, 1), 0), 0).astype(eta.dtype)
