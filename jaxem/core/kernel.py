"""What a family does to one tile of rows."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.linalg import matmul
from jaxem.core.pytree import Node, Tree, static
from jaxem.core.row_sums import sum_rows

Stats = dict[str, Any]


class Kernel(Node, abc.ABC):
    """A family's parameters in the form that a pass needs, worked out once for all its tiles.

    Tiles have their rows on the last axis: (d, t). The methods take them as `view` returns them.
    """

    def view(self, x: Tree) -> Tree:
        """Work on a tile that both `log_prob` and `sums` need."""
        return x

    @abc.abstractmethod
    def log_prob(self, x: Tree) -> Array:
        """(k, t) log densities."""

    def log_joint(self, x: Tree, log_weights: Array) -> Array:
        """`log_prob` plus (k,) log weights."""
        return self.log_prob(x) + log_weights[:, None]

    @abc.abstractmethod
    def sums(self, x: Tree, q: Array) -> Tree:
        """Sums over the tile, for (k, t) responsibilities that include the rows' weights."""

    def statistics(self, sums: Tree) -> Stats:
        """Statistics about these parameters, linear in the summed `sums`. They hold "count": (k,) Σ q."""
        return sums

    def noise(self) -> Array | float:
        """(k,) size of the rounding error that all of a component's log densities share, in nats."""
        return 0.0


class GuardedKernel(Kernel):
    """A kernel that goes to some expense so that rows of density 0 do not turn its gradient into NaN."""

    guarded: bool = static(default=True, kw_only=True)


def is_guarded(node: Any) -> bool:
    return isinstance(node, GuardedKernel)


def unguarded(tree: Tree) -> Tree:
    """The tree with every such kernel in it told to spare that expense."""
    return jax.tree.map(
        lambda node: node.replace(guarded=False) if is_guarded(node) else node, tree, is_leaf=is_guarded
    )


class LinearKernel(Kernel):
    """Log densities that are linear in features of the row: one matrix product each way.

    Attributes:
        coefficients: (k, f). The first feature is the constant 1.
    """

    coefficients: Array

    @abc.abstractmethod
    def view(self, x: Tree) -> Array:
        """(f, t) features, with ones in the first row."""

    def log_prob(self, x: Tree) -> Array:
        return matmul(self.coefficients, x)

    def log_joint(self, x: Tree, log_weights: Array) -> Array:
        is_constant = jnp.arange(self.coefficients.shape[1]) == 0
        return matmul(self.coefficients + jnp.where(is_constant, log_weights[:, None], 0), x)

    def sums(self, x: Tree, q: Array) -> Array:
        """(f, k) weighted sums of the features."""
        if len(x) * len(q) <= 8:  # too thin for a matrix product to pay
            return sum_rows(x[:, None] * q)
        return x @ q.T
