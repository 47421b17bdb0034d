"""How a fit was found: its steps, its runs, and the choice among models."""

import collections
import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxem.analysis.selection import Selection
from jaxem.analysis.table import describe
from jaxem.families.product import Product
from jaxem.fitting.result import Result, Status
from jaxem.plot.style import axes_or_new, colours, legend


def history(result: Result, *, ax: Axes | None = None, label: str | None = None) -> Axes:
    """F by step, for a result of `fit(..., history=m)`. A batch of results gives a line each.

    `label` names the line in a legend, for comparing fits on the same axes.
    """
    _require(result, Result, "history", "fit")
    energies = np.asarray(result.history)
    if energies.size == 0:
        raise ValueError("This result has no history. Call fit with history=, the number of steps to keep.")
    ax = axes_or_new(ax)
    steps = np.arange(1, energies.shape[-1] + 1)
    lines = ax.plot(steps, energies.reshape(-1, len(steps)).T, marker=".")
    if label is not None:
        lines[0].set_label(label)
        named = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]  # matplotlib's default
        legend(ax, named)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step", ylabel="free energy F (nats per unit weight)")
    return ax


def restarts(result: Result, *, ax: Axes | None = None) -> Axes:
    """The log-likelihood at which each run of a fit ended, in order, marked by why it ended.

    The default search scores its runs on a sample if the data are large, so they scatter about the line.
    """
    _require(result, Result, "restarts", "fit")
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


def criterion(selection: Selection, *, ax: Axes | None = None) -> Axes:
    """The criterion of `select` by k, with a line for each set of models that differ only in k.

    A star marks the choice. Hollow marks are fits with a flaw, which rank behind all sound ones. Failures are gaps.
    """
    _require(selection, Selection, "criterion", "select")
    name, groups = selection.criterion, collections.defaultdict(list)
    for model, row in zip(selection.models, selection.table, strict=True):
        groups[repr(model.replace(k=None))].append((model, row))
    ax, lines = axes_or_new(ax), []
    labels = _labels([group[0][0] for group in groups.values()])
    looks = zip(colours(len(groups)), itertools.cycle("os^vD<>"))
    for group, label, (colour, marker) in zip(groups.values(), labels, looks, strict=True):
        k, score, flaw = np.array(sorted((row["k"], row[name], row["flaw"]) for _, row in group)).T
        lines += ax.plot(k, score, marker=marker, markersize=5, color=colour, label=label)
        ax.plot(k[flaw > 0], score[flaw > 0], marker, markersize=5, color=colour, markerfacecolor="white")
    best = selection.table[selection.index]
    ax.plot(best["k"], best[name], "*", color="black", markersize=14)
    if len(lines) > 1:
        legend(ax, lines, fontsize="small", ncols=1 + len(lines) // 8)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="components k", ylabel=f"{name.upper()} (lower is better)")
    return ax


def _require(value: Any, kind: type, caller: str, source: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{caller} draws what jaxem.{source} returns, not a {type(value).__name__}.")


def _labels(models: list[Any]) -> list[str]:
    """The shortest kind of name that tells the models apart. Of products, only the members that differ are named."""
    members = [model.family.families if isinstance(model.family, Product) else {"": model.family} for model in models]
    shared = set.intersection(*({(part, repr(family)) for part, family in own.items()} for own in members))
    distinct = [[family for part, family in own.items() if (part, repr(family)) not in shared] for own in members]
    for name in (lambda family: getattr(family, "covariance", ""), lambda family: type(family).__name__, describe):
        labels = [" ".join(map(name, families)).strip() for families in distinct]
        if all(labels) and len(set(labels)) == len(models):
            return labels
    return [describe(model.replace(k=None)) for model in models]
