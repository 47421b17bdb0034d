"""A product of families that knows the columns of a frame by name, and how their text becomes levels."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxem.data.arrays import as_arrays
from jaxem.data.frames import HOW_TO_READ, Source, is_frame, some, sources
from jaxem.families.product import Named, Product
from jaxem.numerics.checks import Faults
from jaxem.numerics.pytree import Tree, static
from jaxem.protocols.family import Family

Level = str | int | float | bool

FEW_LEVELS = 20
"""Up to this many different values may well be categories, whatever they look like."""

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"\d{{1,4}}([-/.]) ?\d\d?\1 ?\d{{1,4}}(?![\d.])|^(19|20)\d\d[-/](0[1-9]|1[0-2])$|\d:\d\d"
    rf"|\d(st|nd|rd|th)?\.?[-/ ]?{_MONTH}\.?([-/, ]+\d|$)|\b{_MONTH}\.?[-/ ]\d",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+−($€£¥' ]*[.,]?\d[\d.,'’ ]*(e[-+]?\d+)?[-%$€£¥)* ]*", re.IGNORECASE)
_BOUND = re.compile(r"[<>≤≥]=? ?")
_QUANTITY = re.compile(r"\W*\d")  # such as "12.5 kg"

_MOST_NAMED = 48  # with more columns an error names only the part, as a mask for each would slow compilation


class Column(NamedTuple):
    """What a family remembers of a frame's column.

    Attributes:
        part: The name of the family that models it.
        levels: For a category, what the codes 0, 1, ... stand for.
    """

    name: str
    part: str
    levels: tuple[Level, ...] | None = None

    def codes(self, values: Iterable[Any]) -> list[float]:
        """The code of each of these levels. Blank text is null, and gets NaN."""
        levels = list(enumerate(self.levels or ()))
        known = {"": np.nan} | {_tidy(level): code for code, level in levels} | {level: code for code, level in levels}
        found = [level if level in known else _tidy(level) for level in map(_plain, values)]
        if unknown := [level for level in found if level not in known]:
            raise ValueError(
                f"Column {self.name!r} has the unknown level {some(unknown)}. "
                f"The model knows {some(self.levels or ())}."
            )
        return [known[level] for level in found]

    def encode(self, source: Source) -> np.ndarray:
        """Numbers, or the codes of the levels, with NaN for null. Float32 if the column is, and otherwise float64."""
        if self.levels is None:
            values = source.numbers()
            narrow = source.series.dtype.is_float() and values.itemsize < 8
            return values.astype(np.float32 if narrow else np.float64, copy=False)
        codes, found = source.distinct
        return np.array([*self.codes(found), np.nan])[codes]


def levels_of(source: Source) -> tuple[Level, ...]:
    """The declared levels in their order, or else the values that occur, sorted. Spacing makes no difference."""
    declared = source.declared_levels()
    levels = [level for level in dict.fromkeys(map(_tidy, declared or source.distinct[1])) if level != ""]
    return tuple(levels if declared else sorted(levels, key=lambda level: (isinstance(level, str), level)))


def check_categories(source: Source) -> None:
    """Raise `ValueError` for text that may well mean something other than its categories.

    What a marked number or an ambiguous date stands for is for the user to say, so nothing is parsed.
    """
    if doubt := _other_meaning(source) or _near_twins(source):
        raise ValueError(f"Column {source.name!r} {doubt}. To read it as categories as it is, name it in categorical=.")


def _other_meaning(source: Source) -> str | None:
    codes, values = source.distinct
    few = len(values) <= FEW_LEVELS
    if source.is_coded and (few or not any(isinstance(value, str) for value in values)):
        return None
    texts, counts = [str(_tidy(value)) for value in values], np.bincount(codes[codes >= 0])

    def are_most(matches: np.ndarray) -> bool:
        return bool(matches.mean() > 0.5 or np.average(matches, weights=counts) > 0.5)

    if are_most(dates := np.array([bool(_DATE.search(text)) for text in texts])):
        example = source.cell(int(dates.argmax()))
        return f"holds dates or times as text, such as {example}. Drop it, or convert it to days since the first, say"
    if few and all(text.isdecimal() for text in texts):
        return None  # numbered categories
    numbers = np.array([bool(_NUMBER.fullmatch(text)) for text in texts])
    marked = np.array([bool(_BOUND.match(text) if few else _QUANTITY.match(text)) for text in texts])
    if (numbers.any() or not few) and are_most(numbers | marked):
        example = source.cell(next((code for code, text in enumerate(texts) if not _is_float(text)), 0))
        return f"holds numbers as text, such as {example}. {HOW_TO_READ}, or convert the column"
    return None


def _near_twins(source: Source) -> str | None:
    """Levels such as "plain" and "Plain" are one that was mistyped, but the genotypes "Aa" and "aa" are two."""
    first: dict[str, int] = {}
    levels = list(map(_tidy, source.distinct[1]))
    for code, level in enumerate(levels):
        other = first.setdefault(unicodedata.normalize("NFKC", str(level)).casefold().rstrip("."), code)
        if levels[other] != level:
            return (
                f"has levels that differ only by case or form: {source.cell(other)} and {source.cell(code)}. "
                "If they are one level, spell them alike, in lower case say"
            )
    return None


def _is_float(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text))


def _plain(level: Any) -> Level:
    """A level that is hashable and fits in a file. Intervals, dates and the like become their text."""
    level = level.item() if isinstance(level, np.generic) else level
    return level if type(level) in (str, int, float, bool) else str(level)


def _tidy(level: Any) -> Level:
    """A level without the differences that no reader sees: spacing, and how accents are encoded."""
    level = _plain(level)
    return " ".join(unicodedata.normalize("NFC", level).split()) if isinstance(level, str) else level


class FrameFamily(Product):
    """What `family_for` returns. It reads a frame by name, an array in the order of `columns`, or `encode`'s dict.

    Attributes:
        columns: The name, part and levels of each column, in the order of the first frame.
    """

    _: dataclasses.KW_ONLY
    columns: tuple[Column, ...] = static()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(columns=tuple(Column(*column) for column in self.columns))
        if (parts := {column.part for column in self.columns}) != set(self.families):
            raise ValueError(f"The columns belong to {sorted(parts)}, but the families are {sorted(self.families)}.")

    def _shown(self) -> dict[str, Any]:
        return {"families": self.families, "columns": [column.name for column in self.columns]}

    def columns_of(self, part: str) -> tuple[Column, ...]:
        """The columns of one part, in the order of its values."""
        return tuple(column for column in self.columns if column.part == part)

    def read(self, x: Any) -> Named:
        if isinstance(x, Mapping):
            return super().read(x)
        return self._encode(x) if is_frame(x) else self._split(as_arrays(x), self.columns)

    def _encode(self, frame: Any) -> Named:
        found = sources(frame, [column.name for column in self.columns])
        arrays = {column.name: column.encode(found[column.name]) for column in self.columns}
        # Codes and booleans fit in any float, so the numbers alone decide the type.
        numeric = [c.name for c in self.columns if c.levels is None and found[c.name].kind == "numeric"]
        dtype = np.result_type(*{arrays[name].dtype for name in numeric} or [np.float64])
        parts = {
            part: np.stack([arrays[column.name] for column in self.columns_of(part)], 1, dtype=dtype)
            for part in self.families
        }
        try:
            return as_arrays(parts)
        except ValueError:  # its message numbers the columns of a part, so look for one to name
            for name in numeric:
                as_arrays(arrays[name], repr(name))
            raise

    def in_order(self, row: Any) -> Any:
        """One row with names or with text in it, as numbers in the order of `columns`. Others pass."""
        names = [column.name for column in self.columns]
        row = [row] if isinstance(row, str) else row
        if isinstance(row, list | tuple) and any(isinstance(cell, str) for cell in row):
            if len(row) != len(names):
                raise ValueError(f"The row must hold just the values of the columns {names}, not {row}.")
            row = dict(zip(names, row, strict=True))
        if is_frame(row) or not hasattr(row, "keys"):
            return row
        cells = {str(name): cell for name, cell in row.items()}
        scalars_by_name = cells.keys() == set(names) and not any(map(np.ndim, cells.values()))
        if cells.keys().isdisjoint(names) or (cells.keys() == self.families.keys() and not scalars_by_name):
            return row
        if absent := [name for name in names if name not in cells]:
            raise ValueError(f"The row lacks the column {absent[0]!r}. It has {list(cells)}.")
        return [cells[c.name] if c.levels is None else c.codes([cells[c.name]])[0] for c in self.columns]

    def _split(self, x: Any, columns: tuple[Column, ...]) -> Named:
        """An array with these columns on its last axis, by part."""
        if len(columns) == 1:
            return {columns[0].part: x}
        if np.shape(x)[-1:] != (len(columns),):
            names = [column.name for column in columns]
            raise ValueError(f"Expected a frame, or an array with the columns {names}, but got shape {np.shape(x)}.")
        parts = np.array([column.part for column in columns])
        return {part: x[..., np.flatnonzero(parts == part)] for part in set(parts.tolist())}

    def faults(self, x: Named) -> Faults:
        if len(self.columns) > _MOST_NAMED:
            return super().faults(x)
        nulls = {
            f"has a null in column {column.name!r}. To integrate nulls out, use family_for(frame, missing=True)": mask
            for part, member in self.families.items()
            if not member.missing
            for column, mask in zip(self.columns_of(part), jnp.isnan(x[part]).T, strict=False)
        }
        return {**nulls, **super().faults(x)}

    def marginal(self, params: Named, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        """Columns are the frame's, by name or number."""
        chosen = self._find(columns)
        family, params = super().marginal(params, self._places(chosen, in_order=True))
        return family.replace(columns=chosen), params

    def condition(self, params: Named, x: Any, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        known = self._find(columns)
        x = x if isinstance(x, Mapping) else self._split(jnp.atleast_1d(x), known)
        family, params = super().condition(params, x, self._places(known, in_order=False))
        return family.replace(columns=tuple(column for column in self.columns if column not in known)), params

    def _find(self, keys: tuple[Any, ...]) -> tuple[Column, ...]:
        by_key: dict[Any, Column] = dict(enumerate(self.columns)) | {column.name: column for column in self.columns}
        if unknown := [key for key in keys if str(key) not in by_key and key not in by_key]:
            raise ValueError(f"There is no column {unknown[0]!r} among {[column.name for column in self.columns]}.")
        return tuple(by_key.get(str(key)) or by_key[key] for key in keys)

    def _places(self, chosen: tuple[Column, ...], in_order: bool) -> tuple[Any, ...]:
        """The columns as `Product` names them: a part that is chosen whole by its name, others by (part, number)."""
        places: list[Any] = []
        for part in self.families:
            own = self.columns_of(part)
            numbers = [own.index(column) for column in chosen if column.part == part]
            whole = (numbers if in_order else sorted(numbers)) == list(range(len(own)))
            places += [part] if whole else [(part, number) for number in numbers]
        return tuple(places)
