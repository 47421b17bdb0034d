"""The data as named columns of numbers, with each row's weight and most probable component."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxem.core.data import as_data
from jaxem.core.entry import call
from jaxem.core.latent import ComponentModel
from jaxem.core.pytree import Tree
from jaxem.core.rows import Rows


@dataclasses.dataclass(frozen=True)
class Series:
    """One column.

    Attributes:
        part: Its name in a `Product`, or None.
        index: Its place in that part.
        levels: What its codes stand for, if it is a category.
    """

    name: str
    part: Any
    index: int
    values: np.ndarray
    levels: tuple[Any, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Table:
    """A row for each row of a mixture's data, or each time step of an HMM's. Those of weight 0 are left out.

    Attributes:
        shares: (k,) the mean posterior of each component.
    """

    columns: list[Series]
    weights: np.ndarray
    owners: np.ndarray
    shares: np.ndarray

    @classmethod
    def of(cls, model: ComponentModel, params: Tree, data: Any) -> "Table":
        x, weights, owners, shares = jax.device_get(call(_assign, model, params, data))
        present = weights > 0
        columns = []
        for part, observed in x.items() if isinstance(x, dict) else [(None, x)]:
            matrix = jax.tree.leaves(observed)[0][present].reshape(present.sum(), -1)
            names = _names(model, data, part, matrix.shape[1])
            columns += [Series(name, part, j, matrix[:, j], levels) for j, (name, levels) in enumerate(names)]
        return cls(columns, weights[present], owners[present], shares)

    def column(self, key: int | str) -> Series:
        """The column of this name, or else of this number."""
        names = [column.name for column in self.columns]
        if str(key) in names:
            return self.columns[names.index(str(key))]
        if isinstance(key, int | np.integer) and -len(names) <= key < len(names):
            return self.columns[key]
        raise ValueError(f"There is no column {key!r} among {names}.")


def _assign(model: ComponentModel, params: Tree, rows: Rows) -> tuple[Any, ...]:
    units, q = model.units(rows), model.posterior(params, rows)
    q = getattr(q, "marginals", q).reshape(len(units.weights), -1)
    return units.x, units.weights, model.predict(params, rows).reshape(-1), units.weights @ q / units.weights.sum()


def _names(model: ComponentModel, data: Any, part: Any, d: int) -> list[tuple[str, Any]]:
    """The name and the levels of each column of a part."""
    if part is not None:
        return [(str(part) if d == 1 else f"{part} {j}", None) for j in range(d)]
    x = as_data(data).x
    names = getattr(x, "columns", None)
    if names is None:
        names = [x.name] if d == 1 and getattr(x, "name", None) else [f"column {j}" for j in range(d)]
    return [(str(name), None) for name in names]
