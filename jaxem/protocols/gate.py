"""The protocol of a mixture's distribution over its components, which may depend on the row."""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.numerics.checks import Faults, any_in_row
from jaxem.numerics.design import Weighting
from jaxem.numerics.pytree import Node, Stats, Tree
from jaxem.numerics.softmax_regression import log_softmax


def from_mixture() -> Any:
    """A field that the mixture fills in, not the user."""
    return dataclasses.field(default_factory=lambda: None, init=False, repr=False)


class Gate(Node, abc.ABC):
    """Mixing weights over m components, as a function of `data.gate`. Tiles have their rows last.

    m is the mixture's k, plus 1 if it has a background.

    Attributes:
        included: (m,) which components may have weight, or None for all.
        prior: A `Dirichlet` on the weights.
        fixed: (m,) weights to hold, with NaN for free.
    """

    _: dataclasses.KW_ONLY
    included: Any = from_mixture()
    prior: Any = from_mixture()
    fixed: Any = from_mixture()

    exact: ClassVar[bool] = False
    """Whether `maximize` never raises F. If not it only proposes, and the model checks and backtracks."""

    alike: ClassVar[bool] = False
    """Whether `take` can reorder and copy the components."""

    # The step.

    @abc.abstractmethod
    def log_weights(self, params: Tree, inputs: Tree) -> Array:
        """(m, t) log mixing weights of a tile; (m, 1) if they are the same for all rows."""

    def log_shares(self, params: Tree, m: int) -> Array:
        """(m,) logs of the weights of a typical row, at least roughly."""
        return self.normalize(jnp.zeros(m, jax.tree.leaves(params)[0].dtype))

    def normalize(self, logits: Array, axis: int = 0) -> Array:
        """Log softmax along `axis`, 0 or -1. Components that are not `included` get −∞."""
        if self.included is not None:
            included = self.included[:, None] if axis == 0 and logits.ndim == 2 else self.included
            included = jnp.broadcast_to(included, logits.shape)
            logits = jnp.where(included, logits, -jnp.inf)
        return log_softmax(logits) if axis == 0 and logits.ndim == 2 else jax.nn.log_softmax(logits, axis)

    @abc.abstractmethod
    def sums(self, params: Tree, inputs: Tree, q: Array) -> Stats:
        """Additive statistics of a tile about `params`, for (m, t) responsibilities that include the rows' weights."""

    @abc.abstractmethod
    def maximize(self, about: Tree, stats: Stats) -> Tree:
        """The M-step, or a proposal. `stats` also hold "count": (m,) Σ q."""

    def log_prior(self, params: Tree) -> Array | float:
        return 0.0

    def centred(self, inputs: Tree, weighting: Weighting) -> "Gate":
        """This gate with its statistics taken on a basis that suits these rows, if that makes them more accurate."""
        return self

    def width(self, inputs: Tree, m: int) -> int:
        """Roughly how many numbers a pass holds for each row."""
        return m

    # Inputs.

    @abc.abstractmethod
    def observe(self, inputs: Tree, dtype: Any) -> Tree:
        """The inputs in their standard shape and type. Raises `ValueError` for a wrong shape."""

    def faults(self, inputs: Tree) -> Faults:
        return {"has a gate input that is NaN or infinite": any_in_row(lambda cells: ~jnp.isfinite(cells), inputs)}

    # Parameters.

    @abc.abstractmethod
    def blank(self, inputs: Tree, m: int, dtype: Any, key: Array) -> Tree:
        """Parameters to start from, which favour no component."""

    def loosen(self, params: Tree) -> Tree:
        """The parameters moved off any boundary that EM could not leave."""
        return params

    @abc.abstractmethod
    def params(self, values: Any, m: int) -> Tree:
        """Parameters from values."""

    def values(self, params: Tree) -> Any:
        return {name: getattr(params, name) for name in params.value_names}

    def constrain(self, params: Tree) -> Tree:
        return params

    def num_params(self, params: Tree) -> Array | int:
        """The number of free parameters."""
        return sum(leaf.size for leaf in jax.tree.leaves(params))

    def take(self, params: Tree, index: Array) -> Tree:
        """The parameters for the components at `index`, in that order."""
        raise ValueError(
            f"The components behind a {type(self).__name__} cannot be reordered: its parameters are opaque."
        )

    def squared_length(self, about: Tree, change: Tree, shares: Array) -> Array:
        """About twice the KL divergence that a small change makes, as far as that is known without the data."""
        return jnp.asarray(sum(jnp.sum(jnp.square(leaf)) for leaf in jax.tree.leaves(change)))
