"""Cutting data into tiles that suit the device."""

import enum
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.arrays import Data, num_rows
from jaxem.data.devices import device
from jaxem.numerics.control import largest_array
from jaxem.numerics.pytree import Node, Tree

T = TypeVar("T")

PARALLEL_TILES = 16  # XLA gives work to a second core only when more than eight operations are ready at once
# A product adds a tile's rows one by one, and small terms get lost. That shows only against the precision of vast data.
_SHORT, _VAST = 256, 2**23  # rows in a tile, and in the data
_SHORTEST_PIECE = 48  # rows; fewer would not fill the vector units
_TRANSPOSED_IN_CACHE = 2**13  # cells; transposing a larger tile takes three times as long for each


class Use(enum.Enum):
    """What data are prepared for."""

    MANY = "many passes, which repay a copy of the data with the rows last"
    ONCE = "about one pass"
    EACH = "one pass that answers for each row, also for the sound ones of weight 0"
    STREAM = "one pass over a block of data that may be vast"


class Tile(Node):
    """Some rows of `Data`, **rows on the last axis** of every leaf, where vector units want them.

    Attributes:
        weights: (t,). A row of weight 0 holds a copy of a valid row.
        index: Which tile this is.
        q: Responsibilities, where the caller gave them.
        guide: A `Guide`, while a run starts from a partition.
    """

    x: Tree
    weights: Array
    index: Array
    labels: Any = None
    gate: Any = None
    lengths: Any = None
    q: Tree = None
    guide: Any = None


def tile_size(width: int) -> int:
    """Rows per tile, when working on a row takes `width` numbers."""
    sizes = device()
    rows = max(sizes.narrow_tile // width, 2 * _SHORT) if runs_in_parallel(width) else max(sizes.tile // width, _SHORT)
    return min(rows, sizes.longest_tile)


def runs_in_parallel(width: int) -> bool:
    """Whether tiles are too small for XLA to split each among cores."""
    return width < device().narrow


def padded_tile(capacity: int, width: int) -> int:
    """Rows per tile for padded data: a power of two, and so few that skipping the empty tiles leaves little padding."""
    if capacity >= _VAST and runs_in_parallel(width):
        return _SHORT
    size = 2 ** round(math.log2(tile_size(width)))
    if runs_in_parallel(width):  # larger tiles repay the hand-over to another core
        size = max(size, min(2 * size, capacity // (2 * PARALLEL_TILES)))
    return min(size, max(capacity // (4 if capacity <= 8192 else 16), _SHORT))


def tile_count(data: Data, width: int, use: Use) -> int:
    """Into about how many tiles to cut the rows."""
    n = num_rows(data)
    count = math.ceil(n / tile_size(width))
    if not runs_in_parallel(width):  # short tiles would leave a core idle
        return count
    if n >= _VAST or use is Use.STREAM:
        return PARALLEL_TILES * math.ceil(n / _SHORT / PARALLEL_TILES) if use is Use.MANY else math.ceil(n / _SHORT)
    if use is Use.MANY:  # larger tiles repay the hand-over to another core
        return PARALLEL_TILES * math.ceil(count / PARALLEL_TILES / 3) if count > PARALLEL_TILES // 2 else count
    if count <= 2:  # a loop would cost more than it saves
        return 1
    cells = sum(leaf.size for leaf in jax.tree.leaves(data.x))
    return max(count, math.ceil(min(cells / _TRANSPOSED_IN_CACHE, n / _SHORT)))


def cut(data: Data, stand_in: Data, count: int, transposed: bool, aligned: bool) -> Tile:
    """About `count` equal tiles, filled up with `stand_in` at weight 0."""
    n = num_rows(data)
    multiple = 1 if not aligned else 8 if count == 1 else 16
    size = multiple * math.ceil(n / count / multiple)
    if (
        transposed and multiple == 16 and size % 512 == 0
    ):  # with such a stride, all columns would compete for one cache set
        size += 16
    if not transposed and multiple == 16:  # with a size that divides n, the tiles are the user's own array
        size = next((s for s in range(size, size // 2, -8) if n % s == 0), size)
        count = math.ceil(n / size)
    tiled = jax.tree.map(lambda leaf, row: (_transpose if transposed else chop)(leaf, row, count, size), data, stand_in)
    return Tile(tiled.x, tiled.weights, jnp.arange(count, dtype=jnp.int32), tiled.labels, tiled.gate, tiled.lengths)


def chop(leaf: Array, filler: Any, count: int, size: int) -> Array:
    """(count, size, ...)."""
    if short := count * size - len(leaf):
        leaf = jnp.concatenate([leaf, jnp.full((short, *leaf.shape[1:]), filler, leaf.dtype)])
    return leaf.reshape(count, size, *leaf.shape[1:])


def _transpose(leaf: Array, filler: Any, count: int, size: int) -> Array:
    """(count, ..., size)."""

    def at_once(leaf: Array, filler: Any) -> Array:
        return jnp.moveaxis(chop(leaf, filler, count, size), 1, -1)

    if count <= 4 or leaf.size == len(leaf):
        return at_once(leaf, filler)

    @jax.custom_jvp
    def gathered(leaf: Array, filler: Any) -> Array:
        """The same in one copy of the data, where XLA would make two. It also takes in any cast or fill before it."""
        cells, rows = leaf.reshape(len(leaf), -1), jnp.arange(count * size).reshape(count, 1, size)
        tiles = cells.at[rows, jnp.arange(cells.shape[1])[:, None]].get(mode="clip", wrap_negative_indices=False)
        return jnp.where(rows < len(leaf), tiles, filler.reshape(-1, 1)).reshape(count, *leaf.shape[1:], size)

    gathered.defjvp(lambda primals, tangents: jax.jvp(at_once, primals, tangents))
    return gathered(leaf, filler)


def in_pieces(function: Callable[[Tile], T], tile: Tile, join: Callable[[Array], Array]) -> T:
    """`function` of the tile; or if that needs too large an array, of its pieces in turn, with their results joined.

    Tiles are sized for a family's fast kernel. Its careful one may hold k · d numbers a row, where that holds k + d.
    """
    function, size = jax.jit(function), len(tile.weights)  # so that it is traced once
    largest, count = largest_array(function, tile, size), 1
    while largest > max(device().too_large, count * device().piece):
        if size % (2 * count) or size // (2 * count) < _SHORTEST_PIECE:
            break
        count *= 2
    if count == 1:
        return function(tile)

    def visit(number: Array) -> T:
        def part(leaf: Array) -> Array:
            return lax.dynamic_slice_in_dim(leaf, number * (size // count), size // count, leaf.ndim - 1)

        piece, guide = jax.tree.map(part, tile.replace(index=None, guide=None)), tile.guide
        return function(piece.replace(index=tile.index * count + number, guide=guide and guide.map_rows(part)))

    return jax.tree.map(join, lax.map(jax.checkpoint(visit, prevent_cse=False), jnp.arange(count, dtype=jnp.int32)))


def few_maxima(cells: Array) -> Array:
    """A few rows with the same largest integer or boolean in each column. A plain reduction would copy the cells."""
    while cells.size > 2**12 and (part := len(cells) // 32) > 1:
        cells = jnp.concatenate([cells[: 32 * part].reshape(32, part, *cells.shape[1:]).max(0), cells[32 * part :]])
    return cells


def rows_last(leaf: Array) -> Array:
    return jnp.moveaxis(leaf, 0, -1)
