"""The protocol of a distribution over observations, and what a family says of its components in order to make one."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr

from jaxem.numerics.linalg import diagonal_matrix
from jaxem.numerics.pytree import Node, Tree


class Distribution(Node, abc.ABC):
    """A batch of distributions over one observation each, such as a fit or a forecast. It is a pytree.

    An observation has the shape `event_shape`: (d,) for d columns, or a dict of such shapes for a `Product`.
    Arguments broadcast against `batch_shape + event_shape`. The axis of a single column may be left out of them.
    """

    @property
    @abc.abstractmethod
    def batch_shape(self) -> tuple[int, ...]:
        """() for one distribution; (n, steps) for a forecast."""

    @property
    @abc.abstractmethod
    def event_shape(self) -> Tree:
        """The shape of one observation."""

    @abc.abstractmethod
    def log_prob(self, x: Tree) -> Array:
        """The log density of each observation in `x`, and −∞ off the support."""

    @abc.abstractmethod
    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Tree:
        """Independent draws, of shape `shape + batch_shape + event_shape`."""

    @property
    @abc.abstractmethod
    def mean(self) -> Tree:
        """Of shape `batch_shape + event_shape`."""

    @property
    @abc.abstractmethod
    def variance(self) -> Tree:
        """The diagonal of `covariance`."""

    @property
    @abc.abstractmethod
    def covariance(self) -> Tree:
        """Of shape `batch_shape + event_shape + event_shape`. For a `Product`, a block for each pair of members."""

    @abc.abstractmethod
    def cdf(self, x: Tree) -> Tree:
        """For each column, the probability that it is at most its entry of `x`."""

    @abc.abstractmethod
    def quantile(self, p: Tree) -> Tree:
        """For each column, the least value at which its `cdf` reaches its entry of `p`."""


def is_shape(node: Any) -> bool:
    """Whether this is a leaf of an `event_shape`."""
    return isinstance(node, tuple) and all(isinstance(size, int) for size in node)


def _same(x: Tree) -> Tree:
    return x


@dataclasses.dataclass(frozen=True)
class Marginals:
    """The k components of a family, column by column. Arrays are (k, d), or (k,) for a scalar response.

    It lives only while a method of a `Distribution` is traced, so what that method does not use costs nothing.

    Attributes:
        variance: None if the moments are not known. `mean` then gives only the shape.
        cdf: From any (d,) values to (k, d) probabilities; None if it is not known.
        low, high: The ends of the support.
        discrete: Whether whole numbers have probabilities of their own.
        covariance: (k, d, d), or None if the columns are independent.
        observation: From the values of the columns to the family's row, which may also hold what it is given.
        outcome: From the family's rows to the values of the columns.
    """

    mean: Array
    variance: Array | None = None
    cdf: Callable[[Array], Array] | None = None
    low: Any = -jnp.inf
    high: Any = jnp.inf
    discrete: bool = False
    covariance: Array | None = None
    observation: Callable[[Array], Tree] = _same
    outcome: Callable[[Tree], Array] = _same

    @classmethod
    def continuous(
        cls, mean: Array, variance: Array, cdf: Callable[[Array], Array], low: Any = -jnp.inf, high: Any = jnp.inf
    ) -> Self:
        """From a `cdf` that need only be right between `low` and `high`.

        Outside them it is called at 1/2 and its result is discarded, so it must be finite there for gradients to be.
        """

        def everywhere(x: Array) -> Array:
            return jnp.where(x <= low, 0, jnp.where(x >= high, 1, cdf(jnp.where((x <= low) | (x >= high), 0.5, x))))

        return cls(mean, variance, everywhere, low, high)

    @classmethod
    def counts(cls, mean: Array, variance: Array, cdf: Callable[[Array], Array], high: Any = jnp.inf) -> Self:
        """From a `cdf` that need only be right at the whole numbers from 0 to `high` − 1, and finite at 0."""

        def everywhere(x: Array) -> Array:
            whole = jnp.where((x < 0) | (x >= high), 0, jnp.floor(x))
            return jnp.where(x < 0, 0, jnp.where(x >= high, 1, cdf(whole)))

        return cls(mean, variance, everywhere, 0.0, high, discrete=True)

    @classmethod
    def normal(cls, mean: Array, variance: Array, covariance: Array | None = None) -> Self:
        law = cls.continuous(mean, variance, lambda x: ndtr((x - mean) / jnp.sqrt(variance)))
        return law.replace(covariance=covariance)

    @classmethod
    def concatenate(cls, *parts: Self) -> Self:
        """The components of several families, which read their rows as the first does."""

        def each(read: Callable[[Any], Any]) -> Array:
            return jnp.concatenate([jnp.broadcast_to(read(part), part.mean.shape) for part in parts])

        law = parts[0].replace(
            mean=each(lambda part: part.mean),
            variance=None,
            cdf=(lambda x: each(lambda part: part.cdf(x))) if all(part.cdf for part in parts) else None,
            low=each(lambda part: part.low),
            high=each(lambda part: part.high),
            discrete=any(part.discrete for part in parts),
        )
        if any(part.variance is None for part in parts):
            return law
        matrices = jnp.concatenate([part.matrices for part in parts])
        return law.replace(variance=each(lambda part: part.variance), covariance=matrices)

    @property
    def matrices(self) -> Array:
        """(k, d, d) covariances, also of independent columns; (k,) for a scalar response."""
        if self.covariance is not None:
            return self.covariance
        variance = jnp.broadcast_to(jnp.asarray(self.variance), self.mean.shape)
        return variance if variance.ndim == 1 else diagonal_matrix(variance)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)
