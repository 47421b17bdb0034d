"""Fitted components over the data."""

from collections.abc import Sequence
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Ellipse

import jaxem
from jaxem.numerics.pytree import Tree
from jaxem.plot.style import LITERAL, axes_or_new, colours
from jaxem.plot.table import Series, Table
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.family import Values

_MOST_POINTS = 20_000

Columns = Sequence[int | str] | None


def ellipses(
    model: ComponentModel,
    params: Tree,
    data: Any,
    *,
    ax: Axes | None = None,
    columns: Columns = None,
    mass: float = 0.95,
) -> Axes:
    """A scatter of two columns, coloured by the most probable component, under an ellipse for each component.

    Args:
        columns: Two names or numbers. By default the first two that have ellipses.
        mass: The share of its component that each ellipse holds.
    """
    table, components = Table.of(model, params, data), _components(model, params)
    chosen = _elliptical_columns(table, components, columns, mass)
    if columns is not None and len(chosen) != 2:
        raise ValueError(f"ellipses takes two columns, not {len(chosen)}. For more, use jaxem.plot.pairs.")
    ax = axes_or_new(ax)
    _draw_pair(ax, table, components, chosen[0], chosen[1], mass)
    ax.set_xlabel(chosen[0].name, **LITERAL)
    ax.set_ylabel(chosen[1].name, **LITERAL)
    return ax


def pairs(
    model: ComponentModel, params: Tree, data: Any, *, axes: Any = None, columns: Columns = None, mass: float = 0.95
) -> np.ndarray:
    """`ellipses` for every pair of m columns, with each column's histogram by component on the diagonal.

    Takes and returns an (m, m) array of axes.
    """
    table, components = Table.of(model, params, data), _components(model, params)
    chosen = _elliptical_columns(table, components, columns, mass)
    if (m := len(chosen)) > 12 and columns is None:
        raise ValueError(f"{m} columns make {m * m} panels. Choose some with columns=.")
    if axes is None:
        axes = plt.subplots(m, m, sharex="col", figsize=(1 + 1.8 * m,) * 2, layout="constrained")[1]
    if np.shape(axes) != (m, m):
        raise ValueError(f"axes must have shape {(m, m)} for these columns, not {np.shape(axes)}.")
    axes, k = np.asarray(axes), len(table.shares)
    for (i, j), ax in np.ndenumerate(axes):
        if i == j:
            values, known = chosen[i].values, ~np.isnan(chosen[i].values)
            groups = [known & (table.owners == z) for z in range(k)]
            weights = [table.weights[group] for group in groups]
            ax.hist([values[g] for g in groups], 20, weights=weights, stacked=True, color=colours(k), alpha=0.6)
            ax.set_yticks([])
        else:
            _draw_pair(ax, table, components, chosen[j], chosen[i], mass)
    for j, column in enumerate(chosen):
        axes[-1, j].set_xlabel(column.name, **LITERAL)
        axes[j, 0].set_ylabel(column.name, **LITERAL)
    return axes


def _components(model: ComponentModel, params: Tree) -> list[Values]:
    """The values of each component that takes part, by its number."""
    values = jax.device_get(jaxem.values(model, params))["components"]
    if not isinstance(values, list):
        values = [jax.tree.map(lambda leaf, z=z: leaf[z], values) for z in range(model.k)]
    return [own if active else {} for own, active in zip(values, np.asarray(model.used(params)), strict=False)]


def _spread(component: Values, part: Any) -> tuple[np.ndarray, np.ndarray, float] | None:
    """The centre, scatter matrix and degrees of freedom of one part of a component, if it is elliptical."""
    match component if part is None else component.get(part):
        case {"mean": mean, "covariance": covariance}:
            return mean, covariance, np.inf
        case {"mean": mean, "scale": scale, "df": df}:
            return mean, scale, float(df)
        case {"mean": mean, "loadings": loadings, "noise": noise}:
            return mean, loadings @ loadings.T + np.diag(noise), np.inf
    return None


def _elliptical_columns(table: Table, components: list[Values], columns: Columns, mass: float) -> list[Series]:
    if not 0 < mass < 1:
        raise ValueError(f"mass must lie between 0 and 1, not {mass!r}.")
    parts = {column.part for column in table.columns}
    parts = {part for part in parts if any(_spread(component, part) for component in components)}
    able = [column for column in table.columns if column.part in parts]
    chosen = able if columns is None else [table.column(key) for key in columns]
    if len(chosen) < 2 or any(column.part not in parts for column in chosen):
        raise ValueError(
            "Ellipses need two columns of a Gaussian, Student's t or factor analyzer, and this model has "
            f"{[column.name for column in able]}. For any one column, use jaxem.plot.density."
        )
    return chosen


def _draw_pair(ax: Axes, table: Table, components: list[Values], x: Series, y: Series, mass: float) -> None:
    n, palette = len(table.owners), colours(len(table.shares))
    shown = np.random.default_rng(0).choice(n, min(n, _MOST_POINTS), replace=False)
    size = np.clip(4000 / len(shown), 1, 14)
    ax.scatter(x.values[shown], y.values[shown], s=size, c=palette[table.owners[shown]], alpha=0.6, linewidths=0)
    for component, colour in zip(components, palette, strict=False):
        first, second = _spread(component, x.part), _spread(component, y.part)
        if first is None or second is None:
            continue
        centre, df = (first[0][x.index], second[0][y.index]), min(first[2], second[2])
        cross = first[1][x.index, y.index] if x.part == y.part else 0  # parts are independent
        a, b, c = map(float, (first[1][x.index, x.index], cross, second[1][y.index, y.index]))
        # Jacobi's rotation stays within 45° of the axes, so it keeps its digits when the columns' units differ vastly.
        angle = 0.5 * np.arctan2(2 * b if a >= c else -2 * b, abs(a - c))
        variances = np.maximum([a + b * np.tan(angle), c - b * np.tan(angle)], 0)
        # The squared radius follows χ² with 2 degrees of freedom, or twice F(2, df) for Student's t.
        normal = -2 * np.log1p(-mass)
        width, height = 2 * np.sqrt(variances * (normal if df == np.inf else df * np.expm1(normal / df)))
        look: dict[str, Any] = {"fill": False, "edgecolor": colour, "linewidth": 1.5}
        ax.add_patch(Ellipse(centre, width, height, angle=np.degrees(angle), **look))
        ax.plot(*centre, "+", color="black")
    ax.autoscale_view()
