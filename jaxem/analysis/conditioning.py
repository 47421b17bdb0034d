"""Using a fit: marginal and conditional distributions, and filling in missing values."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.analysis.arguments import as_given
from jaxem.data.arrays import Data, as_arrays
from jaxem.data.names import names_in, with_names
from jaxem.data.rows import Rows
from jaxem.data.tiling import Tile
from jaxem.entry import call, read
from jaxem.families.frame import FrameFamily
from jaxem.models.gates import LEAST_SHARE, WeightParams, logits_of
from jaxem.models.mixture import Mixture
from jaxem.numerics.control import compiled
from jaxem.numerics.pytree import Tree, cast, float_type
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.model import Model
from jaxem.protocols.rowwise import RowwiseModel
from jaxem.steps import check_params, e_step, require_components, require_rows


def marginal(model: ComponentModel, params: Tree, columns: Any) -> tuple[ComponentModel, Tree]:
    """The `(model, params)` of just these columns, in this order: numbers, or the names in a `Product`."""
    require_components(model, "marginal")
    columns, names = _as_columns(columns), names_in(params)
    part = _marginal(model, params, columns)
    return with_names(part, names | {"x": [names["x"][j] for j in columns]} if "x" in names else {})


def condition(model: Mixture, params: Tree, x: Any, columns: Any, *, gate: Any = None) -> tuple[Mixture, Tree]:
    """The `(model, params)` of the other columns, given that `columns` hold the one row `x`. For many, use `vmap`.

    The new weights are the posterior p(z | x), and each component is conditioned on x.

    Args:
        x: The values, in the order of `columns`. With `family_for`, also a frame, series or dict that names them.
        gate: That row's input to the model's gate, if it has one. The result has plain weights.
    """
    if not isinstance(model, Mixture):
        raise ValueError(f"condition needs a Mixture, whose rows are independent, not a {type(model).__name__}.")
    columns = _as_columns(columns)
    seen, seen_params = _marginal(model, params, columns)
    inputs = jax.tree.map(lambda leaf: leaf[None], as_arrays(gate, "gate"))
    x = seen.family.in_order(x) if isinstance(seen.family, FrameFamily) else x
    row = seen.read(Data(x if hasattr(x, "columns") else jax.tree.map(_as_one_row, as_arrays(x)), gate=inputs))
    if isinstance(row.x, Array | np.ndarray) and row.x.shape[1:] != (len(columns),):
        raise ValueError(f"x must hold just the values of the columns {columns}, but has shape {np.shape(x)}.")
    return _condition(model, params, row.x, e_step(seen, seen_params, row), columns)


def impute(model: Model, params: Tree, data: Any) -> Tree:
    """The observations with each NaN replaced by its mean given the rest of its row, or of its sequence.

    That is Σ_z p(z | what is seen) · E[x | what is seen, z]. The family, or a `StateSpace`, needs `missing=True`.
    """
    require_rows(model, "impute")
    data = read(model, data, names_in(params))
    return call(_impute if model.num_components else _own_impute, model, params, data, data.x)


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
    return leaf.reshape(1, -1) if leaf.ndim < 2 else leaf


@compiled("columns")
def _marginal(model: ComponentModel, params: Tree, columns: tuple[Any, ...]) -> tuple[ComponentModel, Tree]:
    check_params(model, params)
    model, params = model.predictive(model.constrain(params))
    family, components = model.family.marginal(params.components, columns)
    model = model.replace(family=family)
    if isinstance(model, Mixture):
        model = model.replace(background=_on_box(model.background, lambda box, ends: box.marginal(ends, columns)))
    if "components" in (fixed := getattr(model, "fixed", None) or {}):
        model = model.replace(fixed=fixed | {"components": family.stored_values(components)})
    return model, params.replace(components=components)


@compiled("columns")
def _condition(model: Mixture, params: Tree, row: Tree, q: Array, columns: tuple[Any, ...]) -> tuple[Mixture, Tree]:
    if len(q) != 1:
        raise ValueError(f"condition takes one row, but x has {len(q)}. For many rows, use jax.vmap.")
    model, params = model.predictive(model.constrain(cast(params, float_type(q))))
    x = jax.tree.map(lambda leaf: leaf.reshape(-1).astype(q.dtype), row)
    family, components = model.family.condition(params.components, x, columns)
    background = _on_box(model.background, lambda box, ends: box.condition(ends, x, columns))
    params = params.replace(mixing=WeightParams(logits_of(q[0])), components=components)
    return Mixture(family, model.k, background=background), params


def _on_box(background: Any, restrict: Callable[[Any, Tree], tuple[Any, Tree]]) -> Any:
    """A background on some of its columns. Ends that are numbers serve any columns."""
    if background is None or background.low.size == background.high.size == 1:
        return background
    return restrict(background, background.params({}, 1))[0]


def _own_impute(model: Model, params: Tree, rows: Rows, original: Tree) -> Tree:
    return jax.tree.map(_merged, model.impute(params, rows), original)


def _merged(new: Array, old: Array) -> Array:
    return jnp.where(jnp.isnan(old), new.reshape(old.shape), old.astype(new.dtype))


def _impute(model: ComponentModel, params: Tree, rows: Rows, original: Tree) -> Tree:
    def fill(tile: Tile) -> Tree:
        """A family takes rows first, and an HMM's time steps as rows."""
        q = tile.q if isinstance(model, RowwiseModel) else tile.q.marginals
        x, q = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), (tile.x, q))
        flat_x, flat_q = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[q.ndim - 1 :]), (x, q))
        filled = _expected(model, params, flat_x, flat_q)
        return jax.tree.map(lambda new, old: jnp.moveaxis(new.reshape(old.shape), 0, -1), filled, x)

    def merge(new: Array, old: Array) -> Array:
        counts = model.observations(rows).weights > 0
        return _merged(jnp.where(counts[:, None], new.reshape(len(counts), -1), jnp.nan), old)

    filled = rows.with_q(model.posterior(params, rows)).map(fill)
    return jax.tree.map(merge, as_given(filled), original)


def _expected(model: ComponentModel, params: Tree, x: Tree, q: Array) -> Tree:
    if not isinstance(model, Mixture) or model.background is None:
        return model.family.impute(params.components, x, q)
    own, outlying = q[:, :-1], q[:, -1:]
    inside = model.family.impute(params.components, x, own / jnp.maximum(own.sum(1, keepdims=True), LEAST_SHARE))
    return (1 - outlying) * inside + outlying * model.background.expectation(model.background.box(x))
