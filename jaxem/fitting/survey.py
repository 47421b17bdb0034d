"""What a fit learns from one look at the data: the floors, and how closely it is worth converging."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.data.resolution import chosen_floors, shares_floor
from jaxem.data.rows import Rows
from jaxem.fitting.search import settings
from jaxem.fitting.stopping import default_tolerance
from jaxem.numerics.pytree import Node, Tree, static, zeros_like
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.model import Model


class Survey(Node):
    """A few numbers that steer a fit. A plain call holds them in NumPy.

    Attributes:
        tolerance: The default `tol`.
        active: (k,) the components that take part.
        component_params: The number of parameters for each of them.
        supported: In how many directions the floor keeps every probability under 1, so that a fit may rest on it.
        columns: In how many directions a component can rest on a floor.
        min_rows: The rows that a component needs.
        width: Roughly how many numbers a pass holds for each row or time step.
        size: The number of rows or time steps, with any padding.
        from_few_rows: Components need not be clusters of points, and start best from a few random rows.
        family: The model's, with the priors that it takes from the rows; or None.
    """

    valid: Array
    effective_size: Array
    tolerance: Array
    active: Any = None
    component_params: Any = None
    supported: Any = None
    columns: int = static(default=0)
    min_rows: int = static(default=0)
    width: int = static(default=1)
    size: int = static(default=0)
    from_few_rows: bool = static(default=False)
    family: Any = None


def survey(model: Model, rows: Any, start: Tree) -> tuple[Any, Survey]:
    """The rows, with a floor that suits wide data; and the survey. Without a `start`, each component needs a row."""
    if not isinstance(model, ComponentModel):
        return rows, Survey(rows.valid, rows.effective_size, default_tolerance(rows))
    observations, active = jax.eval_shape(model.observations, rows), model.active
    k, fresh = active.sum(dtype=rows.dtype), start is None
    if fresh:
        rows = rows.replace(valid=rows.valid & (rows.count >= k))
        start = zeros_like(jax.eval_shape(model.blank, rows, jax.random.key(0)))
    num_params = jnp.asarray(model.num_params(start), rows.dtype)
    columns = sum(floor.size for floor in jax.tree.leaves(rows.floor))
    if columns > 2 * settings.WIDE_PARAMS:
        rows = _with_wide_floor(model, rows, num_params / columns, k)
    chosen, supported = chosen_floors(model), jnp.int32(0)
    for floor in jax.tree.leaves(rows.floor):
        least = jnp.asarray(chosen, floor.dtype).min() if chosen else floor
        if chosen or shares_floor(model):  # a component may rest on that in any direction, so it must suit them all
            least, floor = jnp.full_like(floor, least.min()), floor.max()
        supported += jnp.sum((least > 0) & (least >= 0.99 * floor), dtype=jnp.int32)
    width = model.width(jax.eval_shape(Rows.data, rows)) * rows.size // len(observations.weights)
    tolerance, min_rows = default_tolerance(rows, num_params), model.family.min_rows(observations.x)
    return rows, Survey(
        rows.valid,
        rows.effective_size,
        tolerance,
        active,
        num_params / k,
        supported,
        columns,
        min_rows,
        width,
        len(observations.weights),
        model.family.seed_rows(observations.x) is not None,
        model.family_for(rows) if fresh else None,
    )


def _with_wide_floor(model: ComponentModel, rows: Rows, params_per_column: Array, k: Array) -> Rows:
    """Raise the floor if there are too few rows to estimate covariances from.

    A component's rows then span only some directions. It is not narrow in the others, but unseen.
    """
    plenty = rows.effective_size / (settings.WIDE_CELLS * params_per_column)
    share = jnp.where(params_per_column > settings.WIDE_PARAMS * k, settings.WIDE_FLOOR * jnp.maximum(1 - plenty, 0), 0)
    floor = jax.tree.map(lambda old, variance: jnp.maximum(old, share * variance), rows.floor, model.variances(rows))
    return rows.replace(floor=jax.lax.stop_gradient(floor))
