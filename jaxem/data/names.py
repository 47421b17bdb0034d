"""Parameters remember the column names of the frames that they were fitted to, so later frames are read by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax

from jaxem.data.frames import is_frame, names_of, with_columns
from jaxem.numerics.pytree import Params, Tree, static

T = TypeVar("T")

Names = dict[str, tuple[str, ...]]
"""The columns of each frame by its place in the data, such as "x", "x[0]" for a regression's covariates, or "gate"."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Remembered:
    """Names as part of a tree's structure.

    No names equal any names, so that parameters from a frame and from an array meet in `jax.tree.map` and in loops.
    """

    names: Names

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Remembered) and (not self.names or not other.names or self.names == other.names)

    def __hash__(self) -> int:
        return 0


class NamedParams(Params):
    """The parameters of a whole model."""

    _remembered: _Remembered = static(default=_Remembered({}), kw_only=True, repr=False)

    @property
    def column_names(self) -> Names:
        """The columns that the values refer to. Empty after a fit to arrays, or with a family that has its own."""
        return dict(self._remembered.names)


def names_in(params: Tree) -> Names:
    return params.column_names if isinstance(params, NamedParams) else {}


def with_names(tree: T, names: Mapping[str, Any]) -> T:
    """The tree, such as a `Result`, with these names on all the parameters in it."""
    if not names:
        return tree
    remembered = _Remembered({place: tuple(columns) for place, columns in names.items()})

    def is_params(node: Any) -> bool:
        return isinstance(node, NamedParams)

    return jax.tree.map(lambda n: n.replace(_remembered=remembered) if is_params(n) else n, tree, is_leaf=is_params)


def match(tree: Tree, names: Names, place: str = "x") -> Tree:
    """The tree with each frame's columns in the order of `names`. A frame at a new place adds its own to them."""
    if is_frame(tree):
        own = names_of(tree)
        known = names.setdefault(place, own)
        nameless = set(own).isdisjoint(known) and (_are_numbered(own) or _are_numbered(known))
        if own == known or nameless:
            return tree
        try:
            return with_columns(tree, known)
        except ValueError as error:
            raise ValueError(f"{error} Columns are matched by name; to go by position, pass an array.") from None
    if type(tree) is tuple:
        return tuple(match(part, names, f"{place}[{j}]") for j, part in enumerate(tree))
    if isinstance(tree, Mapping):
        parts = {key: match(part, names, f"{place}[{key!r}]") for key, part in tree.items()}
        return tree if all(parts[key] is part for key, part in tree.items()) else parts
    return tree


def _are_numbered(names: tuple[str, ...]) -> bool:
    """Whether these are the labels that pandas gives to the columns of an array."""
    return names == tuple(map(str, range(len(names))))
