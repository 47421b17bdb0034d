"""A family that is made of other families, and hands most of its work to them."""

import functools
import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.numerics.pytree import Stats, Tree, nodes_where
from jaxem.protocols.family import Family, Values


class Composite(Family):
    """Parameters, values and `stats["members"]` are nested as the `families` are: in a dict or a list."""

    families: Any

    def each(self, function: Callable[..., Any], *nested: Any) -> Any:
        """`function(family, ...)` of each member and its own entries of the nested arguments."""
        return jax.tree.map(function, self.families, *nested, is_leaf=_is_family)

    @property
    def members(self) -> list[Family]:
        return nodes_where(_is_family, self.families)

    def member_params(self, params: Tree) -> Tree:
        """The parameters, or a change of them, as the members take them."""
        return params

    def own_params(self, params: Tree) -> Tree:
        """The inverse of `member_params`."""
        return params

    def member_rows(self, x: Tree) -> Tree:
        """Each member's observations."""
        return x

    def _convert(self, function: Callable[..., Tree], *params: Tree) -> Tree:
        return self.own_params(self.each(function, *map(self.member_params, params)))

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return all(member.exact for member in self.members)

    @property
    def most_repeats(self) -> int:  # type: ignore[override]
        return max(member.most_repeats for member in self.members)

    def measured(self, x: Tree) -> Tree:
        return self.each(lambda family, x: family.measured(x), self.member_rows(x))

    def with_floor(self, stats: Stats, floor: Tree) -> Stats:
        if floor is None:
            return stats
        return stats | {"members": self.each(lambda family, *own: family.with_floor(*own), stats["members"], floor)}

    def loosen(self, params: Tree) -> Tree:
        return self._convert(lambda family, own: family.loosen(own), params)

    def seed_rows(self, x: Tree) -> int | None:
        return max(jax.tree.leaves(self.each(lambda family, x: family.seed_rows(x), self.member_rows(x))), default=None)

    def values(self, params: Tree) -> Values:
        return self._convert(lambda family, own: family.values(own), params)

    def stored_values(self, params: Tree) -> Values:
        return self._convert(lambda family, own: family.stored_values(own), params)

    def num_params(self, params: Tree) -> Array:
        return jnp.asarray(total(self.each(lambda family, own: family.num_params(own), self.member_params(params))))

    def map_parts(self, function: Callable[[Family, Tree, Stats], Any], params: Tree, stats: Stats) -> Tree:
        own = self.member_params(params), stats["members"]
        return self.each(lambda family, *own: family.map_parts(function, *own), *own)

    def centred(self, x: Tree, weighting: Tree) -> Self:
        own = self.member_rows(x), self.member_rows(weighting)
        return self.replace(families=self.each(lambda family, *own: family.centred(*own), *own))

    def standardize(self, about: Tree, change: Tree) -> Tree:
        return self._convert(lambda family, *own: family.standardize(*own), about, change)

    def unstandardize(self, about: Tree, step: Tree) -> Tree:
        return self._convert(lambda family, *own: family.unstandardize(*own), about, step)


def total(terms: Tree) -> Any:
    """The sum of the leaves."""
    return functools.reduce(operator.add, jax.tree.leaves(terms))


def _is_family(node: Any) -> bool:
    return isinstance(node, Family)
