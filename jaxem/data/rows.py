"""Data counted, checked and cut into tiles, and the one fold over them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.arrays import Data, num_rows
from jaxem.data.devices import device
from jaxem.data.tiling import PARALLEL_TILES, Tile, Use, chop, cut, in_pieces, rows_last, tile_count
from jaxem.numerics.checks import Faults
from jaxem.numerics.control import across, largest_array
from jaxem.numerics.pytree import Node, Tree, float_type, static, zeros_like

T = TypeVar("T")
Sums = list[tuple[Array, Any]]
"""For each leaf, its running total and what rounding has lost from it."""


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
        small: A hint: compiling a fast kernel would cost more than it saves. Results do not depend on it.
        careful: A fast kernel must not be used, because its rounding error would matter.
        transposed: The tiles are stored rows last, which takes a copy of the data and pays from the second pass.
            Otherwise each is transposed when it is visited, as q always is.
        parallel: `sum` visits many tiles side by side. That compiles slowly, and its derivative is slow.
        divisible: A pass may work on a tile `in_pieces`.
        filled: If the rows were padded to `size`, their true number. Passes skip the tiles beyond it.
        floor: The least variance of each column that the family has `measured`.
    """

    tiles: Tile
    total: Array
    count: Array
    valid: Array
    base: Array
    size: int = static()
    axis_name: Any = static(default=None)
    small: bool = static(default=False)
    careful: bool = static(default=False)
    transposed: bool = static(default=True)
    parallel: bool = static(default=False)
    divisible: bool = static(default=False)
    filled: Any = None
    floor: Tree = None

    @property
    def dtype(self) -> Any:
        return self.total.dtype

    @property
    def effective_size(self) -> Array:
        """How many observations the rows stand for, even if their weights were scaled down."""
        return jnp.maximum(self.total, self.count)

    def for_kernel(self, fast: bool) -> "Rows":
        """These rows as a pass with a fast kernel, or with a careful one, should visit them."""
        return self if fast else self.replace(parallel=False, divisible=True)

    def sum(self, function: Callable[[Tile], T]) -> T:
        """The sum of `function` over all tiles and shards. Its rounding error does not grow with their number."""
        count = len(self.tiles.index)
        if self.divisible:
            function = functools.partial(in_pieces, function, join=lambda parts: parts.sum(0, parts.dtype))
        if count == 1:
            return across(lax.psum, function(self.first), self.axis_name)
        visit = jax.jit(lambda stored: function(self._ready(stored)))
        zeros, structure = jax.tree.flatten(zeros_like(jax.eval_shape(visit, self._shapes)))
        if self.axis_name is not None:
            zeros = lax.pcast(zeros, self.axis_name, to="varying")

        def add_terms(sums: Sums, terms: list[Array]) -> Sums:
            return [compensated_add(*pair, term) for pair, term in zip(sums, terms, strict=True)]

        def add(sums: Sums, tiles: list[Tile]) -> Sums:
            parts = zip(*(jax.tree.leaves(visit(tile)) for tile in tiles), strict=True)
            return add_terms(sums, [functools.reduce(jnp.add, part) for part in parts])

        def add_batch(sums: Sums, first: Array) -> Sums:
            tiles, is_new = self._batch(first, lanes)
            parts = jax.tree.leaves(jax.vmap(visit)(tiles))
            return add_terms(sums, [jnp.where(is_new, part.T, 0).sum(-1, part.dtype).T for part in parts])

        def fold(step: Callable[[Sums, Any], Sums], sums: Sums, visits: Any) -> Sums:
            step = jax.checkpoint(step, prevent_cse=False)
            return lax.scan(lambda sums, turn: (step(sums, turn), None), sums, visits)[0]

        def add_stored(sums: Sums, indices: list[Array]) -> Sums:
            def add_all(sums: Sums) -> Sums:
                return add(sums, list(map(self._stored, indices)))

            if self.filled is None:
                return add_all(sums)
            return lax.cond(indices[0] < self.live_tiles, add_all, lambda sums: sums, sums)

        # Compensating a large array costs time, and a few additions lose nothing.
        sums: Sums = [(zero, zero if count > 64 or zero.size == 1 else None) for zero in zeros]
        if (lanes := self._tiles_at_once(visit)) > 1:
            sums = fold(add_batch, sums, np.arange(0, count, lanes, dtype=np.int32))
        elif self.parallel and count % PARALLEL_TILES == 0:
            # With an array of indices each, the tiles that run in parallel share their compiled kernels.
            sums = fold(add_stored, sums, list(np.arange(count, dtype=np.int32).reshape(-1, PARALLEL_TILES).T))
        elif self.filled is not None:
            sums = fold(add_stored, sums, [self.tiles.index])
        else:
            sums = fold(add, sums, [self.tiles])
        return across(lax.psum, jax.tree.unflatten(structure, [total for total, _ in sums]), self.axis_name)

    def map(self, function: Callable[[Tile], T]) -> T:
        """`function`, which returns leaves (..., t), over all rows: leaves (n, ...). Padding may give zeros."""
        if self.divisible:
            function = functools.partial(in_pieces, function, join=lambda parts: jnp.concatenate(parts, -1))

        @jax.jit
        def rows_first(stored: Tile) -> T:
            return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), function(self._ready(stored)))

        def if_live(index: Array) -> T:
            nothing = jax.eval_shape(rows_first, self._shapes)
            return lax.cond(
                index < self.live_tiles, lambda: rows_first(self._stored(index)), lambda: zeros_like(nothing)
            )

        def batch(first: Array) -> T:
            """The tiles from `first` on. Those that the last batch repeats go to its end, where they are cut off."""
            tiles, is_new = self._batch(first, lanes)
            results = jax.vmap(rows_first)(tiles)
            return jax.tree.map(lambda leaf: lax.collapse(jnp.roll(leaf, is_new.sum(), 0), 0, 2), results)

        if (count := len(self.tiles.index)) == 1:
            return jax.tree.map(lambda leaf: leaf[: self.size], rows_first(self._stored(0)))
        visit: Callable[[Any], T]
        visit, visits = (rows_first, self.tiles) if self.filled is None else (if_live, self.tiles.index)
        if (lanes := self._tiles_at_once(rows_first)) > 1:
            visit, visits = batch, jnp.arange(0, count, lanes, dtype=jnp.int32)
        tiled = lax.map(jax.checkpoint(visit, prevent_cse=False), visits)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: self.size], tiled)

    def _tiles_at_once(self, visit: Callable[[Tile], Any]) -> int:
        """How many tiles fill the device. Each stays short and has sums of its own, which keeps those accurate."""
        count, room = len(self.tiles.index), device().batch_of_tiles
        most = room and room // largest_array(visit, self._shapes)
        return math.ceil(count / math.ceil(count / max(most, 1)))

    def _batch(self, first: Array, lanes: int) -> tuple[Tile, Array]:
        """This many stored tiles, from `first` on or else the last ones; and which of them are not before `first`."""
        start = jnp.minimum(first, len(self.tiles.index) - lanes)
        tiles = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, lanes), self.tiles)
        return tiles, start + jnp.arange(lanes) >= first

    @property
    def live_tiles(self) -> Any:
        """How many tiles hold more than padding."""
        count, size = self.tiles.weights.shape
        return count if self.filled is None else lax.div(self.filled + np.int32(size - 1), np.int32(size))

    def tile(self, index: Any) -> Tile:
        return self._ready(self._stored(index))

    @property
    def first(self) -> Tile:
        return self.tile(0)

    @property
    def _shapes(self) -> Tile:
        """Those of one stored tile."""
        return jax.eval_shape(self._stored, 0)

    def _stored(self, index: Any) -> Tile:
        return jax.tree.map(
            lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False), self.tiles
        )

    def _ready(self, stored: Tile) -> Tile:
        q = jax.tree.map(rows_last, stored.q)
        if isinstance(q, Array) and len(q) < 8:
            # XLA would hand q untransposed to a matrix product, which is slow for fewer columns than a vector holds.
            q = lax.optimization_barrier(q)
        tile = stored if self.transposed else jax.tree.map(rows_last, stored.replace(index=None, q=None))
        return tile.replace(index=stored.index, q=q)

    def data(self) -> Data:
        """The rows as `Data` again, rows first."""
        tiles = self.tiles
        fields = Data(tiles.x, tiles.weights, tiles.labels, tiles.gate, tiles.lengths)
        if self.transposed:
            fields = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 1), fields)
        return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[: self.size], fields)

    def part_of(self, whole: "Rows") -> "Rows":
        """These rows, which were taken from `whole`, with its floor and its choice of kernels."""
        return self.replace(small=whole.small, floor=whole.floor)

    def recycled(self) -> "Rows":
        """These rows with their padding made of the real ones in turn, for code that does not read the weights."""
        if self.filled is None:
            return self
        count, size = self.tiles.weights.shape
        tile, place = jnp.divmod(jnp.arange(count * size, dtype=jnp.int32).reshape(count, size) % self.filled, size)
        x, gate = jax.tree.map(
            lambda leaf: jnp.moveaxis(jnp.moveaxis(leaf, -1, 1)[tile, place], 1, -1), (self.tiles.x, self.tiles.gate)
        )
        return self.replace(tiles=self.tiles.replace(x=x, gate=gate))

    def tiled(self, leaf: Array) -> Array:
        """An array with the rows first, in tiles with the rows last."""
        return jnp.moveaxis(chop(leaf, 0, *self.tiles.weights.shape), 1, -1)

    def with_q(self, q: Tree) -> "Rows":
        """These rows with responsibilities, rows first, to use in place of the posterior."""
        count, size = self.tiles.weights.shape
        return self.replace(tiles=self.tiles.replace(q=jax.tree.map(lambda leaf: chop(leaf, 0, count, size), q)))


