"""`save` and `load`."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.data.names import names_in, with_names
from jaxem.numerics.control import compiled, is_concrete
from jaxem.numerics.pytree import Tree, subtract
from jaxem.protocols.model import Model
from jaxem.storage import archive
from jaxem.storage.archive import Arrays
from jaxem.storage.containers import in_own_classes
from jaxem.storage.description import Description, describe, find_code, outline, rebuild

_HARMLESS = 1e-4  # a squared length: rounding may move a component by a hundredth of its spread


def save(path: str | os.PathLike[str], model: Model, params: Tree) -> None:
    """Write the natural values of one fit, and the model's description, as a versioned .npz file.

    The write is atomic, and `path` is used as given. Nothing is pickled, so a model's functions are left out:
    give `load` the model.
    """
    if not isinstance(model, Model):
        raise ValueError(f"save takes (path, model, params), but the model is a {type(model).__name__}.")
    if not is_concrete((model, params)):
        raise ValueError("save writes a file, so call it outside jit, vmap and grad.")
    with jax.enable_x64(_holds_float64(params)):
        try:
            values = _stored_values(model, params)
            _params(model, values)  # what could not be loaded is not written
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"These are not the parameters of one fit of this model: {error}") from error
    arrays: Arrays = {}
    header = {"model": describe(model, "model", arrays), "values": describe(values, "values", arrays)}
    if names := names_in(params):
        header["columns"] = names
    archive.write(Path(path), header, arrays)


def load(
    path: str | os.PathLike[str], model: Model | None = None, *, like: Tree = None, max_bytes: int = 2**30
) -> tuple[Any, Tree]:
    """Read `(model, params)` from a file of `save`. No code runs, so the file need not be trusted.

    Args:
        path: The file.
        model: Used in place of the file's model. Needed if that holds functions or classes of your own.
        like: Parameters of the same structure. Needed if they hold classes of your own, such as a network's
            modules, unless the model's `init` functions can make those without looking at the data.
        max_bytes: The most memory that the arrays, and the parameters made from them, may take.

    Raises:
        ValueError: If the file is cut, damaged, foreign, too large or from a newer release; or if it holds float64
            values that float32 would destroy while x64 is off.
    """
    if not isinstance(model, Model | None):
        raise ValueError(f"load takes (path, model), but the model is a {type(model).__name__}.")
    with Path(path).open("rb") as file:
        try:
            return _restore(*archive.read(file, max_bytes), model, like, max_bytes)
        except ValueError as error:
            raise ValueError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
            raise ValueError(f"Cannot load {path}: its contents do not make a model ({error!r}).") from error


def _restore(header: Description, arrays: Arrays, given: Any, like: Tree, max_bytes: int) -> tuple[Any, Tree]:
    _check_model(header["model"], given)
    values = rebuild(header["values"], arrays)
    if like is None and any(find_code(header["values"])):
        values = in_own_classes(given, header["values"], values)
    wide = _holds_float64(values)
    with jax.enable_x64(wide or jax.config.read("jax_enable_x64")):
        model = rebuild(header["model"], arrays) if given is None else given
        if not isinstance(model, Model):
            raise ValueError("it describes no model")
        if like is not None:
            values = _arranged(values, _stored_values(model, like))
        shapes = jax.tree.leaves(jax.eval_shape(lambda: _stored_values(model, _params(model, values))))
        archive.check_size(sum(leaf.size * leaf.dtype.itemsize for leaf in shapes), max_bytes, "its parameters")
        params = with_names(_params(model, values), header.get("columns", {}))
    if wide and not jax.config.read("jax_enable_x64"):
        return given or _narrowed(model), _rounded(model, params)
    return model, params


def _check_model(stored: Description, given: Model | None) -> None:
    """The user must give a model that holds code, and one of the file's kind."""
    if given is None:
        if code := sorted(set(find_code(stored))):
            raise ValueError(f"its model holds the code {code}, which files do not keep. Call load(path, model)")
        return
    theirs, ours = (outline(description) for description in (stored, describe(given, "model", {})))
    for place in theirs | ours:
        if theirs.get(place) != ours.get(place):
            raise ValueError(
                f"its {place} is made of {theirs.get(place, 'nothing')!s:.200}, "
                f"but the given one of {ours.get(place, 'nothing')!s:.200}"
            )


def _stored_values(model: Model, params: Tree) -> Tree:
    return _natural_values(model, params) if model.has_values else params


@compiled()
def _natural_values(model: Model, params: Tree) -> Tree:
    return model.values(model.constrain(params), stored=True)


def _params(model: Model, values: Tree) -> Tree:
    if not model.has_values:
        return jax.tree.map(jnp.asarray, values)
    with jax.default_matmul_precision("highest"):
        return model.params(**values)


def _arranged(values: Tree, like: Tree) -> Tree:
    if isinstance(values, dict) and isinstance(like, dict) and values.keys() <= like.keys():
        return {name: _arranged(value, like[name]) for name, value in values.items()}  # older files have fewer values
    leaves, (wanted, structure) = jax.tree.leaves(values), jax.tree.flatten(like)
    if (shapes := list(map(np.shape, leaves))) != list(map(np.shape, wanted)):
        raise ValueError(f"its values have the shapes {shapes}, but those of like= {list(map(np.shape, wanted))}")
    return jax.tree.unflatten(structure, leaves)


def _holds_float64(tree: Tree) -> bool:
    return any(getattr(leaf, "dtype", None) == np.dtype(np.float64) for leaf in jax.tree.leaves(tree))


def _narrowed(tree: Tree) -> Tree:
    """The arrays in the types that JAX has without x64."""
    with np.errstate(over="ignore"):
        return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)) if hasattr(leaf, "dtype") else leaf, tree)


def _rounded(model: Model, params: Tree) -> Tree:
    """Float64 parameters in float32, unless that makes them another model."""
    rounded = _narrowed(params)
    with jax.enable_x64(True):
        moved = float(_squared_distance(model, params, rounded))
    if not moved < _HARMLESS:
        raise ValueError(
            "it holds float64 values that float32 would destroy. Enable x64: jax.config.update('jax_enable_x64', True)"
        )
    return rounded


@compiled()
def _squared_distance(model: Model, params: Tree, other: Tree) -> jax.Array:
    return model.squared_length(params, subtract(other, params), model.first_shares(params, float))
