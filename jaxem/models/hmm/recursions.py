"""The forward-backward and Viterbi recursions (Rabiner, 1989), with lanes on the last axis.

There are two forms of forward-backward. The one in logarithms is right for every input, and takes one step
at a time. The scaled one multiplies probabilities and runs the chunks of a long sequence side by side. It
measures what underflow could have cost it, and gives way to the other when that is more than rounding.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.rows import compensated_add
from jaxem.models.hmm.layout import Layout
from jaxem.numerics.control import any_lane
from jaxem.numerics.pytree import Node, Tree, epsilon
from jaxem.numerics.simplex import arg_max, softmax

IMPOSSIBLE = -1e30
"""Stands for log 0, whose differences and derivatives would be NaN."""

_WARM_UP = 48  # steps in which a chain usually forgets where it began


class Trellis(Node):
    """The factors of p(x, z) along a tile's sequences. None is under `IMPOSSIBLE`.

    Attributes:
        initial: (k,) logs.
        transition: (k, k) logs.
        emission: (blocks, k, t) logs, less their largest at each step; 0 past the end of a sequence.
        onward: (blocks, t) the weight of the move from each step to the next.
    """

    initial: Array
    transition: Array
    emission: Array
    onward: Array


class Smoothed(Node):
    """What forward-backward finds.

    Attributes:
        marginals: (blocks, k, t) p(z_t | x).
        moves: (k, k) the weighted expected number of each transition.
        evidence: (blocks, t) log p(x_t | earlier x), less what was taken off the emissions.
        filtered: (blocks, k, t) log p(z_t | x up to t), up to a constant for each step.
    """

    marginals: Array
    moves: Array
    evidence: Array
    filtered: Array


def look_back(filtered: Array, transition: Array) -> tuple[Array, Array]:
    """(k, k, ...) p(z_t | z_t+1, x up to t) and (k, ...) log p(z_t+1 | x up to t), from (k, ...) `filtered`."""
    return softmax(filtered[:, None] + jnp.expand_dims(transition, range(2, filtered.ndim + 1)))


def smooth_in_logs(trellis: Trellis, layout: Layout) -> Smoothed:
    """Forward in logarithms; backward in posterior probabilities, which no outlier can swamp."""
    emission, onward = layout.join(trellis.emission), layout.join(trellis.onward)

    def forward(predicted: Array, emission: Array) -> tuple[Array, Tree]:
        joint = predicted + emission
        peak = lax.stop_gradient(joint.max(0))
        filtered = joint - peak
        total = jnp.log(jnp.exp(filtered).sum(0))
        return look_back(filtered, trellis.transition)[1] - total, (filtered, peak + total)

    def backward(carry: Tree, step: tuple[Array, Array]) -> tuple[Tree, Array]:
        (later, moves), (filtered, onward) = carry, step
        pairs = look_back(filtered, trellis.transition)[0] * later
        marginals = pairs.sum(1)
        marginals /= marginals.sum(0)
        return (marginals, compensated_add(moves[0], moves[1], jnp.sum(pairs * onward, -1))), marginals

    first = trellis.initial[:, None] + jnp.zeros_like(emission[0])
    beyond, (filtered, evidence) = lax.scan(forward, first, emission)
    zeros = jnp.zeros_like(emission, shape=trellis.transition.shape)
    last = (jnp.exp(beyond), (zeros, zeros))
    (_, (moves, _)), marginals = lax.scan(backward, last, (filtered, onward), reverse=True)
    return Smoothed(layout.split(marginals), moves, layout.split(evidence), layout.split(filtered))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def smooth(trellis: Trellis, layout: Layout) -> Smoothed:
    """The same as `smooth_in_logs`, by the scaled form wherever that is accurate."""
    scaled, accurate = _smooth_scaled(trellis, layout)
    return lax.cond(any_lane(~accurate), lambda: smooth_in_logs(trellis, layout), lambda: scaled)


@smooth.defjvp
def _differentiate_in_logs(layout: Layout, primals: tuple[Trellis], tangents: tuple[Trellis]) -> Tree:
    return jax.jvp(lambda trellis: smooth_in_logs(trellis, layout), primals, tangents)


def _smooth_scaled(trellis: Trellis, layout: Layout) -> tuple[Smoothed, Array]:
    """Forward-backward in probabilities, and whether it is accurate.

    Each state gains a tiny `floor` at every step, which is more than underflow takes. So no path is lost, and
    the posterior mass of the paths that pass through a floor bounds the error.
    """
    transition = jnp.exp(trellis.transition)
    k, floor = len(transition), 1e5 * float(jnp.finfo(transition.dtype).tiny)

    def forward(predicted: Array, emission: Array) -> tuple[Array, Array]:
        past = predicted * jnp.exp(emission) + floor
        return transition.T @ (past * (1 / past.sum(0))), past

    def backward(future: Array, emission: Array) -> tuple[Array, Array]:
        return transition @ (future * (1 / future.sum(0))) * jnp.exp(emission) + floor, future

    def combine(block: tuple[Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        """Up to factors, `past` is p(z_t, x up to t) and `future` is p(x after t | z_t+1)."""
        past, future, onward = block
        evidence = jnp.log(past.sum(0))
        past = jnp.where(past > 2 * floor, past, 0)
        both = past * (transition @ future)
        scale = 1 / both.sum(0)
        moves = (past * (onward * scale)) @ future.T
        return both * scale, moves, evidence, scale.sum()

    ones = jnp.ones_like(trellis.emission, shape=(k, layout.lanes))
    past = _scan_chunks(forward, jnp.exp(trellis.initial), ones / k, trellis.emission, layout, reverse=False)
    future = _scan_chunks(backward, ones[:, 0], ones, trellis.emission, layout, reverse=True)
    marginals, moves, evidence, scale = lax.map(combine, (past, future, trellis.onward))
    smoothed = Smoothed(marginals, transition * moves.sum(0), evidence, jnp.log(past))
    return smoothed, 4 * k * floor * scale.sum() < epsilon(transition)


def _scan_chunks(
    step: Callable[[Array, Array], tuple[Array, Array]],
    first: Array,
    guess: Array,
    inputs: Array,
    layout: Layout,
    reverse: bool,
) -> Array:
    """The outputs of `lax.scan` along whole sequences, from the (k,) carry `first`.

    All chunks run at once from a guess, and again from where their neighbours ended until that changes nothing.
    A chain forgets its past, so a short warm-up and one sweep usually do. At worst a sweep settles one chunk.
    """
    n, steps = layout.sequences, layout.steps
    first = first[:, None] + jnp.zeros_like(guess[:, :n])

    def visit(count: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        at = steps - 1 - count if reverse else count
        carry, output = step(state[0], layout.read(inputs, at))
        return carry, layout.write(state[1], at, output)

    if layout.chunks == 1:
        return lax.fori_loop(jnp.int32(0), jnp.int32(steps), visit, (first, jnp.zeros_like(inputs)))[1]

    def sweep(state: Tree) -> Tree:
        starts, outputs, count, _ = state
        begin = jnp.where(count == 0, jnp.int32(steps - _WARM_UP), 0)
        ends, outputs = lax.fori_loop(begin, jnp.int32(steps), visit, (starts, outputs))
        new = jnp.concatenate([ends[:, n:], first] if reverse else [first, ends[:, :-n]], 1)
        moved = jnp.any(jnp.abs(new - starts) > 64 * epsilon(new) * new + 1e3 * jnp.finfo(new.dtype).tiny)
        return new, outputs, count + 1, any_lane(moved) | (count == 0)

    state = (guess, jnp.zeros_like(inputs), jnp.int32(0), jnp.ones_like(guess, bool, shape=()))
    return lax.while_loop(lambda state: any_lane(state[3]) & (state[2] <= layout.chunks), sweep, state)[1]


def viterbi(trellis: Trellis, layout: Layout, lengths: Array) -> Array:
    """(length, sequences) the most probable paths, with -1 past their ends."""
    emission = layout.join(trellis.emission)
    has_next = jnp.arange(1, layout.length + 1)[:, None] < lengths

    def forward(best: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        emission, has_next = step
        best = best + emission
        scores = (best - best.max(0))[:, None] + jnp.where(has_next, trellis.transition[:, :, None], 0)
        return scores.max(0), arg_max(scores)

    def backward(later: Array, sources: Array) -> tuple[Array, Array]:
        state = jnp.sum(jnp.where(jnp.arange(len(sources))[:, None] == later, sources, 0), 0, dtype=jnp.int32)
        return state, state

    sources = lax.scan(forward, trellis.initial[:, None] + jnp.zeros_like(emission[0]), (emission, has_next))[1]
    path = lax.scan(backward, jnp.zeros_like(sources[0, 0]), sources, reverse=True)[1]
    return jnp.where(jnp.arange(layout.length)[:, None] < lengths, path, -1)
