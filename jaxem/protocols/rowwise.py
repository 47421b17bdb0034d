"""The protocol of models whose rows are independent of each other."""

import abc
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxem.data.rows import Rows
from jaxem.data.tiling import Tile
from jaxem.numerics.pytree import Tree
from jaxem.numerics.simplex import softmax
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.family import Kernel
from jaxem.protocols.model import Statistics, Update

Assign = Callable[[Array, Tile], tuple[Array, Array]]
"""From a tile's (k, t) log p(x, z): q times the rows' weights, and each row's term of -F."""


def posterior_assignment(logits: Array, tile: Tile) -> tuple[Array, Array]:
    """The default `Assign`: the exact E-step."""
    return softmax(logits, tile.weights)


class RowwiseModel(ComponentModel):
    """Each row has one component, independently of the others, so an algorithm may choose q row by row."""

    sequential = False

    @abc.abstractmethod
    def statistics(
        self, params: Tree, rows: Rows, about: Tree = None, assign: Assign = posterior_assignment
    ) -> Statistics:
        """`Model.statistics`, with q from `assign`."""

    @abc.abstractmethod
    def update(self, params: Tree, rows: Rows, assign: Assign = posterior_assignment, **options: Any) -> Update:
        """`Model.update`, with q from `assign`."""

    @abc.abstractmethod
    def joint(self, params: Tree, kernel: Kernel) -> Callable[[Tile, Tree], Array]:
        """The function from a tile, and the kernel's view of it, to (k, t) log p(x, z)."""

    @abc.abstractmethod
    def mixing_sums(self, about: Tree, tile: Tile, q: Array) -> Tree:
        """A tile's `Statistics.mixing`, for (k, t) responsibilities that include the rows' weights."""

    @abc.abstractmethod
    def map_joint(self, params: Tree, rows: Rows, function: Callable[[Array], Tree], precise: bool = False) -> Tree:
        """`function` of each tile's (k, t) log p(x, z), for all rows."""
