"""Sequences laid out for the Kalman recursions, and loops that skip their padding.

A *tile* is some sequences of similar length, side by side on the last axis. A *block* is some successive steps of a
tile. A pass stops at the last block that a tile's longest sequence reaches, so later padding is only copied.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxem.data.arrays import Data
from jaxem.numerics.control import in_own_settings, on_cpu, varying_like
from jaxem.numerics.pytree import Node, Tree, static

T = TypeVar("T")

# A block should repay the start of its kernels and fit a cache. A tile of long sequences may hold short ones too,
# which then cost as much as the long ones, so it is narrow.
_BLOCK, _SHORTEST_BLOCK = 1024, 32  # time steps in all, and of one sequence
_TILE, _NARROWEST, _WIDEST = 2**16, 16, 256  # time steps in all, and sequences
_CELLS = 2**13  # in one step of a tile
_ROOM = 2**24  # numbers that a tile may hold between the filter and the smoother
_ON_ACCELERATORS = 64  # times as much of each


class Block(Node):
    """Steps of some sequences, with time and the sequences on the last two axes. Zeros follow a sequence's end.

    Attributes:
        x: (d, steps, n).
        inputs, next_inputs: (p, steps, n) those of the same step, and of the one after it.
        time: (steps,).
    """

    x: Array
    inputs: Array
    next_inputs: Array
    time: Array

    @classmethod
    def of(cls, data: Data) -> "Block":
        """All the data as one block."""
        inputs, x = split(data.x)
        time = jnp.arange(x.shape[1], dtype=jnp.int32)
        inputs, x = (jnp.where(time[:, None] < data.lengths, part.T, 0) for part in (inputs, x))
        return cls(x, inputs, jnp.pad(inputs[:, 1:], ((0, 0), (0, 1), (0, 0))), time)


def split(x: Tree) -> tuple[Array, Array]:
    """`(inputs, observations)`. Without inputs the first has no columns."""
    return x if isinstance(x, tuple) else (x[..., :0], x)


class Tiles(Node):
    """All sequences, the longest first. The leaves have a leading axis of tiles, but for `places`.

    Attributes:
        blocks: With a second leading axis of blocks.
        lengths: 0 for a sequence without weight.
        places: (n,) where each of the user's sequences went.
    """

    blocks: Block
    weights: Array
    lengths: Array
    places: Any
    length: int = static()

    @classmethod
    def of(cls, data: Data, dim: int, missing: bool) -> "Tiles":
        """The data, for passes with this many state variables."""
        (n, length, columns), more = split(data.x)[1].shape, 1 if on_cpu() else _ON_ACCELERATORS
        stored = 2 * dim + (12 * dim**2 if missing else 0)
        width = max(min(_TILE // length, _WIDEST, _CELLS // (columns * dim if missing else columns)), _NARROWEST)
        width = min(width, max(_ROOM // (length * stored), 1)) * more
        count = math.ceil(n / width)
        width = math.ceil(n / count)
        blocks = math.ceil(length / max(_BLOCK * more // width, _SHORTEST_BLOCK))
        steps = math.ceil(length / blocks)

        data, places = data.replace(lengths=jnp.where(data.weights > 0, data.lengths, 0)), None
        if count > 1:
            order = jnp.argsort(-data.lengths)
            data = jax.tree.map(lambda leaf: leaf[order], data)
            places = jnp.zeros_like(order).at[order].set(jnp.arange(n, dtype=order.dtype))

        def cut(leaf: Array) -> Array:
            leaf = jnp.pad(leaf, ((0, 0), (0, blocks * steps - length), (0, count * width - n)))
            return leaf.reshape(len(leaf), blocks, steps, count, width).transpose(3, 1, 0, 2, 4)

        whole = Block.of(data)
        time = jnp.broadcast_to(jnp.arange(blocks * steps, dtype=jnp.int32).reshape(blocks, -1), (count, blocks, steps))
        weights, lengths = (jnp.pad(v, (0, count * width - n)).reshape(count, -1) for v in (data.weights, data.lengths))
        return cls(
            Block(cut(whole.x), cut(whole.inputs), cut(whole.next_inputs), time), weights, lengths, places, length
        )

    def map(self, function: Callable[["Tiles"], T]) -> T:
        """The results for each tile, stacked."""
        tiles = self.replace(places=None)
        if len(self.weights) == 1:
            return jax.tree.map(lambda leaf: leaf[None], function(jax.tree.map(lambda leaf: leaf[0], tiles)))
        return lax.map(jax.checkpoint(function, prevent_cse=False), tiles)

    def by_sequence(self, leaf: Array, n: int) -> Array:
        """(n, ...) in the user's order, from (tiles, ..., sequences)."""
        leaf = lax.collapse(jnp.moveaxis(leaf, -1, 1), 0, 2)
        return leaf[:n] if self.places is None else leaf[self.places]

    def by_step(self, leaf: Array, lengths: Array) -> Array:
        """(n, t, ...) with zeros from these lengths on, from (tiles, blocks, ..., steps, sequences)."""
        leaf = self.by_sequence(lax.collapse(jnp.moveaxis(leaf, -2, 2), 1, 3), len(lengths))[:, : self.length]
        real = jnp.arange(self.length) < lengths[:, None]
        return jnp.where(jnp.expand_dims(real, range(2, leaf.ndim)), leaf, 0)


