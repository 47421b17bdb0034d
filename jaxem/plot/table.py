"""The data as named columns of numbers, with each row's weight and most probable component."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxem.analysis.arguments import as_given
from jaxem.analysis.summary import mean_posterior
from jaxem.data.arrays import Data
from jaxem.data.frames import is_frame, names_of
from jaxem.data.names import names_in
from jaxem.data.rows import Rows
from jaxem.entry import call, matched
from jaxem.families.elliptical.noisy_gaussian import NoisyGaussian
from jaxem.families.frame import FrameFamily
from jaxem.numerics.pytree import Tree
from jaxem.protocols.components import ComponentModel
from jaxem.steps import require_components


@dataclasses.dataclass(frozen=True)
class Series:
    """One column.

    Attributes:
        key: What `marginal` calls it.
        levels: What its codes stand for, if it is a category.
        part: Its member's name in a `Product`, or None.
        index: Its place in that part.
    """

    name: str
    key: Any
    levels: tuple[Any, ...] | None
    part: Any
    index: int
    values: np.ndarray


@dataclasses.dataclass(frozen=True)
class Table:
    """An entry for each row of a mixture's data, or each time step of an HMM's. Those of weight 0 are left out.

    Attributes:
        owners: The most probable component of each entry.
        rows: The row, or the sequence, that each came from.
        shares: (k,) the mean posterior of each component.
        conditional: The density depends on more than the columns, such as covariates.
    """

    columns: list[Series]
    weights: np.ndarray
    owners: np.ndarray
    rows: np.ndarray
    shares: np.ndarray
    conditional: bool

    @classmethod
    def of(cls, model: ComponentModel, params: Tree, data: Any) -> "Table":
        require_components(model, "A plot of the data")
        data = matched(model, data, names_in(params))
        x, weights, owners, shares = jax.device_get(call(_assign, model, params, data))
        if isinstance(model.family, NoisyGaussian) and len(x) == 3:
            raise ValueError("Projected rows do not lie in the space of the components, so they cannot be drawn there.")
        present, columns = weights > 0, []
        parts = x if isinstance(x, dict) else {None: x}
        for part, observed in parts.items():
            matrix = jax.tree.leaves(observed)[0][present].reshape(present.sum(), -1)
            names = _names(model, data.x if isinstance(data, Data) else data, part, matrix.shape[1])
            columns += [Series(*name, part, j, matrix[:, j]) for j, name in enumerate(names)]
        if isinstance(model.family, FrameFamily):
            order = [column.name for column in model.family.columns]
            columns.sort(key=lambda column: order.index(column.name))
        rows = np.flatnonzero(present) // owners[0].size
        conditional = any(isinstance(observed, tuple) for observed in parts.values())
        return cls(columns, weights[present], owners.reshape(-1)[present], rows, shares, conditional)

    def column(self, key: int | str) -> Series:
        """The column of this name, or else of this number."""
        names = [column.name for column in self.columns]
        if str(key) in names:
            return self.columns[names.index(str(key))]
        if isinstance(key, int | np.integer) and -len(names) <= key < len(names):
            return self.columns[key]
        raise ValueError(f"There is no column {key!r} among {names}.")


def _assign(model: ComponentModel, params: Tree, rows: Rows) -> tuple[Any, ...]:
    observations = model.observations(rows)
    shares = mean_posterior(model, model.posterior(params, rows), observations.weights)
    return as_given(observations.x), observations.weights, model.predict(params, rows), shares


def _names(model: ComponentModel, x: Any, part: Any, d: int) -> list[tuple[str, Any, Any]]:
    """The name, key and levels of each column of a part."""
    if isinstance(model.family, FrameFamily):
        return [(column.name, column.name, column.levels) for column in model.family.columns_of(part)]
    if part is not None:
        return [(str(part), part, None)] if d == 1 else [(f"{part} {j}", (part, j), None) for j in range(d)]
    if is_frame(x):
        names = list(names_of(x))
    else:
        names = [x.name] if d == 1 and getattr(x, "name", None) else [f"column {j}" for j in range(d)]
    return [(str(name), j, None) for j, name in enumerate(names)]
