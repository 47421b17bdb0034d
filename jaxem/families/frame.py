"""A product of families that knows the columns of a frame by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxem.core.data import as_arrays
from jaxem.core.family import Family, Faults
from jaxem.core.frames import is_frame, sources
from jaxem.core.pytree import Tree, static
from jaxem.families.frame_columns import Column
from jaxem.families.product import Named, Product

_MOST_NAMED = 48  # with more columns an error names only the part, as a mask for each would slow compilation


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
