"""Putting loaded arrays back into a user's own classes, which a file does not keep but the model's `init` makes."""

from typing import Any

import jax

from jaxem.families.custom import CustomFamily
from jaxem.models.gates import CustomGate
from jaxem.numerics.pytree import Tree
from jaxem.storage.description import Description, find_code


def in_own_classes(owner: Any, description: Description, values: Tree) -> Tree:
    """The values of a model, family or gate, as `rebuild` made them from `description`, in their own structure."""
    if not (classes := sorted(set(find_code(description)))):
        return values
    unknown = ValueError(f"its parameters hold {classes}. Pass like=, with parameters of the same structure")
    if isinstance(owner, CustomFamily | CustomGate):
        try:
            wanted, structure = jax.tree.flatten(jax.eval_shape(lambda: owner.theta(jax.random.key(0), None)))
        except Exception as error:  # `init` needs the data, and may fail without them in any way
            raise unknown from error
        leaves = jax.tree.leaves(values)
        if len(leaves) != len(wanted) or any(
            a.shape not in (b.shape, a.shape[:1] + b.shape) for a, b in zip(leaves, wanted, strict=True)
        ):
            raise unknown
        return jax.tree.unflatten(structure, leaves)
    parts = getattr(owner, "families", None) or {
        "components": getattr(owner, "family", None),
        "gate": getattr(owner, "gate", None),
    }
    match description, parts:
        case {"dict": list(pairs)}, dict():
            return {key: in_own_classes(parts.get(key), item, values[key]) for key, item in pairs}
        case {"list": list(items)}, list():
            return [in_own_classes(*entry) for entry in zip(parts, items, values, strict=True)]
    raise unknown
