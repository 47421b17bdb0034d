"""Gaussians of several covariance structures as one family, so that one compiled fit serves them all.

Most of a compilation goes into the search, the driver and the passes, none of which depends on the structure.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.family import Estimate, Family
from jaxem.core.kernel import Kernel, Stats
from jaxem.core.pytree import Tree, static
from jaxem.families.gaussian import Gaussian
from jaxem.families.gaussian_params import GaussianParams


def kinship(family: Family, x: Tree) -> Hashable | None:
    """What families must have in common to be merged; None for one that cannot be. `x` is as it observes them."""
    if type(family) is not Gaussian or family.fixed:
        return None
    return family.missing, family.has_slopes, family.min_rows(x)


class AnyStructure(Gaussian):
    """`members[choice]`, with its parameters packed into one row. It serves only the default `fit`.

    Attributes:
        layouts: The structure and the shapes of each member's parameters.
    """

    _: dataclasses.KW_ONLY
    members: tuple[Gaussian, ...]
    choice: Any
    layouts: tuple[tuple[Any, tuple[tuple[int, ...], ...]], ...] = static()

    @classmethod
    def of(cls, members: Sequence[Gaussian], x: Tree, k: int) -> "AnyStructure":
        def layout(member: Gaussian) -> tuple[Any, tuple[tuple[int, ...], ...]]:
            blank = jax.eval_shape(lambda x: member.blank(x, x[:, 0], k, jax.random.key(0)), x)
            return jax.tree.structure(blank), tuple(leaf.shape for leaf in jax.tree.leaves(blank))

        first, layouts = members[0], tuple(map(layout, members))
        return cls(first.covariance, missing=first.missing, members=tuple(members), choice=0, layouts=layouts)

    def choose(self, choice: int, member: Gaussian) -> "AnyStructure":
        """This family at `member`, which differs from the one in its place only in its numbers."""
        members = (*self.members[:choice], member, *self.members[choice + 1 :])
        return self.replace(members=members, choice=np.int32(choice))

    def unpack(self, row: Array, choice: int) -> Tree:
        """A member's own parameters."""
        structure, shapes = self.layouts[choice]
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        leaves = [row[0, end - math.prod(shape) : end].reshape(shape) for end, shape in zip(ends, shapes, strict=True)]
        return structure.unflatten(leaves)

    def _pack(self, params: Tree) -> Array:
        size = max(sum(map(math.prod, shapes)) for _, shapes in self.layouts)
        row = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(params)])
        return jnp.pad(row, (0, size - len(row)))[None]

    def _switch(self, function: Callable[..., Any], *rows: Array) -> Any:
        """`function` of the chosen member, and of the rows as its parameters."""

        def branch(choice: int) -> Callable[[], Any]:
            return lambda: function(self.members[choice], *(self.unpack(row, choice) for row in rows))

        return lax.switch(self.choice, [branch(choice) for choice in range(len(self.members))])

    def _unshared(self, row: Array) -> GaussianParams:
        """The components with a covariance each, which gives the same statistics."""

        def widen(_: Gaussian, params: Tree) -> GaussianParams:
            plain, shape = params.plain, params.mean.shape
            slopes = None if plain.slopes is None else jnp.broadcast_to(plain.slopes, (*shape, shape[1]))
            return GaussianParams(plain.mean, jnp.broadcast_to(plain.log_scale, shape), slopes)

        return self._switch(widen, row)

    def kernel(self, params: Array) -> Kernel:
        return super().kernel(self._unshared(params))

    def fast_kernel(self, params: Array, log_weights: Array, precise: bool) -> tuple[Kernel, Array] | None:
        return super().fast_kernel(self._unshared(params), log_weights, precise)

    def maximize(self, about: Array, stats: Stats) -> Estimate:
        def step(member: Gaussian, about: Tree) -> Estimate:
            best = member.maximize(about, stats)
            floored = jnp.broadcast_to(best.floored, stats["count"].shape).astype(jnp.int32)
            return Estimate(self._pack(best.params), floored, jnp.asarray(best.rough))

        return self._switch(step, about)

    def log_prior(self, params: Array) -> Array | float:
        if all(member.prior is None for member in self.members):
            return 0.0
        return self._switch(lambda member, own: member.log_prior(own) + jnp.zeros_like(own.mean[:, 0]), params)

    def num_params(self, params: Array) -> Array:
        return self._switch(lambda member, own: jnp.asarray(member.num_params(own), jnp.int32), params)

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> Array:
        return self._switch(lambda member: self._pack(member.blank(x, weights, k, key)))

    def squared_length(self, about: Array, change: Array, shares: Array) -> Array:
        return self._switch(lambda member, *pair: member.squared_length(*pair, shares), about, change)
