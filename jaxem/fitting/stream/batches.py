"""A user's batches as NumPy arrays of a known form."""

import functools
import math
import mmap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.lib.array_utils import byte_bounds

from jaxem.data.arrays import Data, num_rows
from jaxem.data.names import names_in
from jaxem.entry import read
from jaxem.numerics.pytree import Tree
from jaxem.protocols.model import Model

_SLICE = 2**20  # cells of an array that are read at a time


class Piece(NamedTuple):
    """Rows of a stream as the user gave them: from row `first` on of a batch, or of the whole if `number` is None."""

    rows: Any
    number: int | None
    first: int


def open_pieces(model: Model, source: Any) -> Iterator[Piece]:
    """The batches of a function that returns them or of a collection, or slices of arrays such as memory maps."""
    source = source() if callable(source) else source
    # Iterating over a frame or an HDF5 dataset would give its columns or its rows, and those would pass for batches.
    if isinstance(source, Data | Mapping) or hasattr(source, "shape"):
        yield from _slices(model, source, None)
        return
    if not isinstance(source, Iterable) or isinstance(source, str | bytes):
        raise ValueError(
            "batches must be a function that returns a fresh iterator of batches, a list of them, or an array such "
            f"as a memory map, not a {type(source).__name__}."
        )
    for number, batch in enumerate(source):
        yield from _slices(model, batch, number) if isinstance(batch, np.memmap) else [Piece(batch, number, 0)]


def _slices(model: Model, source: Any, number: int | None) -> Iterator[Piece]:
    leaves, structure = jax.tree.flatten(source, is_leaf=lambda node: isinstance(node, list))
    shapes = [np.shape(leaf) for leaf in leaves]
    may_be_one_sequence = model.sequential and all(len(shape) < 3 for shape in shapes[:1])
    if may_be_one_sequence or len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        yield Piece(source, number, 0)  # if the rows are unequal, the reader says so
        return
    n = shapes[0][0]
    step = max(1, _SLICE * n // max(1, sum(map(math.prod, shapes))))
    for first in range(0, n, step):
        parts = [(leaf.iloc if hasattr(leaf, "iloc") else leaf)[first : first + step] for leaf in leaves]
        yield Piece(jax.tree.unflatten(structure, parts), number, first)


def release(batch: Any) -> None:
    """Unmap what was read of a batch's files, so that a file larger than memory does not fill this process's."""
    for leaf in jax.tree.leaves(batch, is_leaf=lambda node: isinstance(node, list)):
        # A copy-on-write map would lose the user's changes.
        shared = isinstance(leaf, np.memmap) and leaf.mode in ("r", "r+", "w+")
        if shared and leaf.size and hasattr(mmap, "MADV_DONTNEED"):
            low, high = byte_bounds(leaf)
            mapping: Any = leaf
            while isinstance(mapping, np.ndarray):
                mapping = mapping.base
            origin = byte_bounds(np.frombuffer(mapping, np.uint8))[0]
            first = (low - origin) // mmap.PAGESIZE * mmap.PAGESIZE
            mapping.madvise(mmap.MADV_DONTNEED, first, high - origin - first)


class Reader:
    """Converts batches, and checks that they all have the first one's columns.

    Attributes:
        names: The order in which frames are read: that of the start if it remembers one, or else of the first batch.
    """

    def __init__(self, model: Model, start: Tree = None) -> None:
        self.model, self.names = model, names_in(start)
        self.form: Any = None
        self.length: int | None = None
        self.observed = functools.lru_cache(2**14)(self._observed)

    def __call__(self, batch: Any) -> Data | None:
        """The batch with a first axis of rows and with weights, or None if it has no rows."""
        data = jax.tree.map(np.asarray, read(self.model, batch, self.names))
        if all(leaf.shape[:1] == (0,) for leaf in jax.tree.leaves(data.x)):
            return None
        if not self.model.sequential:
            num_rows(data)
            self._check(jax.tree.map(lambda leaf: leaf.shape[1:], data.replace(weights=None)))
        else:
            data = self._sequences(data)
        n = len(jax.tree.leaves(data.x)[0])
        return data.replace(weights=np.broadcast_to(np.float32(1), n)) if data.weights is None else data

    def _check(self, shapes: Data) -> None:
        form = {name: field for name, field in vars(shapes).items() if field is not None}
        if self.form is not None and jax.tree.flatten(self.form) != jax.tree.flatten(form):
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
