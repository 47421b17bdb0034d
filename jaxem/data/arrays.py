"""Observations with their weights and side information, and their conversion to arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.data.frames import as_numbers, is_frame
from jaxem.data.names import Names, match
from jaxem.data.rounding import check_rounding, narrow_columns, refuse_merged
from jaxem.numerics.pytree import Node, Tree

_FACTORS = ("q", "weights", "labels")  # they only multiply, so rounding cannot destroy them


class Data(Node):
    """Observations `x`, one a row, and what else is known of each row.

    Attributes:
        x: An array with a row per observation, or the pytree of such arrays that the family asks for.
        weights: (n,) frequencies. Weight 3 is the row three times; weight 0 is no row, even if it holds NaN.
        labels: (n,) known components with -1 for unknown, or (n, k) factors on p(x, z).
        gate: What a gate reads: (n, g) inputs or (n,) group numbers; for sequences, those of each step.
        lengths: (n,) true lengths of padded sequences.
    """

    x: Tree
    weights: Any = None
    labels: Any = None
    gate: Any = None
    lengths: Any = None

    def __post_init__(self) -> None:
        # JAX would take each number of a list for a leaf.
        self._set(**{name: _from_list(v, name) for name, v in vars(self).items() if isinstance(v, list)})


class Derived(Node):
    """Observations with what a family has worked out from them. `raw` is the form in which it reads them."""

    raw: Tree


def as_data(data: Any) -> Data:
    """`Data` as it is; anything else is the observations."""
    return data if isinstance(data, Data) else Data(data)


def by_name(data: Any, names: Names, just_gate: bool = False) -> Any:
    """A user's data with the columns of their frames in the order of `names`, to which new frames add their own."""
    if isinstance(data, list) and data and (is_frame(data[0]) or isinstance(data[0], Data | tuple | dict)):
        return [by_name(dataset, names, just_gate) for dataset in data]
    if isinstance(data, Data):
        return data.replace(x=by_name(data.x, names, just_gate), gate=match(data.gate, names, "gate"))
    return data if just_gate and is_frame(data) else match(data, names)


def as_array_data(data: Any) -> Data:
    """`as_data`, with arrays in every field."""
    if not isinstance(data, Data):
        return Data(as_arrays(data))
    return data.replace(**{name: as_arrays(field, name) for name, field in vars(data).items() if field is not None})


def as_arrays(tree: Tree, name: str = "x") -> Tree:
    """Lists and frames become arrays; tuples and dicts keep their structure."""
    if isinstance(tree, jax.Array):
        return _as_array(tree, name)
    return jax.tree.map(lambda leaf: _as_array(leaf, name), tree, is_leaf=lambda leaf: isinstance(leaf, list))


def _from_list(rows: list[Any], name: str) -> Any:
    try:
        return np.asarray(rows)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(rows)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. For several datasets use jaxem.pad.") from error


def _as_array(leaf: Any, name: str) -> Any:
    array = as_unrounded(leaf, name)
    if isinstance(array, jax.Array) or jax.config.read("jax_enable_x64") or array.size == 0:
        return array
    if array.dtype.kind in "iu" and max(int(array.max()), -int(array.min())) > 2**24:
        array = array.astype(float)  # JAX would wrap what does not fit in int32
    return check_rounding(array, name) if array.dtype == np.float64 and name not in _FACTORS else array


def as_unrounded(leaf: Any, name: str = "x") -> Any:
    """One array of real numbers, still in the precision that it came in."""
    if isinstance(leaf, list):
        leaf = _from_list(leaf, name)
    if not isinstance(leaf, jax.Array):
        leaf = as_numbers(leaf) if is_frame(leaf) else _as_numbers(leaf, name)
    if jnp.issubdtype(leaf.dtype, np.complexfloating):
        raise ValueError(f"{name} is complex. Pass its real and imaginary parts as columns.")
    return leaf


def _as_numbers(leaf: Any, name: str) -> np.ndarray:
    array = np.ma.filled(leaf.astype(float), np.nan) if np.ma.isMaskedArray(leaf) else np.asarray(leaf)
    if array.dtype.kind in "OSUT" and array.ndim == 0:
        raise ValueError(
            f"{name} must be an array or a frame, not a {type(leaf).__name__}. Read a file with pandas, make a sparse "
            "matrix dense with .toarray(), and give batches to jaxem.fit_stream."
        )
    if array.dtype.kind in "mM":
        raise ValueError(f"{name} holds dates or durations. Convert them to numbers, such as days since the first.")
    if array.dtype.kind in "OSUT":
        try:
            if hasattr(leaf, "isna"):  # pandas' own NA has no float value
                array = np.where(leaf.isna(), np.nan, array)
            array = array.astype(float)
        except (TypeError, ValueError) as error:
            advice = "For text or categories in a frame, take the family from jaxem.family_for(frame)."
            advice = advice if name == "x" else "Number the categories from 0, as pandas.factorize does."
            raise ValueError(f"{name} must hold numbers, but: {error}. {advice}") from error
    return array


