"""A user's own pytrees and functions: values, observations, and the modules of neural networks."""

import functools
import numbers
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.numerics.checks import as_floats
from jaxem.numerics.control import runs_now
from jaxem.numerics.pytree import Tree


@jax.tree_util.register_static
class Constant:
    """A leaf that is no parameter, such as an activation function, moved into the tree's structure.

    It can be called and tested like its value, so a module that holds one still works.
    """

    def __init__(self, value: Any) -> None:
        self.value, self._identity = value, _identity(value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return repr(self.value)


def _identity(value: Any) -> Any:
    """What constants are compared by. Each call of an `init` makes its lambdas anew, and they must count as equal."""
    if isinstance(value, functools.partial):
        return _identity(value.func), *map(_identity, value.args), *map(_identity, value.keywords.items())
    if isinstance(value, types.FunctionType) and "<locals>" in value.__qualname__:
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, *map(_by_value_or_address, [*captured, value.__defaults__])
    return _by_value_or_address(value)


def _by_value_or_address(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


def as_value_tree(tree: Tree, source: str = "The values") -> Tree:
    """Float arrays and `Constant`s. A list of numbers is an array, while a list of layers keeps its structure."""

    def convert(node: Any) -> Any:
        if _is_module(node):
            return jax.tree.map_with_path(functools.partial(_module_leaf, source, type(node).__name__), node)
        if callable(node) or isinstance(node, str):
            return Constant(node)
        try:
            return as_floats(node)
        except (TypeError, ValueError) as error:
            kind = getattr(node, "dtype", type(node).__name__)
            raise ValueError(f"{source} must be a pytree of floats, but a leaf is a {kind}.") from error

    return jax.tree.map(convert, tree, is_leaf=lambda node: _is_numbers(node) or _is_module(node))


def map_values(read: Callable[[Tree], Tree], values: Tree, k: int) -> Tree:
    """`vmap` of a function that reads a user's values, over their k states. It still checks concrete ones."""
    values = as_value_tree(values)
    if any(leaf.shape[:1] != (k,) for leaf in jax.tree.leaves(values)):
        shapes = jax.tree.map(jnp.shape, values)
        raise ValueError(f"Each of these values needs a first axis for the {k} states, but their shapes are {shapes}.")
    if not runs_now(values):
        return jax.vmap(read)(values)
    each = [read(jax.tree.map(lambda leaf, j=j: np.asarray(leaf)[j], values)) for j in range(k)]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)


def _is_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(isinstance(item, numbers.Number) or _is_numbers(item) for item in node)


def _is_module(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("equinox"), "Module", ()))


def _module_leaf(source: str, module: str, path: Any, leaf: Any) -> Any:
    """By equinox's convention only arrays are parameters, and a plain number is a setting."""
    if not isinstance(leaf, Array | np.ndarray):
        return Constant(leaf)
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        raise ValueError(
            f"{source} must be a pytree of floats, but {module}{jax.tree_util.keystr(path)} holds {leaf.dtype}. "
            "Make it a static field, or keep it outside the module."
        )
    return as_floats(leaf)


def call_user(name: str, function: Callable[..., Any], *args: Any) -> Any:
    """A user's function, on arguments with their constants put back. Says so if JAX cannot trace it."""
    args = jax.tree.map(
        lambda leaf: leaf.value if isinstance(leaf, Constant) else leaf,
        args,
        is_leaf=lambda node: isinstance(node, Constant),
    )
    try:
        return function(*args)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            f"{name} cannot be traced by JAX: {str(error).splitlines()[0].rstrip('.')}. Write it, and any module that "
            "it calls, with jax.numpy in place of NumPy, and jnp.where in place of if."
        ) from error


def as_scalar(name: str, value: Any, dtype: Any) -> Array:
    """The one number that a user's function has to return."""
    if not isinstance(value, Array | np.ndarray | np.generic | float | int):
        raise ValueError(f"{name} must return a scalar, not a {type(value).__name__}.")
    if np.size(value) != 1:
        raise ValueError(f"{name} must return a scalar, not shape {np.shape(value)}. Sum its entries.")
    return jnp.asarray(value, dtype).reshape(())


def cast_floats(tree: Tree, dtype: Any) -> Tree:
    """Floats in the type of the computation. Integers stay as they are, since a user may index with them."""
    return jax.tree.map(lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, tree)


def as_rows(x: Tree, dtype: Any) -> Tree:
    """Observations for a user's function. A lone 1-D array is one column."""
    return cast_floats(x[:, None] if isinstance(x, jax.Array) and x.ndim == 1 else x, dtype)
