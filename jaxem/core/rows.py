"""Data cut into tiles, and the one fold over them."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.data import Data, num_rows
from jaxem.core.pytree import Node, Tree, static, zeros_like

T = TypeVar("T")

_WIDE = 160  # numbers a row
ABREAST = 16  # XLA gives work to a second core only when more than eight operations are ready at once


class Tile(Node):
    """Some rows of `Data`, **rows on the last axis** of every leaf, where vector units want them.

    Attributes:
        weights: (t,). A row of weight 0 holds a copy of a valid row.
        index: Which tile this is.
        q: Responsibilities, where the caller gave them.
    """

    x: Tree
    weights: Array
    index: Array
    labels: Any = None
    gate: Any = None
    lengths: Any = None
    q: Tree = None


class Rows(Node):
    """Data made ready for passes: checked for shape, cast, padded and tiled.

    Attributes:
        tiles: A `Tile` whose leaves have a leading axis of tiles.
        total: The total weight, over all shards.
        count: The number of rows with positive weight, over all shards.
        valid: Whether the values are fit to use.
        base: The weighted sum of the terms of the log density that fast kernels leave out.
        size: The number of rows here, without the padding.
        axis_name: The mapped axis over which the rows are sharded.
        few: The data are so few that compiling a fast kernel would cost more than it saves.
        turned: The tiles are stored rows last, which takes a copy of the data and pays from the second pass.
            Otherwise each is turned when it is visited, as q always is.
        abreast: `sum` visits many tiles side by side. That compiles slowly, and its derivative is slow.
    """

    tiles: Tile
    total: Array
    count: Array
    valid: Array
    base: Array
    size: int = static()
    axis_name: Any = static(default=None)
    few: bool = static(default=False)
    turned: bool = static(default=True)
    abreast: bool = static(default=False)

    @property
    def dtype(self) -> Any:
        return self.total.dtype

    @property
    def observations(self) -> Array:
        """How many observations the rows stand for, even if their weights were scaled down."""
        return jnp.maximum(self.total, self.count)

    def sum(self, function: Callable[[Tile], T]) -> T:
        """The sum of `function` over all tiles and shards. Its rounding error does not grow with their number."""
        count = len(self.tiles.index)
        if count == 1:
            return across(lax.psum, function(self.first), self.axis_name)
        visit = jax.jit(jax.checkpoint(lambda stored: function(self._ready(stored)), prevent_cse=False))
        zeros, structure = jax.tree.flatten(zeros_like(jax.eval_shape(visit, self._stored(0))))
        if self.axis_name is not None:
            zeros = lax.pcast(zeros, self.axis_name, to="varying")
        abreast = self.abreast and count % ABREAST == 0

        def add(sums: list[tuple[Array, Any]], turn: Any) -> tuple[list[tuple[Array, Any]], None]:
            tiles = map(self._stored, turn) if abreast else [turn]
            parts = zip(*(jax.tree.leaves(visit(tile)) for tile in tiles), strict=True)
            terms = [functools.reduce(jnp.add, part) for part in parts]
            return [compensated_add(*pair, term) for pair, term in zip(sums, terms, strict=True)], None

        # Compensating a large array costs time, and a few additions lose nothing.
        sums = [(zero, zero if count > 64 or zero.size == 1 else None) for zero in zeros]
        # With an array of indices each, the tiles that go abreast share their compiled kernels.
        turns = list(np.arange(count, dtype=np.int32).reshape(ABREAST, -1)) if abreast else self.tiles
        sums = lax.scan(add, sums, turns)[0]
        return across(lax.psum, jax.tree.unflatten(structure, [total for total, _ in sums]), self.axis_name)

    def map(self, function: Callable[[Tile], T]) -> T:
        """`function`, which returns leaves (..., t), over all rows: leaves (n, ...)."""

        def rows_first(stored: Tile) -> T:
            return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), function(self._ready(stored)))

        if len(self.tiles.index) == 1:
            return jax.tree.map(lambda leaf: leaf[: self.size], rows_first(self._stored(0)))
        tiled = lax.map(jax.checkpoint(rows_first, prevent_cse=False), self.tiles)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: self.size], tiled)

    @property
    def first(self) -> Tile:
        return self._ready(self._stored(0))

    def _stored(self, index: Any) -> Tile:
        return jax.tree.map(
            lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False), self.tiles
        )

    def _ready(self, stored: Tile) -> Tile:
        if self.turned:
            return stored.replace(q=jax.tree.map(_rows_last, stored.q))
        return jax.tree.map(_rows_last, stored.replace(index=None)).replace(index=stored.index)

    def data(self) -> Data:
        """The rows as `Data` again, rows first."""
        tiles = self.tiles
        fields = Data(tiles.x, tiles.weights, tiles.labels, tiles.gate, tiles.lengths)
        if self.turned:
            fields = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 1), fields)
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[: self.size], fields)

    def given(self, q: Tree) -> "Rows":
        """These rows with responsibilities, rows first, to use in place of the posterior."""
        count, size = self.tiles.weights.shape
        return self.replace(tiles=self.tiles.replace(q=jax.tree.map(lambda leaf: _cut(leaf, 0, count, size), q)))


def _rows_last(leaf: Array) -> Array:
    return jnp.moveaxis(leaf, 0, -1)


def compensated_add(total: Array, lost: Array | None, term: Array) -> tuple[Array, Array | None]:
    """Kahan's summation: the new total, and what its rounding has lost. Plain addition if `lost` is None."""
    if lost is None:
        return total + term, None
    new = total + (term + lost)
    return new, (term + lost) - (new - total)


