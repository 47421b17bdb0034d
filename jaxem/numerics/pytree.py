"""Immutable records that are pytrees, and arithmetic on whole trees."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Tree = Any
T = TypeVar("T")


Stats = dict[str, Any]


def static(**options: Any) -> Any:
    """A field that is part of the tree's structure, so that changing it compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


def _getter(names: list[str]) -> Callable[[dict[str, Any]], tuple[Any, ...]]:
    """Reads a tuple of entries. Every call of a compiled function flattens its arguments, so it must be quick."""
    if len(names) > 1:
        return operator.itemgetter(*names)
    return (lambda state: (state[names[0]],)) if names else (lambda _: ())


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
class Node:
    """Subclasses are frozen dataclasses and pytrees.

    JAX rebuilds them without calling `__init__`, so `__post_init__` only sees what a user passed.
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        dynamic = [field.name for field in fields if not field.metadata.get("static")]
        structural = [field.name for field in fields if field.metadata.get("static")]
        get_dynamic, get_structural = _getter(dynamic), _getter(structural)

        def flatten(node: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
            return get_dynamic(state := node.__dict__), get_structural(state)

        def flatten_with_keys(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(node)
            return list(zip(map(jax.tree_util.GetAttrKey, dynamic), children, strict=True)), structure

        def unflatten(structure: Any, children: Any) -> Any:
            node = object.__new__(cls)
            vars(node).update(zip(dynamic + structural, (*children, *structure), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"{type(self).__name__} has no field {sorted(unknown)}")
        node = object.__new__(type(self))
        vars(node).update(vars(self) | changes)
        return node

    def _set(self, **fields: Any) -> None:
        """Normalise fields in `__post_init__`."""
        vars(self).update(fields)

    def _shown(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {f.name: vars(self)[f.name] for f in fields if f.repr and vars(self)[f.name] is not f.default}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self._shown().items())})"


class Params(Node):
    """Unconstrained leaves, whose natural values are properties that allow leading batch axes."""

    value_names: ClassVar[tuple[str, ...]] = ()

    def _shown(self) -> dict[str, Any]:
        if all(isinstance(leaf, Array | np.ndarray) for leaf in jax.tree.leaves(self)):
            return {name: getattr(self, name) for name in self.value_names}
        return super()._shown()


def tree_where(condition: Any, if_true: T, if_false: T) -> T:
    """One of two trees. A branch compiles to nothing, where `jnp.where` would make a kernel for each leaf."""
    return jax.lax.cond(condition, lambda: if_true, lambda: if_false)


def subtract(a: T, b: T) -> T:
    return jax.tree.map(jnp.subtract, a, b)


def same_structure(a: Tree, b: Tree) -> bool:
    first: Any = jax.tree.structure(a)
    return first == jax.tree.structure(b)


def same_shapes(a: Tree, b: Tree) -> bool:
    return same_structure(a, b) and all(jax.tree.leaves(jax.tree.map(lambda x, y: np.shape(x) == np.shape(y), a, b)))


def all_finite(tree: Tree) -> Array:
    return functools.reduce(operator.and_, (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)))


def zeros_like(tree: T) -> T:
    """Zeros for a tree of arrays, or of the shapes that `jax.eval_shape` returns."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), tree)


def float_type(*trees: Tree) -> np.dtype:
    """The type to compute in: that of the floats among the leaves, and at least float32."""
    types = [jnp.result_type(leaf) for leaf in jax.tree.leaves(trees)]
    floats = [dtype for dtype in types if jnp.issubdtype(dtype, jnp.floating)] or [jnp.result_type(float)]
    return np.dtype(np.float64 if any(dtype == np.float64 for dtype in floats) else np.float32)


def cast(tree: T, dtype: Any) -> T:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def epsilon(like: Any) -> float:
    """The spacing of floats at 1, for an array or a dtype."""
    return float(jnp.finfo(like).eps)


def nodes_where(test: Callable[[Any], bool], tree: Tree) -> list[Any]:
    """The outermost nodes of the tree that pass the test."""
    return [node for node in jax.tree.leaves(tree, is_leaf=test) if test(node)]
