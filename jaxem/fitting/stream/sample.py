"""A weighted sample of a whole stream, drawn in one pass and in bounded memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.arrays import Data
from jaxem.data.names import Names
from jaxem.data.rows import Rows
from jaxem.data.sampling import draw
from jaxem.fitting.search.settings import SAMPLE_PER_ROW_NEEDED
from jaxem.fitting.stream.batches import Reader, cells_in_row, lengthen, open_pieces
from jaxem.numerics.control import compiled

_CELLS, _MOST_ROWS = 2**20, 2**16


class Reservoir:
    """Holds rows until there are twice as many as wanted, then thins them. A row's weight is that of all it stands for.

    The thinning favours outlying rows, so a small distant cluster survives it.
    """

    def __init__(self, model: Any, first: Rows, key: Array) -> None:
        self.model, self.dtype, self.key = model, first.dtype, key
        self.least = 2
        if model.rowwise:
            needed = model.k * model.family.min_rows(jax.eval_shape(model.observations, first).x)
            self.least = max(4096, 2 * SAMPLE_PER_ROW_NEEDED * needed)
        self.parts: list[Data] = []
        self.thinnings = 0

    def add(self, rows: Rows) -> None:
        self.parts.append(jax.device_get(_as_data(rows)))
        size = max(min(_CELLS // max(map(cells_in_row, self.parts)), _MOST_ROWS), self.least)
        self.parts = [self._thin(part, size) if len(part.weights) > 2 * size else part for part in self.parts]
        if sum(len(part.weights) for part in self.parts) > 2 * size:
            self.parts = [self._thin(self.data(), size)]

    def data(self) -> Data:
        parts = self.parts
        if self.model.sequential:
            length = max(jax.tree.leaves(part.x)[0].shape[1] for part in parts)
            parts = [lengthen(part, length) for part in parts]
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)

    def _thin(self, data: Data, size: int) -> Data:
        self.thinnings += 1
        return jax.device_get(_thin(self.model, data, jax.random.fold_in(self.key, self.thinnings), size, self.dtype))


def evenly_spaced(model: Any, source: Any, names: Names) -> Data:
    """Every so many rows of a stream, unweighted by their spacing, and at most `_MOST_ROWS` of them."""
    reader, parts, stride, seen = Reader(model), [], 1, 0
    reader.names = names
    for piece in open_pieces(model, source):
        if (batch := reader(piece.rows)) is None:
            continue
        parts.append(jax.tree.map(lambda leaf, rows=np.s_[-seen % stride :: stride]: leaf[rows].copy(), batch))
        seen += len(batch.weights)
        while seen > stride * _MOST_ROWS:
            parts, stride = [jax.tree.map(lambda *leaves: np.concatenate(leaves)[::2], *parts)], 2 * stride
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


_as_data = jax.jit(lambda rows: rows.data())


@compiled("size", "dtype")
def _thin(model: Any, data: Data, key: Array, size: int, dtype: Any) -> Data:
    if model.rowwise:
        rows = model.prepare(data, dtype)
        return model.starts.subsample(model.blank(rows, key), rows, size, key).data()
    return draw(data, jnp.ones_like(data.weights), size, key)  # sequences stay whole, as more will join them
