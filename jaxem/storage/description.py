"""Models and values as JSON that refers to arrays by name, and back.

A model is described by the arguments of its public constructors, so a file outlives changes to their insides.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

import jax
import numpy as np

import jaxem
from jaxem.families.frame import Column, FrameFamily
from jaxem.models.hmm.mixtures import Mixtures
from jaxem.models.unlike import Unlike
from jaxem.numerics.pytree import Node, Tree
from jaxem.numerics.user_code import Constant
from jaxem.storage.archive import NUMBER_KINDS, Arrays

Description = Any

_SEQUENCES = {"list": list, "tuple": tuple}


def registry() -> dict[str, type]:
    """All that a file can name: the public models, gates, families and priors."""
    public = {name: getattr(jaxem, name) for name in jaxem.__all__} | {"FrameFamily": FrameFamily}
    public |= {f"priors.{name}": getattr(jaxem.priors, name) for name in jaxem.priors.__all__}
    homes = ("jaxem.models.", "jaxem.families.", "jaxem.priors.", "jaxem.variational.")
    return {
        name: cls
        for name, cls in public.items()
        if isinstance(cls, type) and issubclass(cls, Node) and cls.__module__.startswith(homes)
    }


def describe(value: Any, name: str, arrays: Arrays) -> Description:
    """The description of a model or of values. Their arrays are added to `arrays`, under `name` and their path."""

    def part(key: Any, child: Any) -> Description:
        return describe(child, f"{name}/{quote(str(key), safe='')}", arrays)

    if isinstance(value, Column):
        value = tuple(value)
    if isinstance(value, Unlike):  # users write a list
        value = list(value.families)
    if isinstance(value, Mixtures):
        value = value.mixture
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        if not isinstance(value.dtype, np.dtype) or value.dtype.kind not in NUMBER_KINDS:
            raise ValueError(f"A file holds booleans, integers and NumPy's floats, but {name} is {value.dtype}.")
        arrays[name] = np.asarray(value)
        return {"array": name}
    if type(value) in _SEQUENCES.values():
        return {type(value).__name__: [part(*item) for item in enumerate(value)]}
    if type(value) is dict and all(type(key) in (int, str) for key in value):
        return {"dict": [[key, part(key, child)] for key, child in value.items()]}
    if isinstance(value, jaxem.Variational):
        return {"class": "Variational", "arguments": {"model": part("model", value.model)}}
    for public_name, cls in registry().items():
        if type(value) is cls:
            return {"class": public_name, "arguments": {key: part(key, v) for key, v in _arguments(value).items()}}
    leaves = [] if name.startswith("model") else jax.tree.leaves(value)
    if any(leaf is value for leaf in leaves):
        raise ValueError(f"A file holds only arrays, numbers and text, but {name} is a {type(value).__name__}.")
    value = value.value if isinstance(value, Constant) else value
    label = getattr(value, "__name__", type(value).__name__)
    return {"code": label, "leaves": [part(*item) for item in enumerate(leaves)]}


def _arguments(node: Any) -> Mapping[str, Any]:
    """The constructor's arguments, less those left at None."""
    fields = [field for field in dataclasses.fields(node) if field.init]
    return {f.name: getattr(node, f.name) for f in fields if getattr(node, f.name) is not None or f.default is not None}


def rebuild(description: Description, arrays: Arrays) -> Tree:
    """The inverse of `describe`, with a list of leaves in place of the user's own classes.

    Each array is taken out of `arrays`, so that a small file cannot ask for many copies of one.
    """
    match description:
        case None | bool() | int() | float() | str():
            return description
        case {"array": str(name)}:
            if name not in arrays:
                raise ValueError(f"it lacks the array {name!r}")
            return arrays.pop(name)
        case {"list": list(items)} | {"code": str(), "leaves": list(items)}:
            return [rebuild(item, arrays) for item in items]
        case {"tuple": list(items)}:
            return tuple(rebuild(item, arrays) for item in items)
        case {"dict": list(pairs)}:
            return {key: rebuild(item, arrays) for key, item in pairs}
        case {"class": str(name), "arguments": dict(arguments)}:
            if (cls := registry().get(name)) is None:
                raise ValueError(f"it names the class {name!r}, which this release of jaxem does not have")
            return cls(**{key: rebuild(item, arrays) for key, item in arguments.items()})
    raise ValueError(f"its header holds {description!r:.80}, which describes nothing")


def find_code(description: Description) -> Iterator[str]:
    """The name of each function or class of the user's that a description leaves out."""
    if isinstance(description, dict):
        if isinstance(description.get("code"), str):
            yield description["code"]
        description = list(description.values())
    if isinstance(description, list):
        for item in description:
            yield from find_code(item)


def outline(description: Description, place: str = "model") -> dict[str, Any]:
    """What gives a model's values their meaning, by its place: the classes, and a frame's columns and levels."""
    found: dict[str, Any] = {}
    children: Iterable[Any] = ()
    match description:
        case {"class": str(name), "arguments": dict(arguments)} if not name.startswith("priors."):
            found[place], children = name, arguments.items()
            for column, part, levels in rebuild(arguments.get("columns"), {}) or ():
                found.setdefault(f"part {part!r}", []).append(column if levels is None else (column, levels))
        case {"list": list(items)}:
            children = enumerate(items)
        case {"dict": list(pairs)}:
            children = pairs
    for key, child in children:
        found |= outline(child, f"{place}.{key}")
    return found
