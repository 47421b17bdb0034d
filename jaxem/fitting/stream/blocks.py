"""Batches of any sizes, regrouped into blocks of one size so that a pass is compiled once."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.arrays import Data
from jaxem.data.devices import device
from jaxem.data.padding import aligned_zeros
from jaxem.data.rows import Rows
from jaxem.data.tiling import Use
from jaxem.entry import first_fault, refuse_too_few
from jaxem.fitting.stream.batches import Piece, Reader, cells_in_row, open_pieces, power_of_two, release
from jaxem.numerics.control import compiled
from jaxem.numerics.pytree import Tree, float_type
from jaxem.protocols.model import Model


class ExhaustedError(ValueError):
    """The stream could be read only once."""


class Block:
    """Copies of some rows, then zeros of weight 0.

    Attributes:
        origins: For each piece: its first row here, the number of its batch, and its first row there.
    """

    def __init__(self, like: Data, size: int) -> None:
        self.data = jax.tree.map(lambda leaf: aligned_zeros((size, *leaf.shape[1:]), leaf.dtype), like)
        self.size, self.filled = size, 0
        self.origins: list[tuple[int, int | None, int]] = []

    def take(self, batch: Data, piece: Piece, first: int) -> int:
        """Copy in as many of the batch's rows from `first` on as there is room for, and say how many."""
        count = min(self.size - self.filled, len(batch.weights) - first)

        def copy(buffer: np.ndarray, leaf: np.ndarray) -> np.ndarray:
            with np.errstate(invalid="ignore"):  # the unfilled rows may hold anything
                buffer = buffer.astype(np.promote_types(buffer.dtype, leaf.dtype), copy=False)
            buffer[self.filled : self.filled + count] = leaf[first : first + count]
            return buffer

        self.data = jax.tree.map(copy, self.data, batch)
        self.origins.append((self.filled, piece.number, piece.first + first))
        self.filled += count
        return count

    def sealed(self, size: int) -> "Block":
        """The block, cut down to this size."""
        self.data = jax.tree.map(lambda leaf: leaf[:size], self.data)
        for leaf in jax.tree.leaves(self.data):
            leaf[self.filled :] = 0
        return self

    def name_row(self, row: int) -> str:
        here, number, first = next(origin for origin in reversed(self.origins) if origin[0] <= row)
        return f"Row {first + row - here}" + ("" if number is None else f" of batch {number}")


@jax.tree_util.register_static  # algorithms map over their rows, and must find no leaves here
class Stream:
    """What a model's passes read in place of `Rows`. The totals are those of the first pass, as far as it has come.

    Attributes:
        multiple: The size of every block is a multiple of this.
        size: The number of rows, once a pass has ended.
    """

    valid = True
    axis_name = None

    def __init__(self, model: Model, source: Any, start: Tree, block_size: int | None, multiple: int) -> None:
        self.model, self.source, self.block_size, self.multiple = model, source, block_size, multiple
        self.reader = Reader(model, start)
        self.size: int | None = None
        self.sums = np.zeros(3)
        self.passes = 0
        blocks = self._blocks()
        first = next(blocks)
        self.dtype = float_type(start, first.data.x)
        self._begun: Iterator[Block] | None = itertools.chain([first], blocks)
        self.first = self._prepare(first)

    @property
    def total(self) -> Array:
        return jnp.asarray(self.sums[0], self.dtype)

    @property
    def effective_size(self) -> Array:
        return jnp.asarray(self.sums[1], self.dtype)

    @property
    def count(self) -> int:
        return int(self.sums[2])

    def read(self) -> Iterator[tuple[Block, Rows]]:
        """One pass.

        JAX runs what the caller starts on a block while the next one loads. Waiting for each block's rows keeps
        the loading from running further ahead.
        """
        blocks, self._begun = self._begun or self._blocks(), None
        for block in blocks:
            rows = self._prepare(block)
            if self.passes == 0:
                self.sums += jax.device_get([rows.total, rows.effective_size, rows.count])
            yield block, rows
        self.passes += 1

    def _prepare(self, block: Block) -> Rows:
        if self.passes > 0 and block.data.weights.ndim == 1 and np.all(block.data.weights == 1):
            return jax.block_until_ready(_prepare_trusted(self.model, block.data.replace(weights=None), self.dtype))
        rows = _prepare(self.model, block.data, self.dtype)
        if not rows.valid and (fault := first_fault(self.model, block.data)):
            raise ValueError(f"{block.name_row(fault[0])} {fault[1]}.")
        return rows

    def _blocks(self) -> Iterator[Block]:
        """The blocks that hold any weight."""
        size, any_weight = 0, False
        for block in self._regroup():
            size += block.filled
            if block.data.weights.any():
                any_weight = True
                yield block
        if size == 0 and self.size is None:
            raise ValueError("The stream is empty: it gave no rows.")
        if size == 0:
            raise ExhaustedError(
                "The stream is a one-shot iterator: it gave no rows when it was read again. Each pass needs a fresh "
                "iterator, so pass a function that makes one, or use algorithm=Online(...) with max_steps=1."
            )
        if self.size not in (None, size):
            raise ValueError(f"The stream changed between passes: it gave {self.size} rows, and then {size}.")
        if not any_weight:
            refuse_too_few(self.model, 0)
        self.size = size

    def _regroup(self) -> Iterator[Block]:
        filling: dict[Any, Block] = {}  # by form, as sequences come in a few lengths
        compiled_forms = set()
        for piece in open_pieces(self.model, self.source):
            try:
                batch = self.reader(piece.rows)
            except ValueError as error:
                if piece.number is None:
                    raise
                raise ValueError(f"In batch {piece.number}: {error}") from error
            if batch is None:
                continue
            form = (jax.tree.structure(batch), *(leaf.shape[1:] for leaf in jax.tree.leaves(batch)))
            done = 0
            while done < len(batch.weights):
                if form not in filling:
                    filling[form] = Block(batch, self._round(self.block_size or _block_size(batch)))
                done += filling[form].take(batch, piece, done)
                release(piece.rows)
                if filling[form].filled == filling[form].size:
                    compiled_forms.add(form)
                    yield filling.pop(form)
        for form, block in filling.items():
            snug = min(self._round(power_of_two(block.filled)), block.size)
            yield block.sealed(block.size if form in compiled_forms else snug)

    def _round(self, size: int) -> int:
        return -(-size // self.multiple) * self.multiple


def _block_size(batch: Data) -> int:
    """Enough rows that starting a block's work costs little beside doing it."""
    return min(max(device().block_cells // power_of_two(cells_in_row(batch)), 1), device().block_rows)


@compiled("dtype")
def _prepare(model: Model, data: Data, dtype: Any) -> Rows:
    return model.with_floor(model.prepare(data, dtype, use=Use.STREAM))


@compiled("dtype")
def _prepare_trusted(model: Model, data: Data, dtype: Any) -> Rows:
    """For rows that an earlier pass has checked: the checks drop out of the compiled code."""
    return _prepare(model, data, dtype).replace(valid=jnp.array(True))
