"""The fitted density over a histogram."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

import jaxem
from jaxem.data.arrays import Data
from jaxem.models.gates import WeightParams, logits_of
from jaxem.models.mixture import Mixture, MixtureParams
from jaxem.numerics.control import compiled
from jaxem.numerics.pytree import Tree, float_type
from jaxem.plot.style import LITERAL, axes_or_new, colours
from jaxem.plot.table import Series, Table
from jaxem.protocols.components import ComponentModel

_GRID = 512
_MOST_BARS = 100


def density(
    model: ComponentModel,
    params: Tree,
    data: Any,
    *,
    ax: Axes | None = None,
    column: int | str | None = None,
    bins: Any = None,
) -> Axes:
    """One column's histogram under the fitted density, and under each component's share of it.

    Counts and categories get a bar for each value. For an HMM, or a mixture with a gate, the components are
    weighted by their mean posterior in these data.

    Args:
        column: A name or a number. By default the first.
        bins: A number of bins, or their edges.
    """
    table = Table.of(model, params, data)
    series = table.columns[0] if column is None else table.column(column)
    model, params = _mixture_of(model, params, table, series)
    known = ~np.isnan(series.values)
    if not known.any():
        raise ValueError(f"Column {series.name!r} holds no values.")
    values, weights = series.values[known], table.weights[known]
    low, high = (0, len(series.levels) - 1) if series.levels else (float(values.min()), float(values.max()))

    # Quantiles put points of the grid into clusters that are far narrower than the range.
    margin = 0.05 * (high - low) or 0.5
    grid = np.r_[np.linspace(low - margin, high + margin, _GRID), np.quantile(values, np.linspace(0, 1, _GRID))]
    grid = np.sort(grid).astype(values.dtype)
    parts = _weighted_densities(model, params, series, grid)
    between = parts[grid % 1 != 0]
    discrete = np.all(values % 1 == 0) and between.size and not between.any()
    if discrete:
        grid = np.clip(np.round(grid), low, high)
        parts = _weighted_densities(model, params, series, grid)
    if bins is None and discrete:
        width = np.ceil((high - low + 1) / _MOST_BARS)
        bins = np.arange(low - 0.5, high + width, width)
    elif bins is None:
        bins = int(np.clip(1.5 * len(values) ** 0.5, 10, _MOST_BARS))

    ax = axes_or_new(ax)
    bars: dict[str, Any] = {"color": "0.82", "edgecolor": "white", "linewidth": 0.3}
    heights = ax.hist(values.astype(float), bins, weights=weights, density=True, **bars)[0]
    grid, first = np.unique(grid, return_index=True)
    style: dict[str, Any] = {"marker": "o", "markersize": 4} if discrete and len(grid) <= _MOST_BARS else {}
    ax.plot(grid, parts[first].sum(1), color="black", linewidth=2, linestyle="" if series.levels else "-", **style)
    for part, colour in zip(parts[first].T, colours(parts.shape[1]), strict=True):
        ax.plot(grid, part, color=colour, linewidth=1.2, linestyle="" if series.levels else "--", **style)
    ax.set_ylim(0, min(ax.get_ylim()[1], 4 * np.max(heights)))  # a spike would flatten all else
    if series.levels:
        ax.set_xticks(range(len(series.levels)), list(map(str, series.levels)), **LITERAL)
    elif discrete:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_xlabel(series.name, **LITERAL)
    ax.set_ylabel("probability" if discrete else "density")
    return ax


def _mixture_of(model: ComponentModel, params: Tree, table: Table, series: Series) -> tuple[Mixture, Tree]:
    """The distribution of one column, with weights that do not depend on the row."""
    if table.conditional:
        raise ValueError("This family has no density of its own: it depends on each row's covariates, trials or noise.")
    model, params = model.predictive(params)
    if model.num_fitted > model.k:
        raise ValueError("A histogram draws one component for each state. For states that emit mixtures, use `states`.")
    if len(table.columns) > 1:
        model, params = jaxem.marginal(model, params, [series.key])
    if isinstance(model, Mixture) and model.gate is None:
        return model, params
    plain = Mixture(model.family, model.k, background=model.background if isinstance(model, Mixture) else None)
    return plain, MixtureParams(WeightParams(logits_of(jnp.asarray(table.shares))), params.components)


def _weighted_densities(model: Mixture, params: Tree, series: Series, grid: np.ndarray) -> np.ndarray:
    """(n, k) p(x, z) on the grid, and 0 outside the family's support."""
    return np.asarray(_joint(model, params, model.read(grid if series.part is None else {series.part: grid})))


@compiled()
def _joint(model: Mixture, params: Tree, data: Data) -> jax.Array:
    inside = ~jnp.stack(list(model.faults(data, float_type(params)).values())).any(0)
    data = data.replace(weights=inside.astype(float_type(params)))
    joint = jnp.exp(jaxem.log_prob(model, params, data))[:, None] * jaxem.e_step(model, params, data)
    return jnp.where(inside[:, None], joint, 0)
