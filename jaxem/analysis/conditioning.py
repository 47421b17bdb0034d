"""Using a fit: marginal and conditional distributions, and filling in missing values."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.analysis.arguments import require_components
from jaxem.core.control import compiled
from jaxem.core.data import Data, as_arrays
from jaxem.core.entry import call
from jaxem.core.latent import ComponentModel, RowwiseModel
from jaxem.core.pytree import Tree, cast, float_type
from jaxem.core.rows import Rows, Tile
from jaxem.models.mixture import Mixture
from jaxem.models.weights import WeightParams, logits_of
from jaxem.steps import e_step


def marginal(model: ComponentModel, params: Tree, columns: Any) -> tuple[ComponentModel, Tree]:
    """The `(model, params)` of just these columns, in this order: numbers, or the names in a `Product`."""
    require_components(model, "marginal")
    return _marginal(model, params, _as_columns(columns))


def condition(model: Mixture, params: Tree, x: Any, columns: Any, *, gate: Any = None) -> tuple[Mixture, Tree]:
    """The `(model, params)` of the other columns, given that `columns` hold the one row `x`. For many, use `vmap`.

    The new weights are the posterior p(z | x), and each component is conditioned on x.

    Args:
        gate: That row's input to the model's gate, if it has one. The result has plain weights.
    """
    if not isinstance(model, Mixture):
        raise ValueError(f"condition needs a Mixture, whose rows are independent, not a {type(model).__name__}.")
    columns = _as_columns(columns)
    seen, seen_params = _marginal(model, params, columns)
    row = jax.tree.map(_as_one_row, as_arrays(x))
    inputs = jax.tree.map(lambda leaf: leaf[None], as_arrays(gate, "gate"))
    weights = e_step(seen, seen_params, Data(row, gate=inputs))[0]
    return _condition(model, params, row, weights, columns)


def impute(model: ComponentModel, params: Tree, data: Any) -> Tree:
    """The observations with each NaN replaced by its mean given the rest of its row, or of its sequence.

    That is Σ_z p(z | what is seen) · E[x | what is seen, z]. The family needs `missing=True`.
    """
    require_components(model, "impute")
    data = model.read(data)
    return call(_impute, model, params, data, data.x)


def _as_columns(columns: Any) -> tuple[Any, ...]:
    if isinstance(columns, jax.core.Tracer):
        raise ValueError("columns sets the size of arrays, so it cannot be traced. Close over it or mark it static.")
    columns = columns.tolist() if isinstance(columns, Array | np.ndarray | np.generic) else columns
    several = isinstance(columns, Iterable) and not isinstance(columns, str)
    columns = tuple(c.item() if isinstance(c, np.generic) else c for c in (columns if several else [columns]))
    if not columns or any(isinstance(c, bool | float | list) for c in columns) or len(set(columns)) < len(columns):
        raise ValueError(f"columns must be the numbers or names of one or more distinct columns, not {columns}.")
    return columns


def _as_one_row(leaf: Array) -> Array:
    if leaf.ndim > 1:
        raise ValueError(f"condition takes one row, but x has shape {leaf.shape}. For many rows, use jax.vmap.")
    return leaf.reshape(1, -1)


@compiled("columns")
def _marginal(model: ComponentModel, params: Tree, columns: tuple[Any, ...]) -> tuple[ComponentModel, Tree]:
    params = model.constrain(params)
    family, components = model.family.marginal(params.components, columns)
    return model.replace(family=family), params.replace(components=components)


@compiled("columns")
def _condition(model: Mixture, params: Tree, row: Tree, q: Array, columns: tuple[Any, ...]) -> tuple[Mixture, Tree]:
    params = model.constrain(cast(params, float_type(q)))
    x = jax.tree.map(lambda leaf: leaf[0].astype(q.dtype), row)
    family, components = model.family.condition(params.components, x, columns)
    return Mixture(family, model.k), params.replace(mixing=WeightParams(logits_of(q)), components=components)


def _impute(model: ComponentModel, params: Tree, rows: Rows, original: Tree) -> Tree:
    def fill(tile: Tile) -> Tree:
        """A family takes rows first, and an HMM's time steps as rows."""
        q = tile.q if isinstance(model, RowwiseModel) else tile.q.marginals
        x, q = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), (tile.x, q))
        flat_x, flat_q = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[q.ndim - 1 :]), (x, q))
        filled = model.family.impute(params.components, flat_x, flat_q)
        return jax.tree.map(lambda new, old: jnp.moveaxis(new.reshape(old.shape), 0, -1), filled, x)

    def merge(new: Array, old: Array) -> Array:
        counts = model.units(rows).weights > 0
        new = jnp.where(counts[:, None], new.reshape(len(counts), -1), jnp.nan).reshape(old.shape)
        return jnp.where(jnp.isnan(old), new, old.astype(new.dtype))

    return jax.tree.map(merge, rows.given(model.posterior(params, rows)).map(fill), original)
