"""Coordinates around some parameters, in which a step of 1 is what one observation can just detect."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.kernel import Stats
from jaxem.core.linalg import diagonal, invert_unit_lower, ldl, matvec
from jaxem.core.pytree import Node, Tree, epsilon, static, zeros_like

MOST_COUPLED = 32  # larger blocks of scores are scaled entry by entry


class Patch(Node):
    """The coordinates of one part of the parameters.

    Attributes:
        exact: Whether the part's `maximize` is a whole M-step, and not just a proposal.
        family, about: The family that knows the units, and its parameters. None leaves steps as they are.
    """

    exact: bool = static()
    family: Any = None
    about: Tree = None

    def color(self, step: Tree) -> Tree:
        """The change of the leaves for a step in these coordinates. Linear."""
        if self.family is None:
            return step
        # Unlike components come without their k axis.
        return _shaped(self.family.unstandardize(self.about, _shaped(step, self.about)), step)


class Information(Node):
    """Coordinates from the information in the data, for b independent blocks of p parameters.

    Attributes:
        count: (b,) the weight behind each block.
        colouring, whitening: (b, p, p), or (b, p) diagonals. C Cᵀ inverts the information per unit weight, Wᵀ W.
        shear: (p, p) N, if the information is that of centred leaves: a change of them is (I + N) times it, raw.
    """

    count: Array
    colouring: Array
    whitening: Array
    shear: Any = None

    exact = False

    @classmethod
    def of(cls, total: Array, count: Array, free: Any = True, damping: float = 0.0, shear: Any = None) -> "Information":
        """From the summed information (b, p, p) or its diagonal. Entries that are not `free` do not move."""
        count = jnp.where(count > 0, count, 1)
        variance = (total if total.ndim == 2 else diagonal(total)) / count[:, None]
        moves = free & (variance > jnp.finfo(total.dtype).tiny)
        spread = jnp.sqrt(jnp.where(moves, variance, 1))
        spread, unit = jnp.where(moves, spread, 0), jnp.where(moves, 1 / spread, 0)
        if total.ndim == 2:
            return cls(count, unit, spread)
        p = total.shape[-1]
        damping = max(damping, 8 * p * epsilon(total))
        correlation = total / count[:, None, None] * unit[:, None] * unit[:, :, None]
        lower, pivots = ldl(jnp.where(jnp.eye(p, dtype=bool), 1 + damping, correlation), damping / 2)
        root = jnp.sqrt(jnp.maximum(pivots, damping))
        colouring = unit[:, :, None] * invert_unit_lower(lower).mT / root[:, None]
        return cls(count, colouring, root[:, :, None] * lower.mT * spread[:, None], shear)

    def color(self, step: Tree) -> Tree:
        return self._raw(_apply(self.colouring, self._flat(step)), step)

    def squared_length(self, change: Tree) -> Array:
        """Summed over the blocks, each times its weight."""
        flat = self._flat(change)
        centred = flat if self.shear is None else flat - matvec(self.shear, flat)
        return jnp.sum(self.count[:, None] * jnp.square(_apply(self.whitening, centred)))

    def newton(self, about: Tree, score: Array) -> Tree:
        """`about` after Newton's step, for the (b, p) summed score of the centred leaves."""
        return jax.tree.map(jnp.add, about, self._raw(self._solve(score), about))

    def solve(self, gradient: Tree) -> Tree:
        """The inverse of the summed information, applied to a gradient with respect to the leaves."""
        flat = self._flat(gradient)
        return self._raw(self._solve(flat if self.shear is None else flat + matvec(self.shear.T, flat)), gradient)

    def _solve(self, score: Array) -> Array:
        transposed = self.colouring if self.colouring.ndim == 2 else self.colouring.mT
        return _apply(self.colouring, _apply(transposed, score / self.count[:, None]))

    def _flat(self, tree: Tree) -> Array:
        return flatten_blocks(tree, len(self.count))

    def _raw(self, flat: Array, like: Tree) -> Tree:
        flat = flat if self.shear is None else flat + matvec(self.shear, flat)
        leaves, structure = jax.tree.flatten(like)
        parts = jnp.split(flat, np.cumsum([leaf.size // len(flat) for leaf in leaves[:-1]], dtype=int), axis=1)
        return jax.tree.unflatten(
            structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        )


class Informed(abc.ABC):
    """A family or gate whose units depend on the data, so that it takes them from its statistics."""

    @abc.abstractmethod
    def information(self, about: Tree, stats: Stats) -> Patch | Information: ...


class Chart(Node):
    """The coordinates of a whole model.

    Attributes:
        patches: The parameters, with a `Patch` or an `Information` in the place of each part.
    """

    patches: Tree

    def color(self, step: Tree) -> Tree:
        """The change of the leaves for a step in these coordinates. Linear."""
        return self._map(lambda patch, part: patch.color(part), step)

    def merge(self, exact: Tree, iterative: Tree) -> Tree:
        """The parts with an exact M-step from one tree, and the others from another."""
        return self._map(lambda patch, first, second: first if patch.exact else second, exact, iterative)

    def informed(self, tree: Tree, function: Callable[[Information, Tree], Tree] = lambda _, part: part) -> Tree:
        """`function` of the parts that have an `Information`, and zeros for the others."""
        return self._map(lambda p, part: function(p, part) if isinstance(p, Information) else zeros_like(part), tree)

    def informed_length(self, change: Tree) -> Array | float:
        """The squared length of the parts that have an `Information`, times the total weight."""
        lengths = self._map(lambda p, part: p.squared_length(part) if isinstance(p, Information) else 0.0, change)
        return sum(jax.tree.leaves(lengths))

    def _map(self, function: Callable[..., Tree], *trees: Tree) -> Tree:
        return jax.tree.map(function, self.patches, *trees, is_leaf=lambda node: isinstance(node, Patch | Information))


def patch_of(family: Any, about: Tree, stats: Stats) -> Patch | Information:
    return family.information(about, stats) if isinstance(family, Informed) else Patch(family.exact, family, about)


def flatten_blocks(tree: Tree, blocks: int) -> Array:
    """(b, p) all entries of each block, in the order of the leaves."""
    return jnp.concatenate([leaf.reshape(blocks, leaf.size // blocks) for leaf in jax.tree.leaves(tree)], axis=1)


def score_sums(scores: Array, q: Array, weights: Array) -> Stats:
    """From (b, p, t) scores: their sum under q, and the sum of their squares under `weights`, both (b, t)."""
    usable = jnp.isfinite(scores).all(1)
    scores = jnp.where(usable[:, None], scores, 0)
    weighted = weights[:, None] * scores
    return {
        "score": jnp.sum(q[:, None] * scores, -1),
        "squares": weighted @ scores.mT if scores.shape[1] <= MOST_COUPLED else jnp.sum(weighted * scores, -1),
        "unusable": jnp.sum(jnp.where(usable, 0, q), -1),
    }


def score_information(about: Tree, stats: Stats, count: Array, free: Any = True) -> Information:
    """The information as the spread of the scores (Berndt, Hall, Hall and Hausman, 1974)."""
    squares = stats["squares"]
    if squares.ndim == 2:
        # An entry that hardly matters here, such as the weight of a saturated unit, would get huge steps.
        sizes = [leaf.size // len(count) for leaf in jax.tree.leaves(about)]
        parts = jnp.split(squares, np.cumsum(sizes[:-1], dtype=int), axis=1)
        squares = jnp.concatenate([jnp.maximum(part, 1e-3 * part.mean(1, keepdims=True)) for part in parts], 1)
    return Information.of(squares, count, free, damping=1e-4)


def usable_score(stats: Stats, count: Array) -> Array:
    """The summed score; NaN if most rows have none, so that a broken gradient does not pass for a maximum."""
    return jnp.where((stats["unusable"] > count / 2 + 1e-6 * count.sum())[:, None], jnp.nan, stats["score"])


def _apply(matrix: Array, vector: Array) -> Array:
    return matrix * vector if matrix.ndim == 2 else matvec(matrix, vector)


def _shaped(tree: Tree, like: Tree) -> Tree:
    return jax.tree.map(lambda leaf, other: leaf.reshape(other.shape), tree, like)
