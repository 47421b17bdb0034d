"""Data cut into tiles, and the one fold over them."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.data import Data, num_rows
from jaxem.core.pytree import Node, Tree, static, zeros_like

T = TypeVar("T")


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
    """

    tiles: Tile
    total: Array
    count: Array
    valid: Array
    base: Array
    size: int = static()
    axis_name: Any = static(default=None)
    few: bool = static(default=False)

    @property
    def dtype(self) -> Any:
        return self.total.dtype

    @property
    def observations(self) -> Array:
        """How many observations the rows stand for, even if their weights were scaled down."""
        return jnp.maximum(self.total, self.count)

    def sum(self, function: Callable[[Tile], T]) -> T:
        """The sum of `function` over all tiles and shards. Its rounding error does not grow with their number."""
        function = _turning_q(function)
        if len(self.tiles.index) == 1:
            return across(lax.psum, function(self.first), self.axis_name)
        function = jax.jit(jax.checkpoint(function, prevent_cse=False))

        zeros, structure = jax.tree.flatten(zeros_like(jax.eval_shape(function, self.first)))
        if self.axis_name is not None:
            zeros = lax.pcast(zeros, self.axis_name, to="varying")
        many = len(self.tiles.index) > 256

        def add(sums: list[tuple[Array, Any]], tile: Tile) -> tuple[list[tuple[Array, Any]], None]:
            terms = jax.tree.leaves(function(tile))
            return [compensated_add(*pair, term) for pair, term in zip(sums, terms, strict=True)], None

        # Compensating a large array costs time, and a few additions lose nothing.
        sums = lax.scan(add, [(zero, zero if many or zero.size == 1 else None) for zero in zeros], self.tiles)[0]
        return across(lax.psum, jax.tree.unflatten(structure, [total for total, _ in sums]), self.axis_name)

    def map(self, function: Callable[[Tile], T]) -> T:
        """`function`, which returns leaves (..., t), over all rows: leaves (n, ...)."""

        def rows_first(tile: Tile) -> T:
            return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), _turning_q(function)(tile))

        if len(self.tiles.index) == 1:
            return jax.tree.map(lambda leaf: leaf[: self.size], rows_first(self.first))
        tiled = lax.map(jax.checkpoint(rows_first, prevent_cse=False), self.tiles)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: self.size], tiled)

    @property
    def first(self) -> Tile:
        return jax.tree.map(lambda leaf: leaf[0], self.tiles)

    def data(self) -> Data:
        """The rows as `Data` again, rows first."""
        tiles = self.tiles
        fields = Data(tiles.x, tiles.weights, tiles.labels, tiles.gate, tiles.lengths)
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 1).reshape(-1, *leaf.shape[1:-1])[: self.size], fields)

    def given(self, q: Tree) -> "Rows":
        """These rows with responsibilities, rows first, to use in place of the posterior."""
        count, size = self.tiles.weights.shape
        return self.replace(tiles=self.tiles.replace(q=jax.tree.map(lambda leaf: _cut(leaf, count, size, 0), q)))


def _turning_q(function: Callable[[Tile], T]) -> Callable[[Tile], T]:
    """q is large and read once, so it is stored rows first and turned a tile at a time, not copied."""
    return lambda tile: function(tile.replace(q=jax.tree.map(_rows_last, tile.q)))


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
        return min(max(2**16 // width, 512), 4096) if width < 160 else min(max(2**21 // width, 256), 4096)
    return max(2**26 // width, 256)


def cut(data: Data, most: int, stand_in: Data) -> Tile:
    """Equal tiles of at most about `most` rows, the last filled up with `stand_in` at weight 0."""
    n = num_rows(data)
    count = math.ceil(n / most)
    multiple = 1 if most < 256 else 8 if count == 1 else 32  # a few rows may be long ones, such as sequences
    size = multiple * math.ceil(n / count / multiple)
    # A size that divides n saves the copies that padding and trimming make.
    size = next((s for s in range(size, size // 2, -8) if multiple == 32 and n % s == 0), size)
    count = math.ceil(n / size)

    def turned(leaf: Array, row: Array) -> Array:
        tiles = _cut(leaf, count, size, row)
        # Turning all tiles in one step would take XLA two copies of the data.
        return jnp.moveaxis(tiles, 1, -1) if count == 1 or leaf.size == n else lax.map(_rows_last, tiles)

    tiled = jax.tree.map(turned, data, stand_in)
    return Tile(tiled.x, tiled.weights, jnp.arange(count), tiled.labels, tiled.gate, tiled.lengths)


def _cut(leaf: Array, count: int, size: int, filler: Any) -> Array:
    """(count, size, ...)."""
    if short := count * size - len(leaf):
        leaf = jnp.concatenate([leaf, jnp.full((short, *leaf.shape[1:]), filler, leaf.dtype)])
    return leaf.reshape(count, size, *leaf.shape[1:])
