"""Sequences cut into chunks that run side by side."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.devices import device
from jaxem.numerics.pytree import Node, static

_SHORTEST_CHUNK = 64


def sequences_per_tile(length: int, k: int) -> int:
    """How many sequences a pass works on at once. It holds a few (length, k) arrays for each."""
    return max(1, min(device().sequence_tile // (length * k), device().longest_tile))


class Layout(Node):
    """Where each time step of a tile lies.

    A *lane* is one chunk of one sequence; lane `chunk * sequences + sequence` runs on the last axis. A *block*
    is a few steps of all lanes, flattened into the tile that a family's kernel expects. Arrays over the time steps
    have the shape (blocks, ..., block_steps * lanes).

    Attributes:
        length: The padded length of the sequences, at most `chunks * steps`.
    """

    sequences: int = static()
    length: int = static()
    chunks: int = static()
    blocks: int = static()
    block_steps: int = static()

    @classmethod
    def of(cls, sequences: int, length: int, block_size: int, chunked: bool) -> "Layout":
        """Enough lanes to keep the device busy, and blocks of about `block_size` time steps."""
        lanes = device().sequence_lanes
        chunks = max(1, min(lanes // sequences, length // _SHORTEST_CHUNK, 2 * math.isqrt(length)))
        if not chunked or sequences >= lanes // 8:
            chunks = 1
        steps = math.ceil(length / chunks)
        blocks = math.ceil(steps / max(1, block_size // (chunks * sequences)))
        return cls(sequences, length, chunks, blocks, math.ceil(steps / blocks))

    @property
    def steps(self) -> int:
        return self.blocks * self.block_steps

    @property
    def lanes(self) -> int:
        return self.chunks * self.sequences

    @property
    def time(self) -> Array:
        """The position of each step in its sequence."""
        place = np.arange(self.block_steps * self.lanes, dtype=np.int32)
        within = place // self.lanes + self.steps * (place % self.lanes // self.sequences)
        return self.block_steps * jnp.arange(self.blocks, dtype=jnp.int32)[:, None] + within

    def spread(self, values: Array) -> Array:
        """(block_steps * lanes,) from (sequences,)."""
        return jnp.tile(values, self.block_steps * self.chunks)

    def total(self, values: Array) -> Array:
        """(sequences,) sums over time."""
        return values.sum(0).reshape(-1, self.sequences).sum(0)

    def split(self, array: Array) -> Array:
        """Blocks from (length, ..., sequences), filled up with the first step."""
        cells = array.shape[1:-1]
        if short := self.chunks * self.steps - len(array):
            array = jnp.concatenate([array, jnp.broadcast_to(array[:1], (short, *array.shape[1:]))])
        array = array.reshape(self.chunks, self.blocks, self.block_steps, *cells, self.sequences)
        return jnp.moveaxis(array, (2, 0), (-3, -2)).reshape(self.blocks, *cells, self.block_steps * self.lanes)

    def join(self, array: Array) -> Array:
        """The inverse of `split`."""
        cells = array.shape[1:-1]
        array = array.reshape(self.blocks, *cells, self.block_steps, self.chunks, self.sequences)
        return jnp.moveaxis(array, (-3, -2), (2, 0)).reshape(-1, *cells, self.sequences)[: self.length]

    def read(self, array: Array, step: Array) -> Array:
        """The (k, lanes) entries of one step of the chunks."""
        shape = (1, array.shape[1], self.lanes)
        return lax.dynamic_slice(array, self._corner(step), shape, allow_negative_indices=False)[0]

    def write(self, array: Array, step: Array, entries: Array) -> Array:
        return lax.dynamic_update_slice(array, entries[None], self._corner(step), allow_negative_indices=False)

    def _corner(self, step: Array) -> tuple[Array, Array, Array]:
        size = jnp.int32(self.block_steps)
        return lax.div(step, size), jnp.int32(0), lax.rem(step, size) * self.lanes
