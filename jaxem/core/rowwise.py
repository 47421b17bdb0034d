"""The protocol of models whose rows are independent of each other."""

import abc
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.core.assign import Assign, posterior_assignment, softmax
from jaxem.core.kernel import Kernel
from jaxem.core.latent import ComponentModel
from jaxem.core.model import Statistics, Update
from jaxem.core.pytree import Tree
from jaxem.core.rows import Rows
from jaxem.core.tiling import Tile


class RowwiseModel(ComponentModel):
    """Each row has one component, independently of the others, so an algorithm may choose q row by row."""

    sequential = False

    @abc.abstractmethod
    def statistics(
        self, params: Tree, rows: Rows, about: Tree = None, assign: Assign = posterior_assignment
    ) -> Statistics:
        """As for any model, with q from `assign`."""

    def update(self, params: Tree, rows: Rows, assign: Assign = posterior_assignment, **options: Any) -> Update:
        return super().update(params, rows, assign=assign, **options)

    def assess(self, params: Tree, rows: Rows) -> tuple[Array, Array]:
        logits = self.unit_logits(params, rows)
        return jnp.sum(self.units(rows).weights * softmax(logits)[1]), logits

    @abc.abstractmethod
    def joint(self, params: Tree, kernel: Kernel) -> Callable[[Tile, Tree], Array]:
        """The function from a tile, and the kernel's view of it, to (k, t) log p(x, z)."""

    @abc.abstractmethod
    def mixing_sums(self, about: Tree, tile: Tile, q: Array) -> Tree:
        """A tile's `Statistics.mixing`, for (k, t) responsibilities that include the rows' weights."""

    @abc.abstractmethod
    def map_joint(self, params: Tree, rows: Rows, function: Callable[[Array], Tree], precise: bool = False) -> Tree:
        """`function` of each tile's (k, t) log p(x, z), for all rows."""
