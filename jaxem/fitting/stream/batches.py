"""A user's batches as NumPy arrays of a known form."""

import functools
import mmap
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from numpy.lib.array_utils import byte_bounds

from jaxem.core.data import Data, as_data, num_rows
from jaxem.core.latent import ComponentModel, RowwiseModel

_SLICE = 2**22  # bytes of an array that are read at a time


def open_batches(model: ComponentModel, source: Any) -> Iterable[Any]:
    """The batches of a function that returns them, of a collection, or of arrays such as memory maps."""
    source = source() if callable(source) else source
    if isinstance(source, np.ndarray | jax.Array | Data):
        return _slices(model, as_data(source))
    if not isinstance(source, Iterable) or isinstance(source, str | bytes):
        raise ValueError(
            "batches must be a function that returns a fresh iterator of batches, a list of them, or an array such "
            f"as a memory map, not a {type(source).__name__}."
        )
    return source


def _slices(model: ComponentModel, data: Data) -> Iterator[Data]:
    leaves = jax.tree.leaves(data)
    if not isinstance(model, RowwiseModel) and jax.tree.leaves(data.x)[0].ndim < 3:  # it may be one sequence
        yield data
        return
    n = len(leaves[0]) if data.lengths is not None else num_rows(data)
    step = max(1, _SLICE * n // max(1, sum(leaf.nbytes for leaf in leaves)))
    for first in range(0, n, step):
        yield jax.tree.map(lambda leaf: leaf[first : first + step], data)  # noqa: B023


def release(batch: Any) -> None:
    """Unmap what was read of a batch's files, so that a file larger than memory does not fill this process's."""
    for leaf in jax.tree.leaves(batch, is_leaf=lambda node: isinstance(node, list)):
        if isinstance(leaf, np.memmap) and leaf.mode == "r" and leaf.size and hasattr(mmap, "MADV_DONTNEED"):
            low, high = byte_bounds(leaf)
            mapping: Any = leaf
            while isinstance(mapping, np.ndarray):
                mapping = mapping.base
            origin = byte_bounds(np.frombuffer(mapping, np.uint8))[0]
            first = (low - origin) // mmap.PAGESIZE * mmap.PAGESIZE
            mapping.madvise(mmap.MADV_DONTNEED, first, high - origin - first)


class Reader:
    """Converts batches, and checks that they all have the first one's columns."""

    def __init__(self, model: ComponentModel) -> None:
        self.model = model
        self.form: Any = None
        self.length: int | None = None
        self.observed = functools.lru_cache(2**14)(self._observed)

    def __call__(self, batch: Any) -> Data | None:
        """The batch with a first axis of rows and with weights, or None if it has no rows."""
        data = jax.tree.map(np.asarray, self.model.read(batch))
        if all(leaf.shape[:1] == (0,) for leaf in jax.tree.leaves(data.x)):
            return None
        if isinstance(self.model, RowwiseModel):
            num_rows(data)
            self._check(jax.tree.map(lambda leaf: leaf.shape[1:], data.replace(weights=None)))
        else:
            data = self._sequences(data)
        n = len(jax.tree.leaves(data.x)[0])
        return data.replace(weights=np.broadcast_to(np.float32(1), n)) if data.weights is None else data

    def _check(self, shapes: Data) -> None:
        form = {name: field for name, field in vars(shapes).items() if field is not None}
        if self.form not in (None, form):
            raise ValueError(f"its width has changed. Its rows have the shapes {form}, but earlier ones {self.form}.")
        self.form = form

    def _observed(self, structure: Any, leaves: tuple[Any, ...]) -> Data:
        return jax.eval_shape(lambda data: self.model.observe(data, np.float32), structure.unflatten(leaves))

    def _sequences(self, data: Data) -> Data:
        """Sequences padded to the first batch's length or to a power of 2, so that there are few shapes to compile."""
        leaves, structure = jax.tree.flatten(data)
        observed = self.observed(structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves))
        self._check(jax.tree.map(lambda leaf: leaf.shape[2:], observed.replace(weights=None, lengths=None)))
        n, length = jax.tree.leaves(observed.x)[0].shape[:2]
        if jax.tree.leaves(data.x)[0].shape[:2] != (n, length):  # one sequence
            data = jax.tree.map(lambda leaf: leaf.reshape(1) if leaf.shape in ((), (1,)) else leaf[None], data)
        if data.lengths is None and np.ndim(data.weights) < 2:
            data = data.replace(lengths=np.full(n, length))
        elif data.lengths is not None:  # padding must not make a length that is too great look right
            data = data.replace(lengths=np.where(data.lengths > length, 0, data.lengths))
        self.length = self.length or length
        return lengthen(data, length if length == self.length else power_of_two(length))


def lengthen(data: Data, length: int) -> Data:
    """Sequences with zeros after their last step, up to this length."""

    def pad(leaf: np.ndarray) -> np.ndarray:
        if leaf.ndim < 2 or leaf.shape[1] == length:
            return leaf
        return np.pad(leaf, [(0, 0), (0, length - leaf.shape[1])] + [(0, 0)] * (leaf.ndim - 2))

    return jax.tree.map(pad, data)


def power_of_two(n: int) -> int:
    """The least that is at least n."""
    return 1 << (n - 1).bit_length()


def cells_in_row(data: Data) -> int:
    return sum(leaf[:1].size for leaf in jax.tree.leaves(data.x))
