"""Sequences of very unequal length, laid end to end in a few long rows so that a pass does no work on padding.

Only a plain call can do that, since the new shapes depend on the lengths.
"""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.arrays import Data
from jaxem.data.padding import Padded, Slack, resized, round_up
from jaxem.numerics.pytree import Node, Tree, static

T = TypeVar("T")

_FEW_STEPS = 2**14  # up to here padding costs next to nothing
_MOSTLY_REAL = 0.6  # of the steps; with more, packing would save less than it costs
_ROW = 2**17  # steps in a row at least, which is enough for its chunks to fill the lanes


class Steps(Node):
    """(n, t) where each step stands in its own sequence. Packed data hold this in place of their `lengths`.

    Attributes:
        position: How many steps of its sequence come before it. 0 in padding.
        remaining: How many there are from it to the end, itself included. 0 in padding.
        weights: The weight of its sequence, as a factor on that of the row. 0 in padding.
        count: The number of sequences, where a result needs it. Otherwise None, so that it compiles nothing.
    """

    position: Any
    remaining: Any
    weights: Any
    count: int | None = static(default=None)


class StepTerms(Node):
    """(n, t) a result for each step of packed rows, of which the user gets the sum over each sequence."""

    terms: Array


def steps_of(data: Data) -> Steps:
    """Those of data that `observe` returned, packed or not."""
    if isinstance(data.lengths, Steps):
        return data.lengths
    time = jnp.arange(jax.tree.leaves(data.x)[0].shape[1], dtype=jnp.int32)
    real = time < data.lengths[:, None]
    return Steps(jnp.where(real, time, 0), jnp.where(real, data.lengths[:, None] - time, 0), real)


def step_weights(data: Data) -> Array:
    """(n, t) the weight of each step, and 0 in padding."""
    return data.weights[:, None] * steps_of(data).weights.astype(data.weights.dtype)


def at_ends(data: Data, tree: Tree) -> Tree:
    """The entries of (n, t, ...) arrays at the last step of each sequence."""
    if isinstance(steps := data.lengths, Steps):
        ends = jnp.nonzero(steps.remaining == 1, size=steps.count)
    else:
        ends = jnp.arange(len(data.lengths)), data.lengths - 1
    return jax.tree.map(lambda leaf: leaf[ends], tree)


@dataclasses.dataclass(frozen=True)
class _Places:
    """Where the steps of (n, t) sequences with these `lengths` lie in packed rows."""

    lengths: np.ndarray
    length: int

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @functools.cached_property
    def source(self) -> tuple[np.ndarray, np.ndarray]:
        """The sequence and the position of each real step."""
        sequence = np.repeat(np.arange(len(self.lengths)), self.lengths)
        return sequence, np.arange(len(sequence)) - self.offsets[sequence]

    @functools.cached_property
    def target(self) -> tuple[np.ndarray, np.ndarray]:
        """Its row and its place there. No sequence is split, so the rows differ by up to the longest."""
        (sequence, position), total = self.source, self.lengths.sum()
        row = self.offsets * max(total // max(8 * self.lengths.max(), _ROW), 1) // total
        place = self.offsets - self.offsets[np.searchsorted(row, row)]
        return row[sequence], place[sequence] + position

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        row, place = self.target
        return int(row[-1]) + 1, round_up(int(place.max()) + 1, 8 if len(row) > _FEW_STEPS else 1)

    @property
    def remaining(self) -> np.ndarray:
        return self.lengths[self.source[0]] - self.source[1]

    def laid_out(self, values: np.ndarray, filler: Any = 0) -> np.ndarray:
        """Packed rows, from a value for each real step."""
        rows = np.full((*self.shape, *values.shape[1:]), filler, values.dtype)
        rows[self.target] = values
        return rows

    def move(self, leaf: Any, packs: bool) -> np.ndarray:
        """An array with an entry for each step, or for each pair of steps: packed, or unpacked.

        The padding holds 0, or −1 among states.
        """
        leaf, sides = np.asarray(leaf), [((len(self.lengths), self.length), self.source), (self.shape, self.target)]
        (old, taken), (new, put) = sides if packs else sides[::-1]
        if leaf.shape[:2] not in (old, (old[0], old[1] - 1)):
            raise ValueError(f"An array of shape {leaf.shape} has no entry for each of {old} steps.")
        short = old[1] - leaf.shape[1]
        moved, kept = np.zeros((new[0], new[1] - short, *leaf.shape[2:]), leaf.dtype), self.remaining > short
        if not packs and leaf.dtype.kind == "i":
            moved[:] = -1
        moved[put[0][kept], put[1][kept]] = leaf[taken[0][kept], taken[1][kept]]
        return moved

    def totals(self, terms: Any) -> np.ndarray:
        """(n,) sums over each sequence."""
        return np.add.reduceat(np.asarray(terms, float)[self.target], self.offsets).astype(terms.dtype)


@dataclasses.dataclass(frozen=True)
class Packed(Padded):
    """Data whose sequences lie end to end."""

    places: Any = None

    def per_row(self, tree: T, idle: int, sign: int) -> T:
        def move(node: Any) -> Any:
            if isinstance(node, StepTerms):
                return self.places.totals(node.terms)
            return resized(self.places.move(node, packs=sign > 0), (0, 0, sign * idle, sign * idle))

        return jax.tree.map(move, tree, is_leaf=lambda node: isinstance(node, StepTerms))


def packed(data: Data, shape: tuple[int, int], slack: Slack) -> Padded | None:
    """A concrete (n, t) batch, packed; or None if that would not pay, or its lengths or weights need checking."""
    n, length = shape
    if n * length <= _FEW_STEPS or data.lengths is None:
        return None
    lengths, weights = np.asarray(data.lengths), np.ones(n, np.float32) if data.weights is None else data.weights
    if not lengths.shape == weights.shape == (n,) or lengths.sum() > _MOSTLY_REAL * n * length:
        return None
    weights = np.asarray(weights)
    if not np.all((lengths >= 1) & (lengths <= length) & (lengths % 1 == 0) & (weights > 0) & (weights < np.inf)):
        return None
    places = _Places(lengths.astype(int), length)
    sequence, position = places.source
    own = position.astype(np.int32), places.remaining.astype(np.int32), weights[sequence]
    steps = jax.tree.map(places.laid_out, Steps(*own, count=n if slack is Slack.STEPS else None))
    x, labels, gate = jax.tree.map(
        lambda leaf: places.laid_out(cells := np.asarray(leaf)[places.source], cells[0]),
        (data.x, data.labels, data.gate),
    )
    (rows, width), total = places.shape, len(sequence)
    data = Data(x, np.ones(rows, np.float32), labels, gate, steps)
    if slack is Slack.STEPS:
        return Padded(data)
    return Packed(data, (1, total), (rows - 1, width - total), places=places)
