"""Nested values as a flat list of named numbers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxem.data.arrays import Data
from jaxem.data.frames import is_frame, names_of
from jaxem.families.frame import FrameFamily
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.family import Family, Values

_SYMMETRIC = ("covariance", "scale")
_SLOPES = (jax.tree_util.DictKey("coefficients"),)
_LEADING = {jax.tree_util.DictKey("mean"), jax.tree_util.DictKey("intercept")}


class Entry(NamedTuple):
    component: int
    name: str
    value: float
    error: float


class _Axis(NamedTuple):
    """The names of some columns, and for each its levels or None."""

    names: Sequence[str] = ()
    levels: Sequence[Any] = ()


def entries(model: ComponentModel, values: Values, errors: Values, data: Data) -> list[Entry]:
    """The values by component, without the mirrored half of a matrix, its structural zeros, or padding."""
    found: list[Entry] = []
    for top in sorted(values, key=lambda top: top == "components"):
        leaves = zip(jax.tree.leaves_with_path(values[top]), jax.tree.leaves(errors[top]), strict=True)
        lines = {path[:-1] for path, _ in jax.tree.leaves_with_path(values[top]) if path[-1:] == _SLOPES}
        for (path, value), error in sorted(leaves, key=lambda leaf: _place(leaf[0][0])):
            keys = [jax.tree_util.keystr((key,), simple=True) for key in path]
            if top == "gate" and model.sequential:  # a row for each state that is left
                parts, first, keys, axis = zip(value, error, strict=True), 0, [top, *keys], _Axis()
            elif top != "components":
                by_group = (top, *keys) == ("gate", "weights")
                parts = zip(value.T, error.T, strict=True) if by_group else zip(value, error, strict=True)
                keys, axis, first = [top, *keys], _Axis() if by_group else _axis_of(data.gate), 0
            elif isinstance(values[top], list):  # unlike components, whose values have no axis for k
                parts, first, keys, axis = zip([value], [error], strict=True), int(keys[0]), keys[1:], _axis_of(data.x)
            elif model.num_fitted > model.k:
                found += _within_states(model.family, data.x, keys, value, error)
                continue
            else:
                parts, first, axis = zip(value, error, strict=True), 0, _axis_of_part(model.family, data.x, keys[:-1])
            if path[:-1] in lines and path[-1:] != _SLOPES and not is_frame(data.x):
                axis = _Axis()  # the covariates' names do not suit a value with an entry for each response
            for j, (own, own_error) in enumerate(parts, first):
                found += (Entry(j, *rest) for rest in _numbers(keys, own, own_error, axis))
    return sorted(found, key=lambda entry: entry.component)


def plain_entries(
    values: Values, errors: Values, order: Sequence[str], data: Data
) -> Iterator[tuple[str, float, float]]:
    """The same for a model without components. The rows of an emission's values are named by the observed columns."""
    observed = _axis_of(data.x[-1] if isinstance(data.x, tuple) else data.x)
    for name in order:
        yield from _numbers([name], values[name], errors[name], observed if name.startswith("emission") else _Axis())


def _within_states(mixtures: Any, x: Any, keys: list[str], value: np.ndarray, error: np.ndarray) -> Iterator[Entry]:
    """The entries of one value of the states' mixtures."""
    if keys[0] == "components" and mixtures.inner.alike:
        axis = _axis_of_part(mixtures.inner, x, keys[1:-1])
        parts = [((j, i), [f"components[{i}]", *keys[1:]]) for j, i in np.ndindex(value.shape[:2])]
    else:
        axis, parts = _Axis(), [((j,), keys) for j in range(len(value))]  # type: ignore[misc]
    for index, names in parts:
        yield from (Entry(index[0], *rest) for rest in _numbers(names, value[index], error[index], axis))


def _place(path: tuple[Any, ...]) -> tuple[str, bool]:
    """The values of a part stay together, with its centre first."""
    return jax.tree_util.keystr(path[:-1]), not _LEADING & set(path[-1:])


def _axis_of(x: Any) -> _Axis:
    """The columns of a frame, or of the first of a tuple, such as a regression's covariates."""
    x = x[0] if isinstance(x, tuple) else x
    return _Axis(list(names_of(x)) if is_frame(x) else [])


def _axis_of_part(family: Family, x: Any, keys: list[str]) -> _Axis:
    if isinstance(family, FrameFamily):
        columns = family.columns_of(keys[0])
        return _Axis([column.name for column in columns], [column.levels for column in columns])
    for key in keys:
        x = x.get(key) if isinstance(x, dict) else None
    return _axis_of(x)


def _numbers(keys: list[str], value: np.ndarray, error: np.ndarray, axis: _Axis) -> Iterator[tuple[str, float, float]]:
    """The name, value and error of each entry of one component's array."""
    last = keys[-1] if keys else ""
    columns = np.ndim(value) - 1 if last == "coefficients" else 0  # the axis that the names belong to
    named = np.shape(value)[columns : columns + 1] == (len(axis.names),)
    square = np.ndim(value) == 2 and value.shape == value.T.shape
    symmetric = square and last.endswith(_SYMMETRIC) and np.allclose(value, value.T)
    for index in np.ndindex(np.shape(value)):
        labels = [axis.names[i] if named and (n == columns or symmetric) else str(i) for n, i in enumerate(index)]
        if len(index) == 2:
            i, j = index
            levels = axis.levels[i] if named and axis.levels and not columns else None
            structural = (symmetric or last == "probs") and value[i, j] == error[i, j] == 0
            if structural or (symmetric and j < i) or (levels and j >= len(levels)):
                continue
            labels = [f"{labels[0]} = {levels[j]}"] if levels else labels
        name = ".".join(keys) + (f"[{', '.join(labels)}]" if labels else "")
        yield name, float(value[index]), float(error[index])
