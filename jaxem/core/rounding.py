"""Refusing float64 data that float32 would destroy."""

import numpy as np

_SAMPLE = 4096
_HOW = "Subtract an offset or rescale first, or enable x64: jax.config.update('jax_enable_x64', True)."


def check_rounding(array: np.ndarray, name: str) -> np.ndarray:
    """The array in float32, or a `ValueError` if rounding would erase the spread of a column or a cluster."""
    try:
        with np.errstate(over="raise"):
            rounded = array.astype(np.float32)
    except FloatingPointError:
        raise ValueError(f"{name} holds values too large for float32. {_HOW}") from None
    columns = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    if len(columns) > _SAMPLE:
        columns = columns[np.random.default_rng(0).integers(len(columns), size=_SAMPLE)]
    exact = np.sort(np.where(np.isfinite(columns), columns, np.nan).T, axis=1)
    # Values that differ only by float64's own rounding are ties.
    distinct = np.diff(exact, axis=1) > 1e-12 * np.abs(exact[:, 1:])
    merged = distinct & (np.diff(exact.astype(np.float32), axis=1) == 0)
    for column in np.flatnonzero(merged.any(1)):
        if _is_destroyed(exact[column, np.r_[True, distinct[column]]]):
            raise ValueError(f"float32 is too coarse for column {column} of {name}: it would merge its values. {_HOW}")
    return rounded


def _is_destroyed(distinct: np.ndarray) -> bool:
    """Whether a group of sorted values, or all of them, would fall on a handful of floats."""
    floats, counts = np.unique(distinct.astype(np.float32), return_counts=True)
    reach = 64 * np.spacing(np.abs(floats)).astype(float)
    nearby = np.searchsorted(distinct, floats + reach) - np.searchsorted(distinct, floats - reach)
    return bool(np.ptp(distinct) < reach.max() / 2 or np.any(counts >= 8 + 0.08 * nearby))
