"""Reading the columns of pandas and polars frames. Neither library is imported before a frame of it arrives."""

import abc
import collections
from collections.abc import Collection, Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np

Level = str | int | float | bool


class Column(NamedTuple):
    """What a family remembers of a frame's column.

    Attributes:
        part: The name of the family that models it.
        levels: For a category, what the codes 0, 1, ... stand for.
    """

    name: str
    part: str
    levels: tuple[Level, ...] | None = None

    def codes(self, values: Iterable[Any]) -> list[int]:
        """The code of each of these levels."""
        known, found = {level: code for code, level in enumerate(self.levels or ())}, list(map(_plain, values))
        if unknown := [level for level in found if level not in known]:
            raise ValueError(
                f"Column {self.name!r} has the unknown level {_some(unknown)}. The model knows {_some(known)}."
            )
        return [known[level] for level in found]


class Source(abc.ABC):
    """A column of a frame."""

    def __init__(self, name: str, series: Any) -> None:
        self.name, self.series = name, series

    @abc.abstractmethod
    def kind(self) -> str | None:
        """One of "numeric", "boolean", "categorical" and "empty"; None for a type that no family reads."""

    @abc.abstractmethod
    def floats(self) -> np.ndarray:
        """The values, with NaN for null. Float32 if the column is, and otherwise float64."""

    @abc.abstractmethod
    def factorize(self) -> tuple[np.ndarray, list[Any]]:
        """Codes with -1 for null, and the distinct values that they stand for."""

    @abc.abstractmethod
    def declared_levels(self) -> list[Any] | None:
        """The levels that the column's type lists."""

    def levels(self) -> tuple[Level, ...]:
        """The declared levels in their order, or else the values that occur, sorted."""
        if declared := self.declared_levels():
            return tuple(map(_plain, declared))
        found = set(map(_plain, self.factorize()[1]))
        return tuple(sorted(found, key=lambda level: (isinstance(level, str), level)))

    def encode(self, column: Column) -> np.ndarray:
        """Numbers, or the codes of the column's levels. Null is NaN."""
        if column.levels is None:
            if (kind := self.kind()) == "empty":
                return np.full(len(self.series), np.nan)
            if kind not in ("numeric", "boolean"):
                raise ValueError(f"Column {self.name!r} must hold numbers, but has the type {self.series.dtype}.")
            return self.floats()
        codes, found = self.factorize()
        return np.array([*column.codes(found), np.nan])[codes]


class _Pandas(Source):
    KINDS: ClassVar[dict[str, str]] = {
        **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal"], "numeric"),
        **dict.fromkeys(["string", "categorical"], "categorical"),
        "boolean": "boolean",
    }

    def kind(self) -> str | None:
        from pandas.api.types import infer_dtype

        return self.KINDS.get(infer_dtype(self.series)) if self.series.notna().any() else "empty"

    def floats(self) -> np.ndarray:
        narrow = getattr(self.series.dtype, "numpy_dtype", self.series.dtype) in (np.float16, np.float32)
        return self.series.to_numpy(np.float32 if narrow else np.float64, na_value=np.nan)

    def factorize(self) -> tuple[np.ndarray, list[Any]]:
        codes, found = self.series.factorize()
        return codes, list(found)

    def declared_levels(self) -> list[Any] | None:
        return list(self.series.cat.categories) if self.series.dtype.name == "category" else None


class _Polars(Source):
    def kind(self) -> str | None:
        import polars as pl

        if (dtype := self.series.dtype).is_numeric():
            return "numeric" if len(self._known()) else "empty"
        kinds = {pl.Boolean: "boolean"} | dict.fromkeys([pl.String, pl.Categorical, pl.Enum], "categorical")
        return kinds.get(dtype.base_type()) if len(self._known()) else "empty"

    def floats(self) -> np.ndarray:
        import polars as pl

        return self.series.cast(pl.Float32 if self.series.dtype == pl.Float32 else pl.Float64).to_numpy()

    def factorize(self) -> tuple[np.ndarray, list[Any]]:
        import polars as pl

        if not len(found := self._known().unique(maintain_order=True)):
            return np.full(len(self.series), -1), []
        codes = self.series.replace_strict(found, range(len(found)), default=-1, return_dtype=pl.Int64)
        return codes.to_numpy(), found.to_list()

    def declared_levels(self) -> list[Any] | None:
        import polars as pl

        return self.series.dtype.categories.to_list() if self.series.dtype == pl.Enum else None

    def _known(self) -> Any:
        return (self.series.drop_nans() if self.series.dtype.is_float() else self.series).drop_nulls()


def library_of(x: Any) -> str | None:
    """Whether this is a frame of "pandas" or of "polars"; None for anything else."""
    homes = {cls.__module__.partition(".")[0] for cls in type(x).__mro__ if cls.__name__ == "DataFrame"}
    return next(iter(homes & {"pandas", "polars"}), None)


def sources(frame: Any, names: Collection[str] | None = None) -> dict[str, Source]:
    """The columns of these names, or all of them. Names that are not text are matched by `str`."""
    if library_of(frame) == "pandas":
        found: list[Source] = [_Pandas(str(name), series) for name, series in frame.items()]
    elif library_of(frame) == "polars":
        found = [_Polars(series.name, series) for series in frame.get_columns()]
    else:
        raise ValueError(f"Expected a pandas or polars DataFrame, not a {type(frame).__name__}.")
    counts = collections.Counter(source.name for source in found)
    names = counts if names is None else names
    if absent := [name for name in names if name not in counts]:
        raise ValueError(f"The frame lacks the column {_some(absent)}. It has {_some(counts)}.")
    if repeated := [name for name in names if counts[name] > 1]:
        raise ValueError(f"The frame has more than one column named {_some(repeated)}.")
    by_name = {source.name: source for source in found}
    return {name: by_name[name] for name in names}


def _plain(level: Any) -> Level:
    """A level that is hashable and fits in a file. Intervals, dates and the like become their text."""
    level = level.item() if isinstance(level, np.generic) else level
    return level if type(level) in (str, int, float, bool) else str(level)


def _some(items: Collection[Any]) -> str:
    return ", ".join(map(repr, list(items)[:10])) + (f" and {len(items) - 10} more" if len(items) > 10 else "")
