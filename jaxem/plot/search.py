"""How a fit was found."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxem.fitting.result import Result, Status
from jaxem.plot.style import LITERAL, axes_or_new


def history(result: Result, *, ax: Axes | None = None, label: str | None = None) -> Axes:
    """F by step, for a result of `fit(..., history=m)`. A batch of results gives a line each.

    `label` names the line in a legend, for comparing fits on the same axes.
    """
    energies = np.asarray(result.history)
    if energies.size == 0:
        raise ValueError("This result has no history. Call fit with history=, the number of steps to keep.")
    ax = axes_or_new(ax)
    steps = np.arange(1, energies.shape[-1] + 1)
    lines = ax.plot(steps, energies.reshape(-1, len(steps)).T, marker=".")
    if label is not None:
        lines[0].set_label(label)
        named = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]  # matplotlib's default
        for text in ax.legend(named, [line.get_label() for line in named]).get_texts():
            text.set(**LITERAL)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step", ylabel="free energy F (nats per unit weight)")
    return ax


def restarts(result: Result, *, ax: Axes | None = None) -> Axes:
    """The log-likelihood at which each run of a fit ended, in order, marked by why it ended.

    The default search scores its runs on a sample if the data are large, so they scatter about the line.
    """
    if np.ndim(result.log_likelihood):
        raise ValueError("restarts draws one result, but this is a batch. Pick one with jax.tree.map.")
    ends, statuses = np.asarray(result.runs.log_likelihood), np.asarray(result.runs.status)
    ax = axes_or_new(ax)
    for status, marker in zip(Status, "o^vxsx", strict=True):
        if len(runs := np.flatnonzero((statuses == status) & np.isfinite(ends))):
            ax.plot(runs + 1, ends[runs], marker, color=f"C{status.value}", label=status.name.lower().replace("_", " "))
    ax.axhline(float(result.log_likelihood), color="gray", linestyle="--", zorder=1, label="the fit returned")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set(xlabel="run", ylabel="log-likelihood")
    ax.legend()
    return ax
