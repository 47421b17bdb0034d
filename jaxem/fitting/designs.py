"""Refusing to fit covariates of which rounding would hide a direction, such as a year with its square and cube.

Compiled code sees only the rounded numbers, and takes such a column for a combination of the others. The user's own
arrays can tell the two apart. Predictions need no such check: they do not have to separate the columns.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxem.data.arrays import Reread
from jaxem.numerics.control import is_concrete
from jaxem.numerics.design import Linear
from jaxem.numerics.pytree import nodes_where

_SAMPLE = 4096  # rows, or four for each column
_MARGIN = 3  # times ε: a little over the rounding at which a `Basis` gives a column up
_HARMLESS = 1e-5  # of a column's spread: rounding that hides no more than this hides nothing worth fitting
_EXACT = 1e-5  # of float32's rounding: a column this close to the others is a combination of them in float64 too


def check_designs(model: Any, reread: Reread, dtype: Any) -> None:
    """Raise `ValueError` if a fit in this type would lose a column of a regression or a linear gate.

    The shapes of the data have been checked.
    """
    if dtype != np.float32 or not nodes_where(lambda node: isinstance(node, Linear), model):
        return
    with jax.enable_x64(True):
        data = reread()
    if model.sequential and isinstance(data.gate, np.ndarray | jax.Array):  # a row for each step
        steps = jax.eval_shape(lambda data: model.observe(data, dtype), data).gate
        data = data.replace(gate=data.gate.reshape(math.prod(steps.shape[:2]), -1))
    for part, x in [*_parts(getattr(model, "family", None), data.x), *_parts(getattr(model, "gate", None), data.gate)]:
        at_hand = is_concrete(x) and all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(x))
        if at_hand and not part.fixed and (column := _first_lost(_some_rows(part.covariates(x)))) is not None:
            raise ValueError(
                f"float32 is too coarse for column {column} of the covariates of {type(part).__name__}: rounding hides "
                "how it differs from a constant and the columns before it. Subtract an offset before taking powers "
                "or products, drop the column, or enable x64: jax.config.update('jax_enable_x64', True)."
            )


def _parts(owner: Any, x: Any) -> Iterator[tuple[Any, Any]]:
    """Each linear family or gate within, with its observations."""
    owner = getattr(owner, "inner", owner)  # the family of an HMM's mixtures
    members = getattr(owner, "families", ())
    if isinstance(owner, Linear):
        yield owner, x
    elif not isinstance(members, Mapping):
        for member in members:
            yield from _parts(member, x)
    elif isinstance(x, Mapping):
        for name, member in members.items():
            yield from _parts(member, x[name])


def _some_rows(array: np.ndarray) -> np.ndarray:
    """(m, p) finite rows in float64, spread over the data."""
    if len(array) > (most := max(_SAMPLE, 4 * array.shape[1])):
        array = array[np.random.default_rng(0).integers(len(array), size=most)]
    array = array.astype(float)
    return array[np.isfinite(array).all(1)]


def _first_lost(x: np.ndarray) -> int | None:
    """The first column whose residual on those before it is real, and yet smaller than float32's rounding."""
    if len(x) < 2:
        return None
    offsets = x - x[0]  # which makes a constant column exactly 0
    factor = np.linalg.qr(offsets - offsets.mean(0), mode="r") / np.sqrt(len(x))
    sizes, spreads = np.abs(x).mean(0), np.linalg.norm(factor, axis=0)
    # Gram and Schmidt on the small factor. Each column of `mixes` makes that residual from the covariates.
    mixes = np.eye(len(sizes))
    for j in range(len(sizes)):
        residual, rounding = (
            np.linalg.norm(factor[:, j]),
            _MARGIN * np.finfo(np.float32).eps * np.abs(mixes[:, j]) @ sizes,
        )
        if residual > rounding:
            slopes = factor[:, j] @ factor[:, j + 1 :] / residual**2
            factor[:, j + 1 :] -= np.outer(factor[:, j], slopes)
            mixes[:, j + 1 :] -= np.outer(mixes[:, j], slopes)
        elif residual > _EXACT * rounding and rounding > _HARMLESS * spreads[j]:
            return j
    return None
