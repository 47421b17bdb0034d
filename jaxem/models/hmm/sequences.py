"""Data whose rows are sequences: their shapes, padding and faults."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.data.arrays import Data, num_rows, stacked
from jaxem.data.padding import Padded, Slack, resized, round_up
from jaxem.data.rows import Rows
from jaxem.models import labels
from jaxem.models.hmm.packing import Steps, packed, steps_of
from jaxem.numerics.checks import Faults
from jaxem.numerics.control import array_module, is_concrete
from jaxem.numerics.pytree import Node, Tree, static
from jaxem.protocols.family import Family
from jaxem.protocols.gate import Gate

_SMALL, _SHORTEST = 2**14, 32  # time steps in all, and in a padded sequence


class Sequences(Rows):
    """Rows that are sequences. `total` is their weight, and `count` the number of their time steps.

    Attributes:
        steps: The weighted number of time steps, over all shards.
        pseudo_count: For a sample: added to the count of every transition, as the rest of the data may hold it.
        any_first: The rows are cut from the midst of longer sequences, so a fixed `initial` does not hold for them.
        connected: No move of the chain is impossible, as in a run from one of the search's starts. The scaled
            recursion then cannot lose a path to underflow, so the one in logarithms is not compiled.
    """

    steps: Any = None
    pseudo_count: Any = None
    any_first: bool = static(default=False)
    connected: bool = static(default=False)

    @property
    def effective_size(self) -> Array:
        return jnp.maximum(self.steps, self.count)

    @property
    def length(self) -> int:
        return jax.tree.leaves(self.tiles.x)[0].shape[1]


class Length(Node):
    """The length of the sequences to draw, which must be known before compiling."""

    steps: int = static()


def length_of(x: Tree) -> int:
    return jax.tree.leaves(x)[0].shape[1]


def flatten(x: Tree) -> Tree:
    """(n * t, ...) from (n, t, ...)."""
    return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:]), x)


def unflatten(x: Tree, n: int, length: int) -> Tree:
    """The inverse of `flatten`."""
    return jax.tree.map(lambda leaf: leaf.reshape(n, length, *leaf.shape[1:]), x)


def present(data: Data) -> Array:
    """(n, t) which steps are real."""
    return jnp.arange(length_of(data.x)) < data.lengths[:, None]


def for_each_step(given: Tree, n: int, steps: int) -> Tree:
    """What a forecast is given, with the leading axes (n, steps). Without the first, it serves all sequences."""

    def spread(leaf: Array) -> Array:
        if leaf.shape[:2] == (n, steps):
            return leaf
        if leaf.shape[:1] not in ((), (steps,)):
            raise ValueError(
                f"given must have shape (n, steps, ...) = ({n}, {steps}, ...) or (steps, ...), not {leaf.shape}."
            )
        return jnp.broadcast_to(leaf, (n, steps, *leaf.shape[1:]))

    return jax.tree.map(spread, given)


def stack_listed(family: Family, data: Any) -> Any:
    """A list of sequences as padded `Data`. Nested lists of numbers, and anything else, stay as they are."""
    if not isinstance(data, list) or not data:
        return data
    first = data[0]
    if isinstance(first, Data):
        return stacked([part.replace(x=family.read(part.x)) for part in data])
    has_parts = isinstance(first, Mapping) or (isinstance(first, tuple) and np.ndim(first[0]) > 0)
    if not (has_parts or hasattr(first, "columns") or len({np.shape(part)[:1] for part in data}) > 1):
        if isinstance(first, list | tuple) or np.ndim(first) != 1:
            return data
        if isinstance(first, np.ndarray | Array) and len(data) > len(first):
            raise ValueError(
                f"A list of {len(data)} arrays of length {len(first)} could be that many sequences, or the steps "
                "of one. Pass jaxem.pad(arrays) for the former, or np.stack(arrays) for the latter."
            )
    return stacked([family.read(part) for part in data])


def observe(family: Family, k: int, data: Data, dtype: Any, gate: Gate | None = None) -> Data:
    """`Data` with x (n, t, ...), int32 lengths, and padded steps that copy the first step."""
    if data.gate is not None and gate is None:
        raise ValueError("The data have gate inputs, but the HMM has no gate. Give it gate=jaxem.LinearGate().")
    if data.gate is None and gate is not None:
        raise ValueError(f"{type(gate).__name__} has no inputs. Pass jaxem.Data(x, gate=inputs).")
    if isinstance(steps := data.lengths, Steps):
        whole = observe(family, k, _whole_rows(_with_history(family, data, dtype)), dtype, gate)
        return whole.replace(lengths=steps.replace(weights=steps.weights.astype(dtype)))
    num_rows(Data(data.x))
    if not _is_batch(data):
        data = _as_batch(data)
    shapes = {leaf.shape[:2] for leaf in jax.tree.leaves(data.x)}
    if len(shapes) > 1 or len(shape := next(iter(shapes))) < 2:
        raise ValueError(f"Every part of x must begin with the same axes (sequences, steps), but they are {shapes}.")
    n, length = shape
    if 0 in shape:
        raise ValueError(f"The data are empty: they have {n} sequences of {length} steps.")
    if data.weights is not None and data.weights.shape == shape and data.lengths is None:
        data = _from_step_weights(data)
    if wrong := [leaf.shape for leaf in jax.tree.leaves(data.gate) if leaf.shape[:2] != shape]:
        raise ValueError(f"gate must begin with the axes of x, (sequences, steps) = {shape}, but has shape {wrong[0]}.")
    num_rows(data)
    if data.labels is not None and data.labels.shape not in (shape, (*shape, k)):
        raise ValueError(f"labels must have shape (n, t) = {shape} or (n, t, {k}), but have {data.labels.shape}.")
    data = data.replace(lengths=jnp.full(n, length, jnp.int32)) if data.lengths is None else _fill_padding(data)
    data = _with_history(family, data, dtype)
    known = None if data.labels is None else data.labels.astype(dtype)
    x, inputs = family.observe(flatten(data.x), dtype), gate and gate.observe(flatten(data.gate), dtype)
    return data.replace(x=unflatten(x, n, length), labels=known, gate=unflatten(inputs, n, length))


def _with_history(family: Any, data: Data, dtype: Any) -> Data:
    """The steps with the earlier ones that their emissions depend on, so that they can be laid out in any order."""
    return data.replace(x=family.with_history(data.x, steps_of(data).position, dtype)) if family.history else data


def _whole_rows(data: Data) -> Data:
    """Packed rows as sequences of full length. Their padding holds valid steps."""
    n, length = data.lengths.position.shape
    return data.replace(lengths=jnp.full(n, length, jnp.int32))


def padded(data: Data, slack: Slack, packs: bool = False) -> Padded:
    """Concrete sequences, with their number and their length padded to one of a few sizes each.

    If the model `packs`, very unequal ones are laid end to end instead.
    """
    num_rows(Data(data.x))
    data = data if _is_batch(data) else _as_batch(data)
    shapes = {leaf.shape[:2] for leaf in jax.tree.leaves((data.x, data.labels, data.gate))}
    if len(shapes) > 1 or len(shape := shapes.pop()) < 2 or 0 in shape:
        return Padded(data)
    (n, length), by_step = shape, data.weights is not None and data.weights.shape == shape and data.lengths is None
    if data.lengths is not None and not np.all(np.asarray(data.lengths) <= length):
        return Padded(data)
    if packs and (tight := packed(_from_step_weights(data) if by_step else data, shape, slack)):
        return tight
    if not by_step:
        weights = np.ones(n, np.float32) if data.weights is None else data.weights
        data = data.replace(weights=weights, lengths=np.full(n, length) if data.lengths is None else data.lengths)
    # Every padded step costs its time, so large data get many sizes to choose from.
    steps = 1 if n * length <= _SMALL else 8
    added = round_up(n, steps) - n, round_up(max(length, _SHORTEST), steps) - length
    if slack is Slack.STEPS:
        return Padded(jax.tree.map(lambda leaf: resized(leaf, (0, added[1])), data))
    return Padded(jax.tree.map(lambda leaf: resized(leaf, added), data), shape, added)


def faults(family: Family, active: Array, data: Data, gate: Gate | None = None) -> Faults:
    """The bad sequences of data that `observe` returned."""
    data = _whole_rows(data) if isinstance(data.lengths, Steps) else data
    n, length = len(data.lengths), length_of(data.x)
    by_step = family.faults(flatten(data.x)) | ({} if gate is None else gate.faults(flatten(data.gate)))
    if data.labels is not None:
        by_step |= labels.faults(flatten(data.labels), active)
    found = {
        f"has a length that is not a whole number from 1 to {length}, or step weights that are not one number "
        "followed by zeros": (data.lengths < 1) | (data.lengths > length)
    }
    for cause, mask in by_step.items():
        mask = mask.reshape(n, length)
        if is_concrete((mask, data.weights)):
            counted = np.asarray(mask) & (True if data.weights is None else np.asarray(data.weights != 0)[:, None])
            cause = f"(a sequence), at step {counted.argmax() % length}, {cause}"
        found[cause] = mask.any(1)
    return found


def _is_batch(data: Data) -> bool:
    """Whether x is many sequences. Lengths tell an (n, t) batch from one (t, d) sequence."""

    def has_three_axes(x: Tree) -> bool:
        if isinstance(x, Mapping):
            return any(map(has_three_axes, x.values()))
        return has_three_axes(x[0]) if isinstance(x, tuple) else jax.tree.leaves(x)[0].ndim >= 3

    leaves = jax.tree.leaves(data.x)
    if all(leaf.ndim >= 2 for leaf in leaves):
        by_lengths = data.lengths is not None and data.lengths.shape == leaves[0].shape[:1]
        if by_lengths or (data.weights is not None and data.weights.shape == leaves[0].shape[:2]):
            return True
    return has_three_axes(data.x)


def _as_batch(data: Data) -> Data:
    if data.lengths is not None and data.lengths.size != 1:
        raise ValueError(
            f"x is one sequence, but there are {data.lengths.size} lengths. Sequences go on a first axis, (n, t, d), "
            "and not end to end: pass a list of them, or jaxem.pad(sequences)."
        )
    batch = jax.tree.map(lambda leaf: leaf[None], data)
    return batch.replace(
        **{name: v.reshape(1) for name in ("weights", "lengths") if (v := vars(data)[name]) is not None and v.size == 1}
    )


def _from_step_weights(data: Data) -> Data:
    """Read the weights that `pad` makes: the sequence's weight at each real step, then zeros."""
    xp = array_module(data.weights)
    each = xp.asarray(data.weights)
    weights, lengths = each[:, 0], xp.sum(each != 0, 1)
    regular = xp.all(each == xp.where(xp.arange(each.shape[1]) < lengths[:, None], weights[:, None], 0), 1)
    return data.replace(weights=xp.where(regular, weights, 1), lengths=xp.where(regular, lengths, 0))


def _fill_padding(data: Data) -> Data:
    if data.lengths.ndim != 1:
        raise ValueError(f"lengths must have shape (n,), but have shape {data.lengths.shape}.")
    whole = data.lengths.astype(jnp.int32)
    data = data.replace(lengths=jnp.where(whole.astype(data.lengths.dtype) == data.lengths, whole, 0))
    real = present(data)

    def fill(leaf: Array) -> Array:
        return jnp.where(jnp.expand_dims(real, range(2, leaf.ndim)), leaf, leaf[:, :1])

    x, labels, gate = jax.tree.map(fill, (data.x, data.labels, data.gate))
    return data.replace(x=x, labels=labels, gate=gate)
