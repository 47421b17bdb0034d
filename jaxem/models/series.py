"""Mixtures whose rows are whole series. A series that is shorter than the others ends in NaN."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.data.arrays import Data, as_array_data, num_rows, pad
from jaxem.data.frames import is_frame
from jaxem.data.padding import Padded, resized, round_up
from jaxem.numerics.checks import positive_integer
from jaxem.numerics.control import array_module, is_concrete


def with_ends_marked(data: Any) -> Data:
    """A list of series, what `pad` makes of one, or series with their `lengths`, as rows."""
    if isinstance(data, list) and data and (is_frame(data[0]) or len({np.shape(part) for part in data}) > 1):
        data = pad(data)
    data = as_array_data(data)
    if getattr(data.x, "ndim", 0) < 2:
        return data  # the family says what is wrong
    xp, (n, length) = array_module(data), data.x.shape[:2]
    if data.lengths is not None:
        lengths = xp.asarray(data.lengths)
        if lengths.shape != (n,) or (is_concrete(lengths) and not np.isin(lengths, np.arange(length + 1)).all()):
            raise ValueError(f"lengths must be {n} whole numbers of at most {length}, but are {lengths}.")
        real, data = xp.arange(length)[None] < lengths[:, None], data.replace(lengths=None)
    elif np.shape(data.weights) == (n, length):
        weights = xp.asarray(data.weights)
        real, data = weights != 0, data.replace(weights=weights[:, 0])
        if is_concrete(weights) and np.any(real & (weights != weights[:, :1])):
            raise ValueError("A series has one weight. Weights for its steps must be that number, followed by zeros.")
    else:
        return data
    x = xp.asarray(data.x)
    x = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.result_type(float))
    return data.replace(x=xp.where(real.reshape(n, length, *[1] * (x.ndim - 2)), x, np.nan))


def padded(data: Data) -> Padded:
    """A row may be long, so few are added."""
    if (n := num_rows(data)) == 0:
        return Padded(data)
    added = round_up(n, 4) - n
    data = data.replace(weights=np.ones(n, np.float32)) if data.weights is None else data
    return Padded(jax.tree.map(lambda leaf: resized(leaf, (added,)), data), (n,), (added,))


def unknown_starts(given: Any) -> Any:
    """For a length, a series of that length whose first steps are not known. Anything else stays as it is."""
    if isinstance(given, Data):
        return given.replace(x=unknown_starts(given.x))
    if isinstance(given, numbers.Number):
        return np.full((1, positive_integer(given, "The length")), np.nan, np.float32)
    return given
