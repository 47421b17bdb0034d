"""Telling when float32 has destroyed what the data say."""

from collections.abc import Callable

import numpy as np

ADVICE = "Subtract an offset or rescale first, or enable x64: jax.config.update('jax_enable_x64', True)."

_FEW_FLOATS = 32  # a column that spans no more floats than this has lost its shape


def check_rounding(array: np.ndarray, name: str) -> np.ndarray:
    """The array in float32, or a `ValueError` if that overflows."""
    try:
        with np.errstate(over="raise"):
            return array.astype(np.float32)
    except FloatingPointError:
        raise ValueError(f"{name} holds values too large for float32. {ADVICE}") from None


def narrow_columns(array: np.ndarray) -> np.ndarray:
    """(d,) which columns span only a few floats in float32. Constant ones do."""
    columns = array.reshape(-1, array.shape[-1] if array.ndim > 1 else 1)
    with np.errstate(invalid="ignore"):
        low, high = np.fmin.reduce(columns, initial=np.inf), np.fmax.reduce(columns, initial=-np.inf)
        return high - low <= _FEW_FLOATS * np.spacing(np.abs(high).astype(np.float32))


def refuse_merged(exact: np.ndarray, label: Callable[[int], str]) -> None:
    """Raise `ValueError` if float32 would merge the values of a whole column."""
    columns = exact.reshape(-1, exact.shape[-1] if exact.ndim > 1 else 1)
    for column in np.flatnonzero(narrow_columns(exact)):
        values = np.unique(columns[np.isfinite(columns[:, column]), column]).astype(float)
        # Values that differ only by float64's own rounding are ties.
        if np.any((np.diff(values) > 1e-12 * np.abs(values[1:])) & (np.diff(values.astype(np.float32)) == 0)):
            raise ValueError(f"float32 is too coarse for {label(int(column))}: it would merge its values. {ADVICE}")


def blurred_column(exact: np.ndarray, dtype: np.dtype) -> int | None:
    """A column in which rounding to `dtype` hides the spread of these (n, d) rows, given the other columns.

    Rows that are truly tied, or a column that truly is a copy, have no spread to hide.
    """
    exact = exact[~np.isnan(exact).any(1)].astype(float)
    if len(exact) < 2:
        return None
    error = np.spacing(np.abs(exact).max(0).astype(dtype)) / 12**0.5
    # Only columns with a large offset are suspect. In the others, so thin a direction means that one column is a copy
    # of another.
    columns = np.flatnonzero(exact.std(0) < 2e4 * np.finfo(dtype).eps ** -0.2 * error)
    scaled = (exact[:, columns] - exact[:1, columns]) / error[columns]
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(scaled.T))) if len(columns) else (np.zeros(0), None)
    # What is left of a true tie or copy is the rounding of float64, in the values or in the decomposition.
    lost = np.flatnonzero((variances > 1e-12 + 1e-14 * variances.sum()) & (variances < 300))
    return int(columns[np.abs(axes[:, lost[0]]).argmax()]) if axes is not None and len(lost) else None