def across(collective: Callable[..., Any], value: T, axis_name: Any) -> T:
    """A collective such as `lax.psum` over the shards, if there are any."""
    return value if axis_name is None else collective(value, axis_name)


def tile_size(width: int) -> int:
    """Rows per tile, when working on a row takes `width` numbers: a tile fits a CPU's cache or fills a GPU."""
    if jax.default_backend() == "cpu":
        # Narrow tiles stay in one core's cache. Wide ones are made large enough to be split among cores.
        return min(max(2**16 // width, 512), 4096) if width < _WIDE else min(max(2**21 // width, 256), 4096)
    return max(2**26 // width, 256)


def goes_abreast(width: int) -> bool:
    """Whether tiles are too small for XLA to split each among cores."""
    return jax.default_backend() == "cpu" and width < _WIDE


def tile_count(n: int, width: int, turned: bool) -> int:
    """Into about how many tiles to cut n rows."""
    count = math.ceil(n / tile_size(width))
    if turned and goes_abreast(width) and count > ABREAST // 2:
        return ABREAST * math.ceil(count / ABREAST / 3)  # larger tiles repay the hand-over to another core
    return count


def cut(data: Data, count: int, stand_in: Data, turned: bool, is_long: bool) -> Tile:
    """About `count` equal tiles, filled up with `stand_in` at weight 0. Rows that are long are not worth aligning."""
    n = num_rows(data)
    multiple = 1 if is_long else 8 if count == 1 else 16
    size = multiple * math.ceil(n / count / multiple)
    if not turned and multiple == 16:  # with a size that divides n, the tiles are the user's own array
        size = next((s for s in range(size, size // 2, -8) if n % s == 0), size)
        count = math.ceil(n / size)
    tiled = jax.tree.map(lambda leaf, row: (_turn if turned else _cut)(leaf, row, count, size), data, stand_in)
    return Tile(tiled.x, tiled.weights, jnp.arange(count), tiled.labels, tiled.gate, tiled.lengths)


def _cut(leaf: Array, filler: Any, count: int, size: int) -> Array:
    """(count, size, ...)."""
    if short := count * size - len(leaf):
        leaf = jnp.concatenate([leaf, jnp.full((short, *leaf.shape[1:]), filler, leaf.dtype)])
    return leaf.reshape(count, size, *leaf.shape[1:])


def _turn(leaf: Array, filler: Any, count: int, size: int) -> Array:
    """(count, ..., size)."""

    def at_once(leaf: Array, filler: Any, count: int = count) -> Array:
        return jnp.moveaxis(_cut(leaf, filler, count, size), 1, -1)

    if count <= 4 or leaf.size == len(leaf):
        return at_once(leaf, filler)

    @jax.custom_jvp
    def by_tiles(leaf: Array, filler: Any) -> Array:
        """The same in one copy of the data, where XLA would make two."""

        def put(index: Array, tiles: Array) -> Array:
            tile = _rows_last(lax.dynamic_slice_in_dim(leaf, index * size, size))
            return lax.dynamic_update_index_in_dim(tiles, tile, index, 0)

        whole = min(len(leaf) // size, count - 1)
        ends = at_once(leaf[whole * size :], filler, count - whole)
        return lax.fori_loop(0, whole, put, jnp.pad(ends, [(whole, 0)] + [(0, 0)] * leaf.ndim))

    by_tiles.defjvp(lambda primals, tangents: jax.jvp(at_once, primals, tangents))
    return by_tiles(leaf, filler)
