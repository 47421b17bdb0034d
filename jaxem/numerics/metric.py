"""Coordinates around some parameters, in which a step of 1 is what one observation can just detect."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.numerics.linalg import diagonal, invert_unit_lower, ldl, matvec
from jaxem.numerics.pytree import Node, Stats, Tree, epsilon, static, zeros_like


class Scaling(Node):
    """The coordinates of one part of the parameters.

    Attributes:
        exact: Whether the part's `maximize` is a whole M-step, and not just a proposal.
        family, about: The family that knows the units, and its parameters. None leaves steps as they are.
    """

    exact: bool = static()
    family: Any = None
    about: Tree = None

    def unwhiten(self, step: Tree) -> Tree:
        """The change of the leaves for a step in these coordinates. Linear."""
        if self.family is None:
            return step
        # Unlike components come without their k axis.
        return _shaped(self.family.unstandardize(self.about, _shaped(step, self.about)), step)

    def whiten(self, change: Tree) -> Tree:
        """The inverse of `unwhiten`."""
        if self.family is None:
            return change
        return _shaped(self.family.standardize(self.about, _shaped(change, self.about)), change)


class Information(Node):
    """Coordinates from the information in the data, for b independent blocks of p parameters.

    Attributes:
        count: (b,) the weight behind each block.
        unwhitening, whitening: (b, p, p), or (b, p) diagonals. C Cᵀ inverts the information per unit weight, Wᵀ W.
        newton: (b, p) Newton's step, in these coordinates.
        determined: (b, p) which coordinates the data determine. The others serve standard errors, but take no step.
        shear: (b, p, p) N, if the information is that of centred leaves: a change of them is (I + N) times it, raw.
        custom: Whether the leaves are a user's own.
    """

    count: Array
    unwhitening: Array
    whitening: Array
    newton: Array
    determined: Array
    shear: Any = None
    custom: bool = static(default=False)

    exact = False

    @classmethod
    def of(cls, total: Array, score: Array, count: Array, free: Any = True, damping: Any = 0.0) -> "Information":
        """From the summed score (b, p), and information (b, p, p) or its diagonal. Only `free` entries move."""
        count = jnp.where(count > 0, count, 1)
        variance = (total if total.ndim == 2 else diagonal(total)) / count[:, None]
        moves = free & (variance > jnp.finfo(total.dtype).tiny)
        spread = jnp.sqrt(jnp.where(moves, variance, 1))
        whitening, unwhitening = jnp.where(moves, spread, 0), jnp.where(moves, 1 / spread, 0)
        if total.ndim == 3:
            p = total.shape[-1]
            damping = jnp.maximum(damping, jnp.full((len(total), 1), 8 * p * epsilon(total), total.dtype))
            correlation = total / count[:, None, None] * unwhitening[:, None] * unwhitening[:, :, None]
            lower, pivots = ldl(
                jnp.where(jnp.eye(p, dtype=bool)[None], 1 + damping[..., None], correlation), damping / 2
            )
            root = jnp.sqrt(jnp.maximum(pivots, damping))
            unwhitening = unwhitening[:, :, None] * invert_unit_lower(lower).mT / root[:, None]
            whitening = root[:, :, None] * lower.mT * whitening[:, None]
        return cls(count, unwhitening, whitening, _apply(_transposed(unwhitening), score / count[:, None]), moves)

    def unwhiten(self, step: Tree) -> Tree:
        return self._raw(self._flat(step), step)

    def whiten(self, change: Tree) -> Tree:
        return _unflatten_blocks(self._standard(change), change)

    def squared_length(self, change: Tree) -> Array:
        """Summed over the blocks, each times its weight."""
        return jnp.sum(self.count[:, None] * jnp.square(self._standard(change)))

    def advance(self, about: Tree) -> Tree:
        """The parameters after Newton's step."""
        old = self._flat(about)
        new = old + _apply(self.unwhitening, self.newton)
        if self.shear is not None:  # the intercept follows the coefficients as they were rounded
            new += matvec(self.shear, new - old)
        return _unflatten_blocks(new, about)

    def solve(self, gradient: Tree) -> Tree:
        """The inverse of the summed information, applied to a gradient with respect to the leaves."""
        flat = self._flat(gradient)
        flat = flat if self.shear is None else flat + matvec(self.shear.mT, flat)
        step = _apply(_transposed(self.unwhitening), flat / self.count[:, None])
        return self._raw(jnp.where(self.determined, step, 0), gradient)

    def _flat(self, tree: Tree) -> Array:
        return flatten_blocks(tree, len(self.count))

    def _standard(self, change: Tree) -> Array:
        flat = self._flat(change)
        return _apply(self.whitening, flat if self.shear is None else flat - matvec(self.shear, flat))

    def _raw(self, step: Array, like: Tree) -> Tree:
        flat = _apply(self.unwhitening, step)
        return _unflatten_blocks(flat if self.shear is None else flat + matvec(self.shear, flat), like)


