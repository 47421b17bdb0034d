"""Sequences cut into chunks that run side by side."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.devices import device
from jaxem.numerics.pytree import Node, Tree, static

_SHORTEST_CHUNK = 64
_FEW_BLOCKS = 3  # up to here loops over the blocks would only take time to compile
_FEWEST_LANES = 16  # fewer fill no vector register


def sequences_per_tile(length: int, k: int) -> int:
    """How many sequences a pass works on at once. It holds a few (length, k) arrays for each."""
    return max(1, min(device().sequence_tile // (length * k), device().longest_tile))


def lanes_for_logs(k: int) -> int:
    """The lanes for a recursion that works on each of the k² moves apart, with no matrix product.

    Among many states one lane is work enough, and more would only slow a chain that never forgets its past.
    """
    lanes = min(16 * device().sequence_lanes // k**2, device().sequence_lanes)
    return lanes if lanes >= _FEWEST_LANES else 1


def is_shared(leaf: Array) -> bool:
    """Whether an input of a recursion is the same at all time steps."""
    return leaf.shape[-1] == 1


class Layout(Node):
    """Where each time step of a tile lies.

    A *lane* is one chunk of one sequence; lane `chunk * sequences + sequence` runs on the last axis. A *block*
    is a few steps of all lanes, flattened into the tile that a family's kernel expects. Arrays over the time steps
    have the shape (blocks, ..., block_steps * lanes).

    Attributes:
        length: The padded length of the sequences. It is less than `chunks * steps`, so that a step of padding
            follows each sequence and starts the backward recursions.
    """

    sequences: int = static()
    length: int = static()
    chunks: int = static()
    blocks: int = static()
    block_steps: int = static()

    @classmethod
    def of(cls, sequences: int, length: int, block_size: int, lanes: int) -> "Layout":
        """Up to this many lanes, and blocks of about `block_size` time steps."""
        chunks = max(1, min(lanes // sequences, length // _SHORTEST_CHUNK, 2 * math.isqrt(length)))
        if sequences >= device().sequence_lanes // 8:
            chunks = 1
        steps = math.ceil((length + 1) / chunks)
        blocks = math.ceil(steps / max(1, block_size // (chunks * sequences)))
        blocks = 1 if blocks <= _FEW_BLOCKS else blocks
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

    def split(self, array: Array, filler: Any = None) -> Array:
        """Blocks from (length, ..., sequences), filled up with the `filler`, or else with the first step."""
        cells = array.shape[1:-1]
        rest = self.chunks * self.steps - len(array), *array.shape[1:]
        array = jnp.concatenate([array, jnp.full(rest, array[:1] if filler is None else filler, array.dtype)])
        array = array.reshape(self.chunks, self.blocks, self.block_steps, *cells, self.sequences)
        return jnp.moveaxis(array, (2, 0), (-3, -2)).reshape(self.blocks, *cells, self.block_steps * self.lanes)

    def join(self, array: Array) -> Array:
        """The inverse of `split`."""
        cells = array.shape[1:-1]
        array = array.reshape(self.blocks, *cells, self.block_steps, self.chunks, self.sequences)
        return jnp.moveaxis(array, (-3, -2), (2, 0)).reshape(-1, *cells, self.sequences)[: self.length]

    def shift(self, array: Array, reverse: bool) -> Array:
        """At each step of a (blocks, k, t) array, the entry of the step before it; after it, if `reverse`."""
        k = array.shape[1]
        steps = array.swapaxes(0, 1).reshape(k, self.steps, self.lanes)
        if reverse:
            parts = [steps[:, 1:], jnp.roll(steps[:, :1], -self.sequences, 2)]
        else:
            parts = [jnp.roll(steps[:, -1:], self.sequences, 2), steps[:, :-1]]
        return jnp.concatenate(parts, 1).reshape(k, self.blocks, -1).swapaxes(0, 1)

    def read(self, arrays: Tree, step: Array) -> Tree:
        """The (..., lanes) entries of one step of the chunks."""

        def own(array: Array) -> Array:
            shape = (1, *array.shape[1:-1], self.lanes)
            return lax.dynamic_slice(array, self._corner(array, step), shape, allow_negative_indices=False)[0]

        return jax.tree.map(lambda array: array if is_shared(array) else own(array), arrays)

    def write(self, array: Array, step: Array, entries: Array) -> Array:
        return lax.dynamic_update_slice(array, entries[None], self._corner(array, step), allow_negative_indices=False)

    def _corner(self, array: Array, step: Array) -> list[Array]:
        size = jnp.int32(self.block_steps)
        return [lax.div(step, size), *[jnp.int32(0)] * (array.ndim - 2), lax.rem(step, size) * self.lanes]
