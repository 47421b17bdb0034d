"""Reading the columns of pandas, polars and pyarrow frames, through narwhals."""

import collections
import functools
import itertools
import numbers
from collections.abc import Collection
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals import dependencies

HOW_TO_READ = (
    "Tell the file's reader how it is written, as with the na_values=, decimal=, thousands=, sep= and skiprows= of "
    "pandas.read_csv"
)


class Source:
    """A column of a frame."""

    def __init__(self, name: str, native: Any) -> None:
        self.name, self.series = name, nw.from_native(native, series_only=True)

    @functools.cached_property
    def kind(self) -> str | None:
        """One of "numeric", "boolean", "categorical" and "empty"; None for a type that no family reads."""
        dtype = self.series.dtype
        if self._nulls.all():
            return "empty"
        if self._is_typed:
            return "boolean" if dtype == nw.Boolean else "numeric"
        if self.is_coded:
            return "categorical"
        if dtype.is_temporal() or dtype.is_nested():
            return None
        values = self.distinct[1]
        if all(isinstance(value, bool | np.bool_) for value in values):
            return "boolean"
        if all(isinstance(value, numbers.Number) for value in values):
            return "numeric"
        return "categorical" if any(isinstance(value, str) for value in values) else None

    @property
    def is_coded(self) -> bool:
        """Whether the column's type says that it holds categories."""
        return self.series.dtype in (nw.Categorical, nw.Enum)

    @functools.cached_property
    def distinct(self) -> tuple[np.ndarray, list[Any]]:
        """A code for each row with -1 for null, and the distinct values that the codes stand for."""
        cells = list(itertools.compress(self.series.to_list(), (~self._nulls).tolist()))
        try:
            known = {value: code for code, value in enumerate(dict.fromkeys(cells))}
        except TypeError as error:
            raise ValueError(f"Column {self.name!r} must hold one value in each cell, but: {error}.") from error
        codes = np.full(len(self.series), -1)
        codes[~self._nulls] = np.fromiter(map(known.__getitem__, cells), int, len(cells))
        return codes, list(known)

    def declared_levels(self) -> list[Any] | None:
        """The levels that the column lists, used or not. A polars `Categorical` shares its list with other columns."""
        dtype = str(getattr(self.series.to_native(), "dtype", None))
        lists = self.series.dtype == nw.Enum or dtype == "category" or self.series.implementation.is_pyarrow()
        return self.series.cat.get_categories().to_list() if self.is_coded and lists else None

    def cell(self, code: int) -> str:
        """One of the distinct values and where it first occurs, for a message."""
        codes, values = self.distinct
        return f"{values[code]!r} in row {np.argmax(codes == code)}"

    def numbers(self) -> np.ndarray:
        """The values, with NaN for null. Raises `ValueError` for any that is not a number."""
        if self._is_typed:
            values = self.series.to_numpy()
            return np.where(self._nulls, np.nan, values).astype(float) if values.dtype == object else values
        if self.kind is None:
            raise ValueError(
                f"Column {self.name!r} must hold numbers, but has the type {self.series.dtype}. "
                "Drop it, or convert it (dates to days since the first, say)."
            )
        codes, found = self.distinct
        table = np.full(len(found) + 1, np.nan)
        for code, value in enumerate(found):
            try:
                table[code] = float(value)
            except (TypeError, ValueError):
                raise ValueError(
                    f"Column {self.name!r} must hold numbers, but has {self.cell(code)}. {HOW_TO_READ}. "
                    "For text or categories, take the family from jaxem.family_for(frame)."
                ) from None
        return table[codes]

    @property
    def _is_typed(self) -> bool:
        return self.series.dtype.is_numeric() or self.series.dtype == nw.Boolean

    @functools.cached_property
    def _nulls(self) -> np.ndarray:
        """NaN counts as null, although polars and Arrow tell them apart."""
        nulls = self.series.is_null().to_numpy().astype(bool)
        return nulls | np.isnan(self.series.to_numpy()) if self.series.dtype.is_float() else nulls


def is_frame(x: Any) -> bool:
    return dependencies.is_pandas_dataframe(x) or dependencies.is_polars_dataframe(x) or _is_arrow(x)


def names_of(frame: Any) -> tuple[str, ...]:
    """The names of the columns. Those that are not text are matched by `str`."""
    return tuple(map(str, frame.column_names if _is_arrow(frame) else frame.columns))


def sources(frame: Any, names: Collection[str] | None = None) -> dict[str, Source]:
    """The columns of these names, or all of them."""
    if not is_frame(frame):
        raise ValueError(f"Expected a pandas or polars DataFrame or a pyarrow Table, not a {type(frame).__name__}.")
    names = names_of(frame) if names is None else names
    return {name: Source(name, _column(frame, j)) for name, j in zip(names, _positions(frame, names), strict=True)}


def with_columns(frame: Any, names: Collection[str]) -> Any:
    """The frame with just these columns, in this order."""
    positions = _positions(frame, names)
    if _is_arrow(frame):
        return frame.select(positions)
    return getattr(frame, "iloc", frame)[:, positions]


def as_numbers(frame: Any) -> np.ndarray:
    """(n, d) values of all the columns, with NaN for null."""
    names = names_of(frame)
    # pandas keeps plain numbers in whole blocks, which are far quicker to read than many columns.
    if dependencies.is_pandas_dataframe(frame) and all(map(_is_plain, set(frame.dtypes))):
        return np.asarray(frame)
    return np.array([Source(name, _column(frame, j)).numbers() for j, name in enumerate(names)]).T


def some(items: Collection[Any]) -> str:
    """The first few items, for a message."""
    return ", ".join(map(repr, list(items)[:10])) + (f" and {len(items) - 10} more" if len(items) > 10 else "")


def _is_arrow(x: Any) -> bool:
    arrow = dependencies.get_pyarrow()
    return arrow is not None and isinstance(x, arrow.Table | arrow.RecordBatch)


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiu"


def _column(frame: Any, position: int) -> Any:
    if _is_arrow(frame):
        return dependencies.get_pyarrow().table(frame.select([position])).column(0)
    return getattr(frame, "iloc", frame)[:, position]


def _positions(frame: Any, names: Collection[str]) -> list[int]:
    own = names_of(frame)
    counts = collections.Counter(own)
    if absent := [name for name in names if name not in counts]:
        raise ValueError(f"The frame lacks the column {some(absent)}. It has {some(counts)}.")
    if repeated := [name for name in dict.fromkeys(names) if counts[name] > 1]:
        raise ValueError(f"The frame has more than one column named {some(repeated)}.")
    positions = {name: j for j, name in enumerate(own)}
    return [positions[name] for name in names]