def compensated_add(total: Array, lost: Array | None, term: Array) -> tuple[Array, Array | None]:
    """Kahan's summation: the new total, and what its rounding has lost. Plain addition if `lost` is None."""
    if lost is None:
        return total + term, None
    new = total + (term + lost)
    return new, (term + lost) - (new - total)


def as_rows(
    data: Data,
    dtype: Any,
    axis_name: Any,
    faults_of: Callable[[Data], Faults],
    extreme_rows: Callable[[Data], Data],
    width: int,
    most: int | None,
    use: Use,
) -> Rows:
    """The rows in transposed tiles of about `most`, or in those that suit the use if a row takes `width` numbers."""
    if (n := num_rows(data)) == 0:
        raise ValueError("The data are empty: they have no rows.")
    pieces = math.ceil(n / most) if most else tile_count(data, width, use)
    if data.weights is None:
        faults, weights, stand_in = [], jnp.ones(n, dtype), jax.tree.map(lambda leaf: leaf[0], data)
        total = count = jnp.asarray(n, dtype)
    else:
        faults, weights = [bad_weights(data.weights)], data.weights.astype(dtype)
        if use is Use.EACH:
            weights = jnp.where(functools.reduce(operator.or_, faults_of(data).values(), weights != 0), weights, 1)
        data, stand_in = _fill_absent(data.replace(weights=None), weights > 0, axis_name)
        total, count = weights.sum(), (weights > 0).sum().astype(dtype)
    invalid = functools.reduce(
        operator.or_, (mask.any() for mask in [*faults, *faults_of(extreme_rows(data)).values()])
    )
    total, count, invalid = across(lax.psum, (total, count, invalid.astype(dtype)), axis_name)

    transposed = use is Use.MANY or most is not None
    aligned = most is None or most >= 256  # a few rows may be long ones, such as sequences
    tiles = cut(data.replace(weights=weights), stand_in.replace(weights=0), pieces, transposed, aligned)
    return Rows(
        tiles, total, count, (invalid == 0) & (total > 0), jnp.zeros((), dtype), n, axis_name, transposed=transposed
    )