Reread = Callable[[], Data]
"""Gives the user's data as arrays again. Under x64 they keep the precision that they came in."""

_GLANCE = 64  # rows


def refuse_destroyed(data: Data, reread: Reread, model: Any = None) -> None:
    """Raise `ValueError` before a fit, if float32 has merged the values of a whole column."""
    leaves = [leaf for leaf in jax.tree.leaves((data.x, data.gate)) if isinstance(leaf, np.ndarray) and leaf.ndim]
    glances = (leaf[:: max(len(leaf) // _GLANCE, 1)] for leaf in leaves if leaf.dtype == np.float32 and leaf.size)
    if jax.enable_x64.value or not any(narrow_columns(rows).any() for rows in glances):
        return
    with jax.enable_x64(True):
        exact = reread()
    for name in ("x", "gate"):
        for path, leaf in jax.tree.leaves_with_path(vars(exact)[name]):
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiu" and leaf.ndim:
                refuse_merged(leaf.astype(float), functools.partial(column_label, model, name, path))


def column_label(model: Any, field: str, path: Any, column: int) -> str:
    """What a message calls a column of the leaf at `path` in a field of `Data`: by its name, if the family has one."""
    family: Any = getattr(model, "family", None)
    if field == "x" and path and hasattr(family, "columns_of"):
        return f"column {family.columns_of(path[0].key)[column].name!r}"
    return f"column {column} of {field}{jax.tree_util.keystr(path)}"


def pad(datasets: Sequence[Any]) -> Data:
    """Stack datasets of unequal length for `vmap`, filling each up with rows of weight 0.

    >>> pad([[1.0, 2.0, 3.0], [4.0]]).weights
    Array([[1., 1., 1.],
           [1., 0., 0.]], dtype=float32)
    """
    return jax.tree.map(jnp.asarray, _stack(_with_weights(_as_parts(datasets))))


def stacked(sequences: Sequence[Any]) -> Data:
    """`pad`, but with `lengths` in place of a weight for each step, unless the sequences come with such weights.

    The padding is never written, so it takes next to no time and memory.
    """
    parts = _as_parts(sequences)
    lengths = np.array([num_rows(part) for part in parts])
    if not lengths.all() or any(part.weights is not None for part in parts):
        return _stack(_with_weights(parts))
    return _stack(parts).replace(lengths=lengths)


def _as_parts(datasets: Sequence[Any]) -> list[Data]:
    named = by_name(list(datasets), {})
    parts = [as_array_data(dataset) for dataset in named]
    if not parts:
        raise ValueError("pad needs at least one dataset, but the list is empty.")
    for dataset, part in zip(named, parts, strict=True):  # a user's `vmap` could no longer tell
        num_rows(part)
        refuse_destroyed(part, functools.partial(as_array_data, dataset))
    return parts


def _with_weights(parts: list[Data]) -> list[Data]:
    return [
        part.replace(weights=np.ones(num_rows(part), np.float32)) if part.weights is None else part for part in parts
    ]


def _stack(parts: list[Data]) -> Data:
    def stack(*leaves: Any) -> Any:
        if len(shapes := {leaf.shape[1:] for leaf in leaves}) > 1:
            raise ValueError(f"The datasets must have the same columns, but their rows have shapes {shapes}.")
        size, shape = max(map(len, leaves)), shapes.pop()
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return jnp.stack([jnp.pad(leaf, [(0, size - len(leaf))] + [(0, 0)] * len(shape)) for leaf in leaves])
        whole = np.zeros((len(leaves), size, *shape), np.result_type(*{leaf.dtype for leaf in leaves}))
        for row, leaf in zip(whole, leaves, strict=True):
            row[: len(leaf)] = leaf
        return whole

    return jax.tree.map(stack, *parts)


def num_rows(data: Data) -> int:
    """The number of rows, on which all fields must agree."""
    leaves = jax.tree.leaves(data.x)
    if not leaves or any(leaf.ndim == 0 for leaf in leaves):
        raise ValueError("The data must be arrays with one row per observation.")
    n = leaves[0].shape[0]
    for name, field in vars(data).items():
        for leaf in jax.tree.leaves(field):
            if leaf.shape[:1] != (n,) or (name == "weights" and leaf.ndim != 1):
                raise ValueError(f"{name} must have one entry for each of the {n} rows, but has shape {leaf.shape}.")
    return n
