"""What a family remembers of a frame's columns, and how text becomes levels."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxem.core.frames import HOW_TO_READ, Source, some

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