class Informed(abc.ABC):
    """A family or gate whose units depend on the data, so that it takes them from its statistics."""

    @abc.abstractmethod
    def information(self, about: Tree, stats: Stats) -> Scaling | Information: ...


class Preconditioner(Node):
    """The coordinates of a whole model.

    Attributes:
        blocks: The parameters, with a `Scaling` or an `Information` in the place of each part.
    """

    blocks: Tree

    def unwhiten(self, step: Tree) -> Tree:
        """The change of the leaves for a step in these coordinates. Linear."""
        return self._map(lambda block, part: block.unwhiten(part), step)

    def whiten(self, change: Tree) -> Tree:
        """The inverse of `unwhiten`."""
        return self._map(lambda block, part: block.whiten(part), change)

    def for_optimizer(self, minibatches: bool) -> "Preconditioner":
        """Without the directions that the data leave open, and with networks left as their users wrote them.

        Optimizers were made for those, and a network's scores cost far more than its gradient. On minibatches,
        where no step is checked, all of a user's own parameters are left so.
        """

        def adapt(block: Scaling | Information) -> Scaling | Information:
            if isinstance(block, Scaling):
                return block
            if block.unwhitening.ndim == 2 or (block.custom and minibatches):
                return Scaling(exact=False)
            return block.replace(unwhitening=jnp.where(block.determined[:, None], block.unwhitening, 0))

        return Preconditioner(self._map(adapt))

    def merge(self, exact: Tree, iterative: Tree) -> Tree:
        """The parts with an exact M-step from one tree, and the others from another."""
        return self._map(lambda block, first, second: first if block.exact else second, exact, iterative)

    def merge_plain(self, plain: Tree, others: Tree) -> Tree:
        """The parts with neither an M-step nor an `Information` from one tree, and the others from another."""
        return self._map(lambda p, a, b: a if isinstance(p, Scaling) and not p.exact else b, plain, others)

    def informed(self, tree: Tree, function: Callable[[Information, Tree], Tree] = lambda _, part: part) -> Tree:
        """`function` of the parts that have an `Information`, and zeros for the others."""
        return self._map(lambda p, part: function(p, part) if isinstance(p, Information) else zeros_like(part), tree)

    def informed_length(self, change: Tree) -> Array | float:
        """The squared length of the parts that have an `Information`, times the total weight."""
        lengths = self._map(lambda p, part: p.squared_length(part) if isinstance(p, Information) else 0.0, change)
        return sum(jax.tree.leaves(lengths))

    def _map(self, function: Callable[..., Tree], *trees: Tree) -> Tree:
        return jax.tree.map(function, self.blocks, *trees, is_leaf=is_block)


class _Copies(Node):
    """The units of copies of a family, which `vmap` has stacked."""

    families: Any

    def standardize(self, about: Tree, change: Tree) -> Tree:
        return jax.vmap(type(self.families).standardize)(self.families, about, change)

    def unstandardize(self, about: Tree, step: Tree) -> Tree:
        return jax.vmap(type(self.families).unstandardize)(self.families, about, step)


def is_block(node: Any) -> bool:
    return isinstance(node, Scaling | Information)


def joined(blocks: Tree) -> Tree:
    """Coordinates that `vmap` has stacked, as those of the stacked parameters. Other leaves stay as they are."""

    def join(block: Any) -> Any:
        if isinstance(block, Information):
            shape = block.count.shape
            return jax.tree.map(lambda a: jnp.broadcast_to(a, shape + a.shape[2:]).reshape(-1, *a.shape[2:]), block)
        return block.replace(family=_Copies(block.family)) if is_block(block) and block.family is not None else block

    return jax.tree.map(join, blocks, is_leaf=is_block)


def scaling_of(family: Any, about: Tree, stats: Stats) -> Scaling | Information:
    return family.information(about, stats) if isinstance(family, Informed) else Scaling(family.exact, family, about)


def flatten_blocks(tree: Tree, blocks: int) -> Array:
    """(b, p) all entries of each block, in the order of the leaves."""
    return jnp.concatenate([leaf.reshape(blocks, leaf.size // blocks) for leaf in jax.tree.leaves(tree)], axis=1)


def _unflatten_blocks(flat: Array, like: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(like)
    parts = jnp.split(flat, np.cumsum([leaf.size // len(flat) for leaf in leaves[:-1]], dtype=int), axis=1)
    return jax.tree.unflatten(structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)])


def _transposed(matrix: Array) -> Array:
    return matrix if matrix.ndim == 2 else matrix.mT


def _apply(matrix: Array, vector: Array) -> Array:
    return matrix * vector if matrix.ndim == 2 else matvec(matrix, vector)


def _shaped(tree: Tree, like: Tree) -> Tree:
    return jax.tree.map(lambda leaf, other: leaf.reshape(other.shape), tree, like)
