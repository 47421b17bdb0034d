"""From a pandas, polars or pyarrow frame to a family, and to the arrays that it reads."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.data.arrays import Data
from jaxem.data.frames import Source, sources
from jaxem.data.names import names_in
from jaxem.entry import read
from jaxem.families.columnwise.bernoulli import Bernoulli
from jaxem.families.frame import FEW_LEVELS, Column, FrameFamily, check_categories, levels_of
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.simplex.categorical import Categorical
from jaxem.numerics.pytree import Tree
from jaxem.protocols.family import Family
from jaxem.protocols.model import Model


def family_for(
    frame: Any,
    families: Mapping[Any, Family] | None = None,
    *,
    numeric: Family | None = None,
    categorical: Iterable[Any] = (),
    missing: bool | None = None,
) -> FrameFamily:
    """A family for the columns of a pandas, polars or pyarrow frame. It remembers their names and levels.

    It is a `Product` of up to three parts: "numeric", one `Gaussian` over all numbers; "boolean", a `Bernoulli` for
    booleans and for numbers that are just 0 and 1; and "categorical", a `Categorical` for text and categories.

    Args:
        families: Further parts: a family for a column's name, or for a tuple of names.
        numeric: The family of the "numeric" part, such as `Gaussian("diag")` or `StudentT()`.
        categorical: Names of columns to read as categories whatever their type, such as answers from 1 to 5.
        missing: Whether nulls are missing at random. None says so for each part that holds one in this frame.
    """
    found = sources(frame)
    if not found:
        raise ValueError("The frame has no columns.")
    if not isinstance(families, Mapping | None):
        raise ValueError(f"families must be a dict such as {{'visits': Poisson()}}, not {families!r}. See numeric=.")
    parts, owners = _named_parts(frame, families or {})
    coded = sources(frame, [str(name) for name in ([categorical] if isinstance(categorical, str) else categorical)])
    columns = tuple(_column(source, owners.get(name), name in coded) for name, source in found.items())
    automatic = {column.part for column in columns if column.name not in owners}
    if clashes := sorted(automatic & parts.keys()):
        raise ValueError(f"The name {clashes[0]!r} is taken by the part for the other columns. Rename that column.")
    if numeric is not None and "numeric" not in automatic:
        raise ValueError("numeric= is given, but no numeric column is left for it.")
    for part in sorted({column.part for column in columns}):
        own = [column for column in columns if column.part == part]
        family = _checked(parts[part] if part in parts else _default(part, own, numeric), own)
        nulls = any(np.isnan(column.encode(found[column.name])).any() for column in own)
        allowed = nulls if missing is None else missing
        parts[part] = dataclasses.replace(family, missing=True) if allowed else family  # type: ignore[type-var]
    return FrameFamily(parts, columns=columns)


def encode(model: Model, frame: Any, params: Tree = None) -> Any:
    """The arrays that the model reads from a frame, for use under `jit`, `vmap` and `grad`.

    For a family from `family_for` they are a dict by part, with categories as codes and nulls as NaN.
    `Data` that holds a frame gives `Data` of arrays. Under any other family, the columns are put in the order
    that `params` remember.
    """
    data = jax.tree.map(jnp.asarray, read(model, frame, names_in(params)))
    bare = all(field is None for name, field in vars(data).items() if name != "x")
    return data.x if bare and not isinstance(frame, Data) else data


def _named_parts(frame: Any, families: Mapping[Any, Family]) -> tuple[dict[str, Family], dict[str, str]]:
    """The user's families by the name of their part, and the part of each column that they claim."""
    parts: dict[str, Family] = {}
    owners: dict[str, str] = {}
    for key, family in families.items():
        names = list(sources(frame, [str(name) for name in (key if isinstance(key, tuple) else [key])]))
        if twice := [name for name in names if name in owners]:
            raise ValueError(f"Column {twice[0]!r} is given two families.")
        parts[part := ", ".join(names)] = family
        owners |= dict.fromkeys(names, part)
    return parts, owners


def _column(source: Source, part: str | None, is_category: bool) -> Column:
    kind = source.kind
    categories = is_category or kind == "categorical"
    if kind == "empty" or (categories and not (levels := levels_of(source))):
        raise ValueError(f"Column {source.name!r} holds no values. Drop it.")
    if categories:
        if not is_category:
            check_categories(source)
        wanted = is_category or part or source.declared_levels()
        # A level that occurs in one row alone has probability 0 in all other components, so EM could never move that
        # row.
        if not wanted and len(levels) > max(FEW_LEVELS, 0.9 * len(source.series)):
            raise ValueError(
                f"Column {source.name!r} has {len(levels)} different values in {len(source.series)} rows, as an "
                "identifier has. Drop it, or name it in categorical= to model it all the same."
            )
        return Column(source.name, part or "categorical", levels)
    if kind is None:
        raise ValueError(
            f"Column {source.name!r} holds {source.series.dtype}, which is not all numbers, booleans or text. "
            "Drop it, convert it (dates to days since the first, say), or name it in categorical=."
        )
    if kind == "numeric":
        values = source.numbers()
        if np.nanmin(values) == 0 and np.nanmax(values) == 1 and not np.any((values > 0) & (values < 1)):
            kind = "boolean"  # normal components would collapse onto the two values
    return Column(source.name, part or kind)


def _default(part: str, columns: list[Column], numeric: Family | None) -> Family:
    if part == "categorical":
        return Categorical([len(column.levels or ()) for column in columns])
    return Bernoulli() if part == "boolean" else numeric or Gaussian()


def _checked(family: Any, columns: list[Column]) -> Family:
    if not isinstance(family, Family):
        raise ValueError(f"Column {columns[0].name!r} needs a family, such as jaxem.Poisson(), not {family!r}.")
    for column in columns:
        if column.levels is not None and not isinstance(family, Categorical | Bernoulli):
            raise ValueError(f"Column {column.name!r} holds categories, which {type(family).__name__} cannot model.")
    return family
