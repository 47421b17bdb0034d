"""Recursions over time that advance all chunks of the sequences at once, and their derivatives.

The inputs of a recursion are arrays over the time steps of a `Layout`, or arrays with a last axis of length 1, which
all steps share. Its step must forget the carry wherever a sequence begins, and that includes each step of padding.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.models.hmm.layout import Layout, is_shared
from jaxem.numerics.control import any_lane
from jaxem.numerics.pytree import Tree, epsilon

Step = Callable[[Array, Tree], Array]
"""From a (k, lanes) carry and the inputs of one time step, the next carry."""

_STRETCH = 32  # steps between the checks of whether a repeated chunk has met its earlier course


def map_blocks(function: Callable[..., Tree], *inputs: Tree, at_once: bool = False) -> Tree:
    """`function` of each block of the inputs: one by one, which holds little memory even for derivatives, or `at_once`.

    XLA vectorises light work badly once it is fused with a loop's reads and writes.
    """

    def visit(own: Tree) -> Tree:
        return function(*jax.tree.map(lambda whole, part: whole if part is None else part, inputs, own))

    blocks = jax.tree.map(lambda leaf: None if is_shared(leaf) else leaf, inputs)
    return jax.vmap(visit)(blocks) if at_once else lax.map(jax.checkpoint(visit, prevent_cse=False), blocks)


def scan(step: Step, guess: Array, inputs: Tree, layout: Layout, *, slack: Any, reverse: bool = False) -> Array:
    """(blocks, k, t) the carry that enters each time step.

    Each chunk starts from the `guess`. It is then repeated from where its neighbour ended, until it meets its earlier
    course to within the rounding error of a number that is `slack` larger. A chain forgets its past, so that is
    usually soon. At worst each repeat settles one chunk.
    """
    steps, shift = jnp.int32(layout.steps), -layout.sequences if reverse else layout.sequences

    def place(count: Array) -> Array:
        return steps - 1 - count if reverse else count

    def visit(count: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (carry, carries), at = state, place(count)
        return step(carry, layout.read(inputs, at)), layout.write(carries, at, carry)

    def stretch(loop: Tree) -> Tree:
        state, done, _ = loop
        begin = lax.rem(done, steps)
        end = jnp.minimum(begin + _STRETCH, steps)
        carry, carries = lax.fori_loop(begin, end, visit, state)
        carry = jnp.where(end == steps, jnp.roll(carry, shift, 1), carry)
        gap = jnp.abs(carry - layout.read(carries, place(lax.rem(end, steps))))
        moved, done = any_lane(jnp.any(gap > 64 * epsilon(carry) * (jnp.abs(carry) + slack))), done + end - begin
        return (carry, carries), done, (moved | (done < steps)) & (done <= layout.chunks * steps)

    state = guess, jnp.zeros_like(guess, shape=(layout.blocks, len(guess), layout.block_steps * layout.lanes))
    if layout.chunks == 1:
        return lax.fori_loop(jnp.int32(0), steps, visit, state)[1]
    counters = jnp.zeros_like(guess, jnp.int32, shape=()), jnp.ones_like(guess, bool, shape=())
    return lax.while_loop(lambda loop: any_lane(loop[2]), stretch, (state, *counters))[0][1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def differentiable_scan(step: Step, layout: Layout, reverse: bool, guess: Array, inputs: Tree) -> Array:
    """`scan` for carries of about size 1, such as log probabilities. The `step` must close over nothing."""
    return scan(step, guess, inputs, layout, slack=1, reverse=reverse)


@differentiable_scan.defjvp
def _scan_jvp(step: Step, layout: Layout, reverse: bool, primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    """The changes of the carries follow a linear recursion, and so does its transpose. Both run in chunks too."""
    carries, inputs = differentiable_scan(step, layout, reverse, *primals), primals[1]

    def push(change: Array, carry: Array, inputs: Tree) -> Array:
        return jax.jvp(lambda carry: step(carry, inputs), (carry,), (change,))[1]

    def pull(change: Array, carry: Array, inputs: Tree) -> Array:
        return jax.vjp(lambda carry: step(carry, inputs), carry)[1](change)[0]

    def linear_scan(advance: Callable[..., Array], sources: Array, reverse: bool) -> Array:
        guess, slack = jnp.zeros_like(sources, shape=primals[0].shape), jnp.abs(sources).mean()
        each = sources, carries, inputs
        return scan(lambda change, own: advance(change, *own), guess, each, layout, slack=slack, reverse=reverse)

    def residual(changes: Array) -> Array:
        return changes - layout.shift(map_blocks(push, changes, carries, inputs), reverse)

    def solve(_: Any, sources: Array) -> Array:
        return sources + linear_scan(lambda change, source, *at: push(change + source, *at), sources, reverse)

    def solve_transposed(_: Any, sources: Array) -> Array:
        entering = linear_scan(lambda change, source, *at: source + pull(change, *at), sources, not reverse)
        return layout.shift(entering, reverse)

    direct = jax.jvp(lambda inputs: map_blocks(step, carries, inputs), (inputs,), (tangents[1],))[1]
    return carries, lax.custom_linear_solve(residual, layout.shift(direct, reverse), solve, solve_transposed)
