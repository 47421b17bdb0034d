"""The protocol of a latent-variable model: all that algorithms and the driver may ask of one."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.data import Data, as_array_data
from jaxem.core.family import Faults
from jaxem.core.pytree import Node, Tree
from jaxem.core.tiling import Use


class Statistics(Node):
    """What one pass collects. Statistics about one anchor add: `jax.tree.map(jnp.add, a, b)`.

    Attributes:
        weight: The total weight of the rows.
        log_likelihood: Their weighted total, at the parameters of the E-step.
        noise: The size of its rounding error.
        mixing: Statistics for the distribution of the hidden variable.
        components: The family's statistics.
    """

    weight: Array
    log_likelihood: Array
    noise: Array
    mixing: Tree
    components: Tree


class Update(Node):
    """The outcome of an E-step and the M-step after it.

    Attributes:
        params: After the M-step.
        energy: F after the E-step.
        noise: The size of its rounding error.
        shares: (k,) each component's share of the weight.
        floored: (k,) the number of directions in which each component rests on a floor.
        rough: The anchor was too far off for the M-step to be fully accurate.
    """

    params: Tree
    energy: Array
    noise: Array
    shares: Array
    floored: Array
    rough: Array


class Model(Node, abc.ABC):
    """Says what to fit, and holds no parameters. `rows` is always what `prepare` returned."""

    @property
    @abc.abstractmethod
    def num_components(self) -> int:
        """The length of `Update.shares`; 0 for a model without components."""

    @property
    def active(self) -> Array:
        """(k,) which components take part. The others have no weight, and only pad k."""
        return jnp.ones(self.num_components, bool)

    def read(self, data: Any) -> Data:
        """Whatever the user passed, as `Data` of arrays. Runs outside `jit`."""
        return as_array_data(data)

    @abc.abstractmethod
    def prepare(self, data: Data, dtype: Any, axis_name: Any = None, *, use: Use = Use.MANY) -> Any:
        """The data in the form for passes: `Rows`, or any pytree with its `valid`, `total` and `observations`."""

    @abc.abstractmethod
    def faults(self, data: Data, dtype: Any) -> Faults:
        """Why `prepare` found the data invalid."""

    def check(self, params: Tree, rows: Any) -> None:
        """Raise `ValueError` if the parameters are not of this model, or not for data of this shape."""

    def constrain(self, params: Tree) -> Tree:
        """The parameters with the fixed values written in."""
        return params

    @abc.abstractmethod
    def update(self, params: Tree, rows: Any) -> Update:
        """One step of EM."""

    @abc.abstractmethod
    def log_likelihood(self, params: Tree, rows: Any) -> Array:
        """The weighted total, with all constants."""

    def posterior(self, params: Tree, rows: Any) -> Tree:
        """q, the E-step alone."""
        raise ValueError(f"{type(self).__name__} has no E-step of its own.")

    def maximize_given(self, params: Tree, rows: Any, q: Tree) -> Tree:
        """The M-step alone, for a model without components. Others find q in their rows."""
        raise ValueError(f"{type(self).__name__} has no M-step of its own.")

    def log_prior(self, params: Tree) -> Array | float:
        return 0.0

    def squared_length(self, about: Tree, change: Tree, shares: Array) -> Array:
        """About twice the KL divergence between the joint distributions, for a small change of the leaves."""
        return jnp.asarray(sum(jnp.sum(jnp.square(leaf)) for leaf in jax.tree.leaves(change)))

    def ruler(self, about: Tree, rows: Any) -> Callable[[Tree, Array], Array]:
        """`squared_length` as a function of the change and the shares. It may read the data to learn their units."""
        return functools.partial(self.squared_length, about)

    def start(self, rows: Any, key: Array) -> Tree:
        """Starting parameters, for a model without components. Others start from partitions of the rows."""
        raise ValueError(f"{type(self).__name__} cannot make its own start. Pass parameters as init=.")