def bad_weights(weights: Array) -> Array:
    return ~(jnp.isfinite(weights) & (weights >= 0))


def _fill_absent(data: Data, present: Array, axis_name: Any) -> tuple[Data, Data]:
    """Overwrite rows of weight 0, which may hold anything, with a row that counts. Also returns that row."""
    stand_in = jax.tree.map(lambda leaf: leaf[jnp.argmax(present)], data)
    if axis_name is not None:  # a shard may hold padding only
        donor = jnp.argmax(lax.all_gather(present.any(), axis_name))
        stand_in = jax.tree.map(lambda row: lax.all_gather(row, axis_name)[donor], stand_in)

    def fill(leaf: Array, row: Array) -> Array:
        return jnp.where(present.reshape(-1, *[1] * row.ndim), leaf, row)

    return jax.tree.map(fill, data, stand_in), stand_in


def map_rows(function: Callable[[Tree], T], x: Tree, width: int) -> T:
    """`Rows.map` for plain arrays with the rows first. `function` gets a tile of them, with the rows last."""
    unchecked: Any = {"": np.zeros(1, bool)}
    rows = as_rows(Data(x), float_type(x), None, lambda _: unchecked, lambda data: data, width, None, Use.EACH)
    return rows.map(lambda tile: function(tile.x))
