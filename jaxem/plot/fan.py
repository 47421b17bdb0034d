"""A forecast as a fan of intervals after its series."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxem.data.arrays import as_data, as_unrounded
from jaxem.data.frames import is_frame, names_of
from jaxem.data.names import match
from jaxem.numerics.checks import positive_integer
from jaxem.plot.style import LITERAL, axes_or_new, colours, legend
from jaxem.protocols.distribution import Distribution, is_shape


def forecast(
    series: Any,
    future: Distribution,
    *,
    ax: Axes | None = None,
    sequence: int = 0,
    column: Any = 0,
    masses: Sequence[float] = (0.5, 0.8, 0.95),
    last: int | None = None,
) -> Axes:
    """One column of one sequence by time step, and then the median of its forecast within central intervals.

    Args:
        series: The data that were given to `jaxem.forecast`.
        future: What that returned.
        sequence: Its number among the data.
        column: A name or a number. For a `Product`, a member's name or `(name, number)`.
        masses: The probability in each interval.
        last: Show only this many of the observed steps.
    """
    if not isinstance(future, Distribution) or len(future.batch_shape) != 2:
        raise ValueError("The second argument must be what jaxem.forecast returns, with batch shape (n, steps).")
    n, steps = future.batch_shape
    if not isinstance(sequence, int | np.integer) or not -n <= sequence < n:
        raise ValueError(f"There is no sequence {sequence!r}: the forecast has {n}.")
    widths = np.sort(np.ravel(masses))[::-1]
    if not np.all((widths > 0) & (widths < 1)):
        raise ValueError(f"masses must be probabilities between 0 and 1, not {masses}.")

    past, part, index, name = _column(series, future, sequence, column)
    levels = np.r_[0.5, (1 - widths) / 2, (1 + widths) / 2]
    each = jax.tree.map(lambda event: levels.reshape(-1, 1, 1, *[1] * len(event)), future.event_shape, is_leaf=is_shape)
    quantiles = future.quantile(each)
    quantiles = np.asarray(quantiles if part is None else quantiles[part])
    median, *ends = quantiles[:, sequence].reshape(len(levels), steps, -1)[..., index]

    ax, colour, t = axes_or_new(ax, figsize=(9, 3)), colours(1)[0], len(past)
    shown = np.arange(0 if last is None else max(t - positive_integer(last, "last"), 0), t)
    artists: list[Any] = ax.plot(shown, past[shown], color="black", linewidth=0.8, label="observed")
    # The fan opens from the last observation, so that a forecast of one step has a width.
    ahead = np.arange(t - 1, t + steps)
    artists += ax.plot(ahead, np.r_[past[-1], median], color=colour, linewidth=1.5, label="median")
    for j, mass in enumerate(widths):
        low, high = (np.r_[past[-1], end] for end in (ends[j], ends[len(widths) + j]))
        shade = 0.15 + 0.45 * j / len(widths)  # opaque, so that the legend shows the same colours
        tint = shade * colour[:3] + (1 - shade) * np.array(ax.get_facecolor()[:3])
        artists.append(ax.fill_between(ahead, low, high, facecolor=tint, label=f"{100 * mass:g}%"))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_xlabel("time step")
    ax.set_ylabel(name, **LITERAL)
    legend(ax, artists, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _column(series: Any, future: Any, sequence: int, column: Any) -> tuple[np.ndarray, Any, int, str]:
    """A column's observed values, its member in a `Product` or None, its place among the member's, and its name."""
    n, events = future.batch_shape[0], future.event_shape
    if isinstance(series, list) and len(series) == n and not np.isscalar(series[0]):
        series, sequence, n = series[sequence], 0, 1
    data, part = as_data(series), None
    x, names = data.x, None
    if isinstance(events, Mapping):
        x, family = future.family.read(x), future.family
        places = {
            own.name: (own.part, family.columns_of(own.part).index(own)) for own in getattr(family, "columns", ())
        } or {member: (member, 0) for member in events}
        label = list(places)[column] if isinstance(column, int) and 0 <= column < len(places) else column
        part, column = label if isinstance(label, tuple) else places.get(label, (None, 0))
        if part not in events:
            raise ValueError(f"There is no column {label!r} among {list(places)}.")
        x, events = x[part], events[part]
    if isinstance(x, tuple):
        x = _outcome(x, future, part)
    if is_frame(x):
        x = match(x, dict(getattr(future, "names", None) or ()))
        names = list(names_of(x))
    d = int(np.prod(events))
    names = names or ([str(x.name)] if d == 1 and getattr(x, "name", None) else [f"column {j}" for j in range(d)])
    index = names.index(str(column)) if str(column) in names else column
    if not isinstance(index, int | np.integer) or not -d <= index < d:
        raise ValueError(f"There is no column {column!r} among {names}.")
    cells = np.asarray(as_unrounded(x), float)
    if cells.size % (n * d) or (d > 1 and cells.shape[-1] != d):
        raise ValueError(f"The forecast is for {n} sequences of {d} columns, but the series has shape {cells.shape}.")
    past = cells.reshape(n, -1, d)[sequence, :, index]
    past = past if data.lengths is None else past[: int(np.ravel(data.lengths)[sequence])]
    return past, part, int(index), names[index] if part is None else str(label)


def _outcome(x: tuple[Any, ...], future: Any, part: Any) -> Any:
    """The entry of a tuple that is forecast. It follows covariates and inputs, and comes before trials and noise."""
    family = getattr(future, "family", None)
    family = family if family is None or part is None else family.families[part]
    return x[-1] if family is None or family.given(x) is x[0] else x[0]
