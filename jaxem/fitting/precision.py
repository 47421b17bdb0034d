"""Judging float32 against the fit: rounding is harmless unless a component is about as narrow as it."""

from typing import Any

import jax
import numpy as np

from jaxem.data.arrays import Data, Reread
from jaxem.data.rounding import ADVICE, blurred_column
from jaxem.fitting.result import Flaw, Result
from jaxem.numerics.control import array_module, fetch
from jaxem.numerics.pytree import Tree
from jaxem.protocols.family import is_spread, spread_tree, spreads
from jaxem.protocols.model import Model
from jaxem.steps import predict


def marked(model: Model, result: Result) -> Result:
    """The result, with the flaw `ROUNDED` if rounding shaped it. For data that came already rounded."""
    xp, ruined = array_module(result), False
    for spread in spreads(model, result.params):
        k, spacing = len(spread.centre), spread.spacing
        active, coarse = model.used(result.params)[:k, None], spread.is_coarse
        # If other components are wide enough for the floats, one that is a single value holds a code such as -999. That
        # is a true tie, and not rounding.
        tied = spread.is_tied & xp.any(active & ~coarse, 0, keepdims=True)
        # The M-step widens a column whose residual variance is lost to rounding in every component, so such a column
        # shows up as about 1,024 spacings wide.
        lost = result.collapsed[:k, None] & (spread.conditional <= 1100 * spacing) & (spacing > 1e-3 * spread.marginal)
        ruined |= xp.any(active & ~tied & (coarse | lost))
    return result.replace(
        flaw=xp.where(ruined & (result.flaw != Flaw.FAILED.value), np.int32(Flaw.ROUNDED), result.flaw)
    )


def is_suspect(model: Any, result: Result, active: np.ndarray) -> bool:
    """Whether rounding may have shaped the fit of a plain call."""
    found = fetch(spreads(model, result.params)) if model.num_components else []
    coarse = any(spread.is_coarse[active[: model.num_fitted]].any() for spread in found)
    return coarse or (bool(found) and bool(np.asarray(result.collapsed).any()))


def refuse_blurred(model: Any, params: Tree, data: Data, reread: Reread) -> None:
    """Raise `ValueError` if the rows of a component have a spread that rounding has hidden."""
    with jax.enable_x64(True):
        exact = reread()
    pairs: list[tuple[Any, Any]] = []
    found, measured = fetch(spread_tree(model, params)), model.family.measured(exact.x)
    jax.tree.map(lambda *pair: pairs.append(pair), found, measured, is_leaf=is_spread)
    owner = None
    for spread, cells in pairs:
        if spread is None:
            continue
        dtype, cells = spread.centre.dtype, np.asarray(cells).reshape(-1, spread.centre.shape[1])
        was_rounded = np.any((cells.astype(dtype) != cells) & ~np.isnan(cells))
        for j in np.flatnonzero(spread.is_coarse.any(1) | was_rounded):
            owner = np.asarray(predict(model, params, data)).reshape(-1) if owner is None else owner
            present = True if data.weights is None or data.weights.size != len(owner) else np.ravel(data.weights) > 0
            members = (owner == j * model.k // model.num_fitted) & present
            if (column := blurred_column(cells[members], dtype)) is not None:
                raise ValueError(f"{dtype} is too coarse for column {column} of x: it blurs a cluster. {ADVICE}")
