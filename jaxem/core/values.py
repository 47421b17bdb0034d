"""A user's own pytrees, of values or of observations, as arrays."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp

from jaxem.core.family import as_floats
from jaxem.core.pytree import Tree


def as_value_tree(tree: Tree) -> Tree:
    """Float arrays. A list of numbers is an array, while a list of arrays, such as layers, keeps its structure."""
    return jax.tree.map(as_floats, tree, is_leaf=_is_numbers)


def _is_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(isinstance(item, numbers.Number) or _is_numbers(item) for item in node)


def cast_floats(tree: Tree, dtype: Any) -> Tree:
    """Floats in the type of the computation. Integers stay as they are, since a user may index with them."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, tree)


def as_rows(x: Tree, dtype: Any) -> Tree:
    """Observations for a user's function. A lone 1-D array is one column."""
    return cast_floats(x[:, None] if isinstance(x, jax.Array) and x.ndim == 1 else x, dtype)
