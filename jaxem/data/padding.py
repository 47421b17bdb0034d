"""Padding the arguments of a plain call to a few shapes, so that a new number of rows or components compiles nothing.

Padded rows have weight 0, and passes skip the tiles that hold no others. Padded components are inactive. Inside a
user's `jit` nothing is padded, since that compiles for each shape anyway.
"""

import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxem.data.arrays import Data, num_rows
from jaxem.numerics.control import on_device
from jaxem.numerics.pytree import Params, Tree

T = TypeVar("T")

_COARSE = (1024, 4096, 32_768)  # the sizes for a search on small data: few, because each takes seconds to compile
_DOUBLING_CELLS = 2**24  # up to here a second copy's worth of memory does not matter
_CHEAP_WORK = 2**23  # numbers in a pass, up to which a few idle components cost less than compiling without them
_MOST_COLUMNS = 32  # beyond them the M-step of an idle component is no longer cheap


class Slack(enum.Enum):
    """How far rows are padded. Fewer shapes compile less often, and more shapes make a pass a little quicker."""

    WIDE = "for a search"
    DOUBLE = "for about one pass"
    LOOP = "for one pass that users repeat in their own loop. Large data are not padded: each call would copy them"
    TIGHT = "for one run, whose time on large data is that of its passes"
    STEPS = "only the length of sequences, for a result that has no entry for each of their steps"


def capacity(n: int, cells: int, slack: Slack) -> int:
    """The number of rows to pad n to, when each has this many cells."""
    if n <= _COARSE[0] or (slack is Slack.WIDE and n <= _COARSE[-1] and _COARSE[-1] * cells <= _DOUBLING_CELLS):
        return next(size for size in _COARSE if n <= size)
    return round_up(n, 8 if _is_tight(n, slack) or n * cells > _DOUBLING_CELLS else 1)


def _is_tight(n: int, slack: Slack) -> bool:
    return slack is Slack.TIGHT and n > _COARSE[-1]


def round_up(n: int, steps: int) -> int:
    """The next of `steps` evenly spaced sizes between successive powers of two."""
    unit = max(2 ** math.ceil(math.log2(n)) // (2 * steps), 1)
    return -(-n // unit) * unit


def resized(leaf: Any, changes: tuple[int, ...]) -> Any:
    """An array with its first axes lengthened by zeros, or cut. On a CPU NumPy does that, and compiles nothing."""
    changes = (*changes, *[0] * leaf.ndim)[: leaf.ndim]
    if not any(changes):
        return leaf
    on_host = not isinstance(leaf, jax.Array) or (not leaf.committed and next(iter(leaf.devices())).platform == "cpu")
    if not on_host:
        return jax.lax.pad(leaf, jnp.zeros((), leaf.dtype), [(0, change, 0) for change in changes])
    leaf, shape = np.asarray(leaf), np.add(leaf.shape, changes)
    if max(changes) <= 0:
        return leaf[tuple(map(slice, shape))]
    common = tuple(map(slice, np.minimum(leaf.shape, shape)))
    result = aligned_zeros(tuple(shape), jax.dtypes.canonicalize_dtype(leaf.dtype))
    result[common] = leaf[common]
    return result


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a multiple of 64 bytes, so that a CPU device can use them without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Widened:
    """A model with `idle` components added after the user's own."""

    model: Any
    idle: int = 0

    @classmethod
    def of(cls, model: Any, k: int) -> "Widened":
        return cls(model.replace(k=k, num_active=np.int32(model.k)), k - model.k)

    def widen(self, params: Tree) -> Tree:
        """The user's parameters, with copies of the last component as the idle ones."""
        if not self.idle:
            return params
        index = np.minimum(np.arange(self.model.k), self.model.k - self.idle - 1)
        return self.model.take(jax.tree.map(np.asarray, params), index)

    def narrow(self, tree: T) -> T:
        """The tree, with the idle components taken out of all parameters in it."""

        def own(params: Tree) -> Tree:
            taken = self.model.take(jax.tree.map(np.asarray, params), np.arange(self.model.k - self.idle))
            return on_device(params.replace(mixing=taken.mixing, components=taken.components))

        return map_params(own, tree) if self.idle else tree


@dataclasses.dataclass(frozen=True)
class Padded:
    """Data, padded.

    Attributes:
        shape: The true number of rows, and of the steps in a sequence if the rows are sequences. None if unpadded.
        added: What padding added to each of those.
        skips: Passes skip the tiles that hold only padding.
    """

    data: Data
    shape: tuple[int, ...] | None = None
    added: tuple[int, ...] = ()
    skips: bool = False

    @classmethod
    def of(cls, data: Data, slack: Slack) -> "Padded":
        """For rows that are single observations."""
        if (n := num_rows(data)) == 0:
            return cls(data)
        added = capacity(n, max(sum(leaf.size for leaf in jax.tree.leaves(data.x)) // n, 1), slack) - n
        data = data.replace(weights=np.ones(n, np.float32)) if data.weights is None else data
        return cls(jax.tree.map(lambda leaf: resized(leaf, (added,)), data), (n,), (added,), not _is_tight(n, slack))

    @property
    def filled(self) -> Any:
        """The number of rows before the padding, for passes to skip the rest."""
        return np.int32(self.shape[0]) if self.shape is not None and self.skips else None

    def widened(self, model: Any) -> Widened:
        """The model with idle components, if a pass over these data stays cheap."""
        if self.shape is None or self.data.labels is not None or not (model.can_widen and model.interchangeable):
            return Widened(model)
        k = next((size for size in model.capacities if model.k <= size), None)
        cells = sum(leaf.size for leaf in jax.tree.leaves(self.data.x))
        cheap = k and math.prod(np.add(self.shape, self.added)) <= _COARSE[-1] and k * cells <= _CHEAP_WORK
        wide = cells > _MOST_COLUMNS * math.prod(np.add(self.shape, self.added))
        return Widened.of(model, k) if k and cheap and not wide else Widened(model)

    def per_row(self, tree: T, idle: int, sign: int) -> T:
        """Arrays with the rows first and the components last, such as q: padded for a sign of 1, and cut for -1."""
        changes = tuple(sign * change for change in (*self.added, idle, idle))
        return jax.tree.map(lambda leaf: resized(leaf, changes), tree) if self.added else tree


def map_params(function: Callable[[Tree], Tree], tree: T) -> T:
    def is_params(node: Any) -> bool:
        return isinstance(node, Params)

    return jax.tree.map(lambda node: function(node) if is_params(node) else node, tree, is_leaf=is_params)
