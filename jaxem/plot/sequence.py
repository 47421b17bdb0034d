"""An HMM's states over its sequence."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxem.models.hmm import HMM
from jaxem.numerics.pytree import Tree
from jaxem.plot.style import LITERAL, axes_or_new, colours, legend
from jaxem.plot.table import Table


def states(
    model: HMM, params: Tree, data: Any, *, ax: Axes | None = None, sequence: int = 0, column: int | str = 0
) -> Axes:
    """One column of one sequence by time step, over a band of colour for each run of the Viterbi path.

    Args:
        sequence: Its number among the data.
        column: A name or a number.
    """
    if not isinstance(model, HMM):
        raise ValueError(f"states draws an HMM, not a {type(model).__name__}.")
    table = Table.of(model, params, data)
    series, steps = table.column(column), table.rows == sequence
    if not steps.any():
        raise ValueError(f"There is no sequence {sequence!r}, or it has weight 0. The last is {table.rows[-1]}.")
    path = table.owners[steps]
    starts = np.flatnonzero(np.diff(path, prepend=-1))
    runs = np.column_stack([starts - 0.5, np.diff(starts, append=len(path))])
    ax, palette, bands = axes_or_new(ax, figsize=(9, 3)), colours(model.k), []
    for state in np.unique(path):
        look = {"facecolor": palette[state], "alpha": 0.35, "label": f"state {state}"}
        bands.append(ax.broken_barh(runs[path[starts] == state], (0, 1), transform=ax.get_xaxis_transform(), **look))
    values = series.values[steps]
    ax.plot(values, "." if series.levels else "-", color="black", linewidth=0.8)
    if not np.isnan(values).all():  # the bands' heights are not data
        low, high = np.nanmin(values), np.nanmax(values)
        margin = 0.05 * (high - low) or 0.5
        ax.set_ylim(low - margin, high + margin)
    if series.levels:
        ax.set_yticks(range(len(series.levels)), list(map(str, series.levels)), **LITERAL)
    ax.set(xlabel="time step", xlim=(-0.5, len(path) - 0.5))
    ax.set_ylabel(series.name, **LITERAL)
    legend(ax, bands, loc="upper left", bbox_to_anchor=(1, 1))
    return ax
