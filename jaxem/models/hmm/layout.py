"""Sequences cut into chunks that run side by side."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.pytree import Node, static

_SHORTEST_CHUNK = 64


def sequences_per_tile(length: int, k: int) -> int:
    """How many sequences a pass works on at once. It holds a few (length, k) arrays for each."""
    numbers = 2**20 if jax.default_backend() == "cpu" else 2**26
    return max(1, min(numbers // (length * k), numbers // 256))


class Layout(Node):
    """Where each time step of a tile lies.

    A *lane* is one chunk of one sequence; lane `chunk * sequences + sequence` runs on the last axis. The
    recursions see (steps, k, lanes) arrays, and the family sees *blocks* of a few steps of all lanes, flattened.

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
        lanes = 256 if jax.default_backend() == "cpu" else 8192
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
        """(steps, lanes) the position of each step in its sequence."""
        return jnp.arange(self.steps)[:, None] + self.steps * (jnp.arange(self.lanes) // self.sequences)

    def to_lanes(self, values: Array) -> Array:
        """(lanes,) from (sequences,)."""
        return jnp.tile(values, self.chunks)

    def total(self, values: Array) -> Array:
        """(sequences,) sums of (steps, lanes) values."""
        return values.sum(0).reshape(self.chunks, self.sequences).sum(0)

    def to_blocks(self, leaf: Array) -> Array:
        """(blocks, ..., block_steps * lanes) from (length, ..., sequences), filled up with the first step."""
        cells = leaf.shape[1:-1]
        leaf = self._filled(leaf).reshape(self.chunks, self.blocks, self.block_steps, *cells, self.sequences)
        return jnp.moveaxis(leaf, (2, 0), (-3, -2)).reshape(self.blocks, *cells, self.block_steps * self.lanes)

    def flatten(self, block: Array) -> Array:
        """(k, block_steps * lanes) from (block_steps, k, lanes)."""
        return block.swapaxes(0, 1).reshape(block.shape[1], -1)

    def unflatten(self, block: Array) -> Array:
        """The inverse of `flatten`."""
        return block.reshape(len(block), self.block_steps, self.lanes).swapaxes(0, 1)

    def join(self, array: Array) -> Array:
        """(length, ..., sequences) from (steps, ..., lanes): the chunks end to end."""
        array = array.reshape(*array.shape[:-1], self.chunks, self.sequences)
        return jnp.moveaxis(array, -2, 0).reshape(-1, *array.shape[1:-2], self.sequences)[: self.length]

    def split(self, array: Array) -> Array:
        """The inverse of `join`, filled up with the first step."""
        array = self._filled(array).reshape(self.chunks, self.steps, *array.shape[1:])
        return jnp.moveaxis(array, 0, -2).reshape(self.steps, *array.shape[2:-1], self.lanes)

    def _filled(self, array: Array) -> Array:
        short = self.chunks * self.steps - len(array)
        return jnp.concatenate([array, jnp.broadcast_to(array[:1], (short, *array.shape[1:]))]) if short else array
