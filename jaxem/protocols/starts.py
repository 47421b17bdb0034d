"""What the search for good starts asks of a model with components.

u is the number of `Observations`. The search works on a sample of large data, so it can afford (k, u) arrays.
"""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.data.rows import Rows
from jaxem.numerics.pytree import Node, Tree


class Observations(Node):
    """The things that each belong to one component: a mixture's rows, or a sequence's time steps.

    Attributes:
        x: The family's observations, one a row.
        weights: (u,).
        labels: (u,) known components with -1 for unknown, or None.
    """

    x: Tree
    weights: Array
    labels: Array | None = None


class Guide(Node):
    """A partition of the observations, which holds them in their components for the first steps of a run.

    Attributes:
        owner: (u,) each observation's component.
        held: (u,) which are held. The others follow the posterior, among the components that are not `closed`.
        closed: (k,) the components that start anew, from just the observations that are held in them.
        weights: (u,) factors on the observations' weights, or None.
    """

    owner: Array
    held: Array
    closed: Array
    weights: Array | None = None

    def map_rows(self, function: Callable[[Array], Array]) -> "Guide":
        """With the function applied to each array that has an entry for each observation."""
        return jax.tree.map(function, self.replace(closed=None)).replace(closed=self.closed)

    def bars(self) -> Array:
        """(k, u) which components each observation is kept from."""
        index = jnp.arange(len(self.closed), dtype=self.owner.dtype)
        return jnp.where(self.held[None], index[:, None] != self.owner[None], self.closed[:, None])


class Merges(Node):
    """Two trials for each component of a variational fit: uniting it with a partner, and leaving it out.

    Attributes:
        components: The k unions.
        loss: (2, k) by how many nats each trial explains the observations worse.
        saving: (2, k) by how many nats each trial lowers the KL divergence from the prior.
    """

    components: Tree
    loss: Array
    saving: Array


class Starts(Node, abc.ABC):
    """How a `model` is started from a partition of its observations, and how the search scores its fits."""

    model: Any

    @abc.abstractmethod
    def guided(self, rows: Rows, guide: Guide) -> Rows:
        """The rows, with their observations held in the components of a partition."""

    def before_guide(self, params: Tree) -> Tree:
        """Parameters from which EM can follow any partition."""
        return params

    @abc.abstractmethod
    def after_guide(self, params: Tree, rows: Rows, key: Array) -> Tree:
        """A fit to a partition, smoothed so that EM can leave that partition."""

    @abc.abstractmethod
    def assess(self, params: Tree, rows: Rows) -> tuple[Array, Array]:
        """The weighted log-likelihood, and (k, u) log p(x, z) of each observation."""

    def in_context(self, rows: Rows, misfit: Array) -> Array:
        """(u,) each observation's misfit, averaged with that of the ones that are likely to share its component."""
        return misfit

    @abc.abstractmethod
    def subsample(self, params: Tree, rows: Rows, size: int, key: Array) -> Rows:
        """An unsharded importance sample of about `size`. It favours what `params` explain badly or find rare."""

    # For a variational model.

    def merges(self, params: Tree, rows: Rows, partner: Array) -> Merges:
        """The `Merges` in which component j is united with component `partner[j]`."""
        raise NotImplementedError

    def merged(self, params: Tree, merges: Merges, partner: Array, unites: Array, leaves: Array) -> Tree:
        """Carry out some trials. Of the (k,) masks, `unites` absorb their partners, and `leaves` are dropped."""
        raise NotImplementedError

    def ordered(self, params: Tree) -> Tree:
        """The components in their best order, if that matters."""
        return params