def scan_first(count: Any, step: Callable[[T, Any], tuple[T, Any]], carry: T, xs: Tree, reverse: bool = False) -> Any:
    """`lax.scan` over the first `count` of `xs`, or over all for None. The outputs beyond them hold anything."""
    carry = varying_like(carry, xs)
    if count is None or (length := len(jax.tree.leaves(xs)[0])) == 1:
        return lax.scan(jax.checkpoint(step, prevent_cse=False), carry, xs, reverse=reverse)
    step, count = jax.jit(step), _most_in_lanes(count)

    def visit(number: Array, state: tuple[T, Tree]) -> tuple[T, Tree]:
        index = count - 1 - number if reverse else number
        carry, outputs = step(state[0], entry(xs, index))
        return carry, written(state[1], outputs, index)

    outputs = varying_like(buffers(jax.eval_shape(step, carry, entry(xs, 0))[1], length), xs)
    return lax.fori_loop(0, count, visit, (carry, outputs))


def entry(tree: T, index: Any) -> T:
    return jax.tree.map(
        lambda leaf: lax.dynamic_index_in_dim(leaf, index, 0, False, allow_negative_indices=False), tree
    )


def buffers(like: T, length: int) -> T:
    """Room for `length` of these, which may hold anything."""
    return jax.tree.map(lambda leaf: lax.empty((length, *leaf.shape), leaf.dtype), like)


def written(tree: T, entries: T, index: Array) -> T:
    update = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False)
    return jax.tree.map(update, tree, entries)


@jax.custom_batching.custom_vmap
def _most_in_lanes(count: Array) -> Array:
    """The greatest under `vmap`. A loop of unequal lengths would copy all of its outputs at every turn."""
    return count


@_most_in_lanes.def_vmap
def _across_lanes(axis_size: int, batched: list[bool], count: Array) -> tuple[Array, bool]:
    return _most_in_lanes(count.max()), False


def with_shortcuts(function: Callable[..., T], *args: Tree) -> T:
    """`function(*args, shortcuts=True)`, with the derivatives of `function(*args, shortcuts=False)`.

    Reverse mode cannot follow a loop that stops early, and a recursion's derivative may settle later than its value.
    """
    leaves, structure = jax.tree.flatten(args)

    def differentiate(primals: Any, tangents: Any) -> Any:
        moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)}

        def of_moving(values: dict[int, Array]) -> T:
            return function(
                *jax.tree.unflatten(structure, [values.get(i, leaf) for i, leaf in enumerate(primals)]), shortcuts=False
            )

        return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))

    quick = jax.custom_jvp(lambda *leaves: function(*jax.tree.unflatten(structure, leaves), shortcuts=True))
    quick.defjvp(in_own_settings(differentiate), symbolic_zeros=True)
    return quick(*leaves)
