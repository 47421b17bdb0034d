"""Components that a model holds whole, by `fixed={"components": ...}`."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxem.core.control import is_concrete
from jaxem.core.family import Family, Values
from jaxem.core.pytree import Params, Tree
from jaxem.core.values import as_value_tree


def checked_components(family: Family, k: int, values: Any) -> Values:
    """The values, or those of a fit's `params.components`, as arrays. Raises `ValueError` unless they are whole."""
    advice = "To hold only some values, give fixed= to the family."
    if any(map(_is_params, jax.tree.leaves(values, is_leaf=_is_params))):
        values = family.stored_values(values)
    values = as_value_tree(values)
    if is_concrete(values) and any(np.isnan(leaf).any() for leaf in jax.tree.leaves(values)):
        raise ValueError(f"Fixed components are held whole, but these hold NaN. {advice}")
    try:
        family.params(values, k)
    except ValueError as error:
        raise ValueError(f"Fixed components are held whole, and: {error} {advice}") from error
    return values


def constrain_components(family: Family, k: int, components: Tree, fixed: Any) -> Tree:
    """The components with what the model's `fixed` and the family's own hold written in."""
    if "components" in (fixed or {}):
        components = jax.tree.map(_hold, components, family.params(fixed["components"], k))
    return family.constrain(components, k)


def _hold(free: Array, held: Array) -> Array:
    if free.shape != held.shape:
        raise ValueError(f"The fixed components do not suit the data: a leaf has shape {held.shape}, not {free.shape}.")
    return held.astype(free.dtype)


def _is_params(node: Any) -> bool:
    return isinstance(node, Params)
