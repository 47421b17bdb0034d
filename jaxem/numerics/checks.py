"""Checks of the sizes, names and arrays that users pass."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.numerics.pytree import Tree, float_type

Faults = dict[str, Array]
"""For each way in which a row can be bad, words that follow "Row 3 ..." and the (n,) mask of such rows."""


def positive_integer(value: Any, name: str, least: int = 1) -> int:
    """A size, which must be known before compiling."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} sets the size of arrays, so it cannot be traced. Close over it or mark it static.")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def one_of(value: Any, choices: Sequence[str], name: str) -> str:
    """An option in lower case."""
    if str(value).lower() not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, not {value!r}.")
    return str(value).lower()


def as_floats(value: Any) -> Array:
    value = jnp.asarray(value)
    return value.astype(float_type(value))


def as_matrix(x: Any, dtype: Any, reader: str) -> Array:
    """(n, d) floats. A 1-D array is one column."""
    if not isinstance(x, Array) or x.ndim > 2 or 0 in x.shape[1:]:
        found = f"shape {x.shape}" if isinstance(x, Array) else f"a {type(x).__name__}"
        advice = " To fit many datasets, use jax.vmap." if isinstance(x, Array) and x.ndim > 2 else ""
        raise ValueError(f"{reader} needs an (n, d) array, but got {found}.{advice}")
    return (x[:, None] if x.ndim == 1 else x).astype(dtype)


def any_in_row(test: Any, x: Tree) -> Array:
    """(n,) whether `test` holds for any entry of the row."""
    masks = [test(leaf).reshape(len(leaf), -1).any(1) for leaf in jax.tree.leaves(x)]
    return jnp.stack(masks).any(0)


def check_names(given: Mapping[str, Any], known: Any, where: str, complete: bool = True) -> None:
    """Raise `ValueError` unless the names are the known ones, or some of them if not `complete`."""
    if set(given) - set(known) or (complete and set(known) - set(given)):
        raise ValueError(f"{where} takes the values {list(known)}, but got {list(given)}.")
