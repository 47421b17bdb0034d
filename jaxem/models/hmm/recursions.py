"""The forward-backward and Viterbi recursions (Rabiner, 1989), with lanes on the last axis.

There are two forms of forward-backward. The one in logarithms is right for every input, and gives the derivatives.
The scaled one multiplies probabilities, which is several times as fast. It measures what underflow could have cost
it, and gives way to the other when that is more than rounding.
"""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.models.hmm.chunks import differentiable_scan, map_blocks, scan
from jaxem.models.hmm.layout import Layout, is_shared, lanes_for_logs
from jaxem.numerics.control import any_lane
from jaxem.numerics.linalg import sum_rows
from jaxem.numerics.pytree import Node, Tree, epsilon
from jaxem.numerics.simplex import arg_max, softmax

IMPOSSIBLE = -1e30
"""Stands for log 0, whose differences and derivatives would be NaN."""

_FEW_STATES = 4  # up to here a step is written out, and fuses into one kernel


class Trellis(Node):
    """The factors of p(x, z) along a tile's sequences, as logs. None is under `IMPOSSIBLE`.

    Attributes:
        table: (blocks, k + 1, k, t) the probabilities of each step's state: if a sequence begins there, and then
            after each state. (k + 1, k, 1) if they are the same at all steps.
        emission: (blocks, k, t), less their largest at each step; 0 in padding.
        begins: (blocks, t) where a sequence begins. A step of padding counts as a sequence of its own.
        weights: (blocks, t) how each step counts.
    """

    table: Array
    emission: Array
    begins: Array
    weights: Array


class Smoothed(Node):
    """What forward-backward finds.

    Attributes:
        marginals: (blocks, k, t) p(z_t | x).
        counts: The weighted expected counts of the entries of the table, in its shape.
        evidence: (blocks, t) log p(x_t | earlier x), less what was taken off the emissions.
        before: (blocks, k, t) log p(z_t−1 | x before t), up to a constant for each step.
    """

    marginals: Array
    counts: Array
    evidence: Array
    before: Array


def look_back(before: Array, table: Array) -> tuple[Array, Array]:
    """(k, k, t) p(z_t−1 | z_t, x before t) and (k, t) log p(z_t | x before t), if no sequence begins at t."""
    return softmax(before[:, None] + table[1:])


def step_counts(marginals: Array, pairs: Array, begins: Array, weights: Array) -> Array:
    """(k + 1, k, t) each step's weighted counts, from its (k, t) q(z_t) and (k, k, t) q(z_t−1, z_t)."""
    return jnp.concatenate([jnp.where(begins, marginals, 0)[None], jnp.where(begins, 0, pairs)]) * weights


# In logarithms.


def _filter_step(before: Array, step: Trellis) -> tuple[Array, Array]:
    """log p(z_t | x up to t), and the evidence."""
    joint = jnp.where(step.begins, step.table[0], look_back(before, step.table)[1]) + step.emission
    peak = lax.stop_gradient(joint.max(0))
    total = jnp.log(jnp.exp(joint - peak).sum(0))
    return joint - peak - total, peak + total


def _forward_in_logs(before: Array, step: Trellis) -> Array:
    return _filter_step(before, step)[0]


def _backward_in_logs(marginals: Array, step: tuple[Array, Trellis]) -> Array:
    """In posterior probabilities, which no outlier can swamp."""
    before, trellis = step
    earlier = jnp.where(trellis.begins, jnp.exp(before), jnp.sum(look_back(before, trellis.table)[0] * marginals, 1))
    return earlier / earlier.sum(0)


def _ones(trellis: Trellis, layout: Layout) -> Array:
    return jnp.ones_like(trellis.emission, shape=(trellis.emission.shape[1], layout.lanes))


def filter_in_logs(trellis: Trellis, layout: Layout) -> Array:
    """(blocks, k, t) log p(z_t | x up to t)."""
    before = differentiable_scan(_forward_in_logs, layout, False, 0 * _ones(trellis, layout), trellis)
    return layout.shift(before, reverse=True)


def _backward_log_marginals(log_marginals: Array, step: tuple[Array, Trellis]) -> Array:
    before, trellis = step
    pairs = jax.nn.log_softmax(before[:, None] + trellis.table[1:], 0) + log_marginals
    return jax.nn.log_softmax(jnp.where(trellis.begins, before, jax.nn.logsumexp(pairs, 1)), 0)


def log_marginals(trellis: Trellis, layout: Layout) -> Array:
    """(blocks, k, t) log p(z_t | x), also where the probability itself would underflow."""
    guess = 0 * _ones(trellis, layout)
    before = differentiable_scan(_forward_in_logs, layout, False, guess, trellis)
    return differentiable_scan(_backward_log_marginals, layout, True, guess, (before, trellis))


def smooth_in_logs(trellis: Trellis, layout: Layout) -> Smoothed:
    k = trellis.emission.shape[1]
    own = Layout.of(layout.sequences, layout.length, layout.block_steps * layout.lanes, lanes_for_logs(k))
    if own.chunks < layout.chunks:

        def moved(tree: Tree, old: Layout, new: Layout) -> Tree:
            """Padding begins a sequence, and has no weight."""
            return jax.tree.map(lambda a: a if is_shared(a) else new.split(old.join(a), a.dtype == bool), tree)

        return moved(smooth_in_logs(moved(trellis, layout, own), own), own, layout)

    def count(before: Array, marginals: Array, step: Trellis) -> Array:
        counts = step_counts(marginals, look_back(before, step.table)[0] * marginals, step.begins, step.weights)
        return counts.sum(-1, keepdims=True) if is_shared(trellis.table) else counts

    ones = _ones(trellis, layout)
    before = differentiable_scan(_forward_in_logs, layout, False, 0 * ones, trellis)
    marginals = differentiable_scan(_backward_in_logs, layout, True, ones / k, (before, trellis))
    counts = map_blocks(count, before, marginals, trellis)
    # Apart from the counts, so that a likelihood and its derivatives need no backward recursion.
    evidence = map_blocks(lambda *block: _filter_step(*block)[1], before, trellis)
    return Smoothed(marginals, counts.sum(0) if is_shared(trellis.table) else counts, evidence, before)


