"""The way from a user's arguments into compiled code, and from bad values to an error."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.control import compiled, is_concrete
from jaxem.core.data import Data
from jaxem.core.model import Model
from jaxem.core.pytree import Tree, cast, float_type

T = TypeVar("T")


def read(model: Model, data: Any) -> Data:
    if not isinstance(model, Model):
        raise ValueError(
            "The first argument must be a model, such as jaxem.Mixture(jaxem.Gaussian(), 3), "
            f"not a {type(model).__name__}."
        )
    return model.read(data)


def enter(model: Model, params: Tree, data: Data, axis_name: Any = None) -> tuple[Tree, Any]:
    """`(params, rows)` in one float type, checked against each other, with fixed values written in."""
    dtype = float_type(params, data.x)
    rows = model.prepare(data, dtype, axis_name)
    if params is None:
        return None, rows
    model.check(params, rows)
    return model.constrain(cast(params, dtype)), rows


def call(function: Callable[..., T], model: Model, params: Tree, data: Any, *args: Any) -> T:
    """`function(model, params, rows, *args)`, compiled. Concrete data that are bad raise `ValueError`."""
    data = read(model, data)
    result, valid = _call(function, model, params, data, *args)
    if is_concrete(valid) and not valid:
        explain(model, data)
    return result


@compiled("function")
def _call(function: Callable[..., T], model: Model, params: Tree, data: Data, *args: Any) -> tuple[T, Array]:
    params, rows = enter(model, params, data)
    return function(model, params, rows, *args), rows.valid


def explain(model: Model, data: Data) -> NoReturn:
    """Raise a `ValueError` that names the first bad row of invalid data."""
    data = jax.tree.map(jnp.asarray, jax.lax.stop_gradient(data))
    faults = {cause: np.asarray(mask) for cause, mask in model.faults(data, float_type(data.x)).items()}
    first = {cause: int(mask.argmax()) for cause, mask in faults.items() if mask.any()}
    if first:
        cause = min(first, key=lambda cause: first[cause])
        raise ValueError(f"Row {first[cause]} {cause}. Rows like it: {faults[cause].sum()} of {len(faults[cause])}.")
    present = int(jnp.sum(data.weights > 0))
    if present == 0:
        raise ValueError("Every weight is 0, so the data have no rows.")
    raise ValueError(f"Only {present} rows have a positive weight: too few for {model.num_components} components.")


def as_key(key: Any, purpose: str) -> Array:
    """A typed key, also from an old-style one."""
    if key is None:
        raise ValueError(f"{purpose} draws random numbers: pass key=jax.random.key(0), or another seed.")
    if isinstance(key, Array | np.ndarray) and key.dtype == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(jnp.asarray(key))
    if not (isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.shape == ()):
        raise ValueError(f"key must be one key, such as jax.random.key(0), not {key!r}. For many, use jax.vmap.")
    return key
