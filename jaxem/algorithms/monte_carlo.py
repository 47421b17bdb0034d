"""Monte Carlo EM (Wei and Tanner, 1990), for a model whose E-step draws."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxem.numerics.control import compiled
from jaxem.numerics.pytree import Node, Tree, subtract
from jaxem.protocols.algorithm import Algorithm, State
from jaxem.protocols.model import Model, Prepared

_FIRST_WINDOW = 16  # steps


class _Memory(Node):
    """What one step leaves to the next.

    Attributes:
        inner: The memory of the algorithm within.
        net, squares: For each entry of the parameters, the sum of its changes in this window, and of their squares.
        end: The step at which this window ends.
        settled: The verdict on the last whole window.
    """

    inner: Tree
    key: Array
    count: Array
    net: Array
    squares: Array
    end: Array
    settled: Array


class MonteCarlo(Algorithm):
    """`algorithm`, with fresh draws at each step. `fit` wraps it so for a model that draws.

    The parameters never stand still. The run has converged when they have stopped drifting: over a window of
    steps, no entry got further from where it began than a random walk with the same steps would. The windows grow
    with the run, so that a slow drift shows.
    """

    algorithm: Algorithm

    monotone = False
    fluctuates = True
    draws = True

    def init(self, model: Model, params: Tree, rows: Prepared, *, key: Array | None = None) -> State:
        assert key is not None
        first, later = jax.random.split(key)
        state = self.algorithm.init(model, params, rows, key=first)
        zeros = jnp.zeros_like(ravel_pytree(state.params)[0])
        memory = _Memory(state.memory, later, jnp.int32(0), zeros, zeros, jnp.int32(_FIRST_WINDOW), jnp.array(False))
        return state.replace(memory=memory)

    @compiled()
    def step(self, model: Model, state: State, rows: Any) -> State:
        memory = state.memory
        rows = rows.replace(key=jax.random.fold_in(memory.key, memory.count))
        new = self.algorithm.step(model, state.replace(memory=memory.inner), rows)

        change = ravel_pytree(subtract(new.params, state.params))[0]
        count, net, squares = memory.count + 1, memory.net + change, memory.squares + change**2
        ends = count == memory.end
        # The first window is never judged: one long step from the start would pass for noise.
        settled = jnp.where(ends, (count > _FIRST_WINDOW) & jnp.all(net**2 <= squares / 2), memory.settled)
        net, squares = jnp.where(ends, 0, net), jnp.where(ends, 0, squares)
        end = jnp.where(ends, count + jnp.maximum(count // 2, _FIRST_WINDOW), memory.end)
        unknown = jnp.full_like(new.gain, jnp.inf)  # noise says nothing of what is left to gain
        return new.replace(
            gain=unknown,
            remaining=jnp.where(settled, 0, unknown),
            memory=_Memory(new.memory, memory.key, count, net, squares, end, settled),
        )

    def fixed_point(self, model: Model, params: Tree, rows: Prepared) -> Tree:
        return self.algorithm.fixed_point(model, params, rows)
