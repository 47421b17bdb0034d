"""New datasets like a given one, and loops over many of them."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.analysis.arguments import as_given
from jaxem.analysis.frequencies import are_frequencies
from jaxem.data.arrays import Data, num_rows
from jaxem.data.shards import Layout, gathered, layout_of, on_shards
from jaxem.entry import enter
from jaxem.families import draws
from jaxem.numerics.control import is_concrete
from jaxem.numerics.pytree import Tree, float_type, same_structure
from jaxem.protocols.model import Model

T = TypeVar("T")

_ROOM = 2**20  # numbers in the datasets that exist at once


def on_all_devices(function: Callable[[Tree, Array, int], T], shared: Tree, n: int, layout: Layout | None) -> T:
    """`function(shared, first, count)`, which makes the replicates from `first` on, for n in all.

    If the rows were sharded, each device gets all of them and makes its own share of the replicates.
    """
    if layout is None:
        return function(shared, jnp.int32(0), n)
    layout = layout._replace(axes=layout.mesh.axis_names)
    each = math.ceil(n / layout.size)
    firsts = each * np.arange(layout.size, dtype=np.int32)
    results = on_shards(lambda first, shared, _: function(shared, first[0], each), layout, firsts, shared, check=False)
    return jax.tree.map(lambda leaf: leaf[:n], gathered(results, layout))


def map_replicates(function: Callable[[Array], T], key: Array, n: int, data: Data, first: Any = 0) -> T:
    """`function` of n keys. They go in equal batches under `vmap`, so memory does not grow with n."""
    cells = sum(leaf.size for leaf in jax.tree.leaves(data))
    batches = math.ceil(n / max(1, _ROOM // cells))
    lanes = math.ceil(n / batches)

    def one(index: Array) -> T:
        return function(jax.random.fold_in(key, first + index))

    if lanes == 1:
        return lax.map(one, jnp.arange(n, dtype=jnp.int32))
    results = lax.map(jax.vmap(one), jnp.arange(batches * lanes, dtype=jnp.int32).reshape(batches, lanes))
    return jax.tree.map(lambda leaf: leaf.reshape(batches * lanes, *leaf.shape[2:])[:n], results)


def resample_observations(data: Data, key: Array) -> Data:
    """Observations drawn with replacement, as weights. A row of weight 3 is three observations.

    Weighted rows get independent Poisson counts, which given their total are the same multinomial draw.
    """
    if data.weights is None:
        return resample_rows(data, key)
    weights = data.weights.astype(float_type(data.x))
    return data.replace(weights=jnp.where(are_frequencies(weights), draws.poisson(key, weights), jnp.nan))


def resample_rows(data: Data, key: Array) -> Data:
    """Rows drawn with replacement, each with its own weight."""
    n, dtype = num_rows(data), float_type(data.x)
    weights = jnp.ones(n, dtype) if data.weights is None else data.weights.astype(dtype)
    present = jnp.sum(weights > 0) if data.weights is not None else n
    drawn = jax.random.randint(key, (n,), 0, present)
    counts = jnp.zeros(n, dtype).at[drawn].add((jnp.arange(n) < present).astype(dtype))
    if data.weights is not None:
        counts = counts[jnp.cumsum(weights > 0) - 1]
    return data.replace(weights=weights * counts)


def in_rows(model: Model, params: Tree, data: Any) -> tuple[Data, Layout | None]:
    """All the data in their standard shape, and how they were sharded. For an HMM, a row is a whole sequence."""
    data = jax.tree.map(jnp.asarray, model.read(data))
    layout = layout_of(data)
    data = model.observe(gathered(data, layout), float_type(params, data.x))
    return data.replace(x=as_given(data.x)), layout


def one_row_each(data: Data) -> Data:
    """The data with a row for each observation, as `simulate` needs them."""
    if data.weights is None:
        return data
    if not is_concrete(data.weights):  # the number of rows cannot change, so anything but padding is made invalid
        return data.replace(weights=jnp.where((data.weights == 0) | (data.weights == 1), data.weights, jnp.nan))
    weights = np.asarray(data.weights)
    if np.any(weights != np.round(weights)):
        raise ValueError("Simulating data draws one observation for each unit of weight, so weights must be whole.")
    index = np.repeat(np.arange(len(weights)), weights.astype(int))
    return jax.tree.map(lambda leaf: leaf[index], data.replace(weights=None))


def simulate(model: Any, params: Tree, data: Data, key: Array) -> Data:
    """A draw from the model with the data's own covariates, lengths, missing cells and labelled rows."""
    params, rows = enter(model, params, data)
    like = rows.data()
    x, z = model.sample(params, rows.size, key, model.given(like))
    x = as_given(model.observe(like.replace(x=x), rows.dtype).x)
    if not same_structure(x, data.x):
        raise ValueError(f"{type(model.family).__name__} does not draw observations of the form that it reads.")
    x = jax.tree.map(lambda new, old: jnp.where(jnp.isnan(old), old, new), x, as_given(like.x))
    if data.labels is not None and data.labels.shape != z.shape:
        raise ValueError("The model does not say how soft labels arise, so data that have them cannot be simulated.")
    labels = None if data.labels is None else jnp.where(data.labels >= 0, z, -1)
    return data.replace(x=x, labels=labels)
