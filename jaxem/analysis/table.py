"""Tables for terminals and notebooks."""

import html
import math
from typing import Any

_TWO_DECIMALS = {"log_likelihood", "bound", "aic", "bic", "icl"}  # only their differences matter


class Table(list[dict[str, Any]]):
    """A list of rows, each a dict with the same keys, so `pandas.DataFrame` and `polars.DataFrame` take it."""

    def to_frame(self) -> Any:
        """The rows as a pandas frame."""
        import pandas

        return pandas.DataFrame(self)

    def __repr__(self) -> str:
        columns = []
        for name, is_text, cells in self._columns():
            width = max(map(len, [name, *cells]))
            columns.append([cell.ljust(width) if is_text else cell.rjust(width) for cell in (name, *cells)])
        return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))

    def _repr_html_(self) -> str:
        def cell(tag: str, text: str, is_text: bool) -> str:
            # MathJax would read what lies between two dollar signs.
            style = f'class="tex2jax_ignore mathjax_ignore" style="text-align: {"left" if is_text else "right"}"'
            return f"<{tag} {style}>{html.escape(text)}</{tag}>"

        columns = self._columns()
        head = "".join(cell("th", name, is_text) for name, is_text, _ in columns)
        lines = zip(*([cell("td", text, is_text) for text in cells] for _, is_text, cells in columns), strict=True)
        body = "".join(f"<tr>{''.join(line)}</tr>" for line in lines)
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"

    def _columns(self) -> list[tuple[str, bool, list[str]]]:
        """The name, kind and cells of each column that has something to show."""
        columns = [
            (name, any(isinstance(row[name], str) for row in self), [_text(name, row[name]) for row in self])
            for name in (self[0] if self else ())
        ]
        return [column for column in columns if any(column[2])]


def _text(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return "" if value is None else printable(str(value))
    if math.isnan(value):
        return "nan"
    value = float(f"{value:.3g}") if name == "error" else value
    return f"{value:.2f}" if name in _TWO_DECIMALS else f"{value:.6g}"


def printable(text: str) -> str:
    """The text on one line, with control characters spelled out so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def describe(model: Any) -> str:
    """The model's `repr` on one short line."""
    text = " ".join(repr(model).split())
    return text if len(text) <= 100 else f"{text[:70]}...{text[-27:]}"