# In probabilities.


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def smooth(trellis: Trellis, layout: Layout, checked: bool) -> Smoothed:
    """The same as `smooth_in_logs`, by the scaled form. If `checked`, only where that is accurate."""
    scaled, accurate = smooth_scaled(trellis, layout)
    if not checked:
        return scaled
    return lax.cond(any_lane(~accurate), lambda: smooth_in_logs(trellis, layout), lambda: scaled)


@smooth.defjvp
def _differentiate_in_logs(layout: Layout, checked: bool, primals: tuple[Trellis], tangents: tuple[Trellis]) -> Tree:
    return jax.jvp(lambda trellis: smooth_in_logs(trellis, layout), primals, tangents)


def _total(values: Array) -> Array:
    """The sum over the first axis."""
    return functools.reduce(operator.add, values) if len(values) <= _FEW_STATES else values.sum(0)


def largest(values: Array) -> Array:
    """The maximum over the first axis."""
    return functools.reduce(jnp.maximum, values) if len(values) <= _FEW_STATES else values.max(0)


def _times(matrix: Array, vectors: Array) -> Array:
    """(k, t) products of a (k, k, t or 1) matrix with (k, t) vectors."""
    if is_shared(matrix) and len(vectors) > _FEW_STATES:
        return matrix[..., 0] @ vectors
    return _total(matrix.swapaxes(0, 1) * vectors[:, None])


def smooth_scaled(trellis: Trellis, layout: Layout) -> tuple[Smoothed, Array]:
    """Forward-backward in probabilities, and whether it is accurate.

    Each state gains a tiny `floor` at every step, which is more than underflow takes. So no path is lost, and
    the posterior mass of the paths that pass through a floor bounds the error.
    """
    trellis = trellis.replace(table=jnp.exp(trellis.table), emission=jnp.exp(trellis.emission))
    ones, shared = _ones(trellis, layout), is_shared(trellis.table)
    k, floor = len(ones), 1e5 * float(jnp.finfo(ones.dtype).tiny)

    def predict(before: Array, step: Trellis) -> Array:
        return jnp.where(step.begins, step.table[0], _times(step.table[1:].swapaxes(0, 1), before))

    def forward(past: Array, step: Trellis) -> Array:
        return predict(past * (1 / _total(past)), step) * step.emission + floor

    def backward(future: Array, step: Trellis) -> Array:
        future = future * step.emission + floor
        return jnp.where(step.begins, 1, _times(step.table[1:], future * (1 / _total(future))))

    def combine(past: Array, future: Array, step: Trellis) -> tuple[Array, Array, Array, Array]:
        """Up to factors, `past` is p(z_t−1, x before t) and `future` is p(x after t | z_t)."""
        before = jnp.where(past > 2 * floor, past, 0) * (1 / _total(past))
        present = predict(before, step) * step.emission
        scale = 1 / _total(present * future)
        first, moving = jnp.where(step.begins, step.weights, 0), before * jnp.where(step.begins, 0, step.weights)
        targets = future * scale * step.emission
        if shared:
            moves = sum_rows(moving[:, None] * targets) if k == 2 else moving @ targets.T  # too thin for a product
            counts = jnp.concatenate([(targets @ first)[None], moves])[..., None]
        else:
            counts = jnp.concatenate([first[None], moving])[:, None] * targets
        return counts, present * future * scale, jnp.log(_total(present)), scale.sum()

    past = scan(forward, ones, trellis, layout, slack=floor)
    future = scan(backward, ones, trellis, layout, slack=floor, reverse=True)
    counts, marginals, evidence, scale = map_blocks(combine, past, future, trellis, at_once=k <= _FEW_STATES)
    counts = trellis.table * (counts.sum(0) if shared else counts)
    return Smoothed(marginals, counts, evidence, jnp.log(past)), 4 * k * floor * scale.sum() < epsilon(ones)


def viterbi(trellis: Trellis, layout: Layout) -> Array:
    """(blocks, t) the most probable paths."""
    trellis = lax.stop_gradient(trellis)
    ones = _ones(trellis, layout)

    def forward(best: Array, step: Trellis) -> Array:
        best = jnp.where(step.begins, step.table[0], jnp.max(best[:, None] + step.table[1:], 0)) + step.emission
        return best - best.max(0)

    def backward(state: Array, step: tuple[Array, Trellis]) -> Array:
        best, trellis = step
        moves = jnp.sum(jnp.where(jnp.arange(len(best))[:, None] == state, trellis.table[1:], 0), 1)
        return arg_max(best + jnp.where(trellis.begins, 0, moves))[None].astype(state.dtype)

    best = scan(forward, 0 * ones, trellis, layout, slack=1)
    return scan(backward, 0 * ones[:1], (best, trellis), layout, slack=0, reverse=True)[:, 0].astype(jnp.int32)
