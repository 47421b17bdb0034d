"""Stepwise EM on minibatches (Cappé and Moulines, 2009; Liang and Klein, 2009)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.algorithms.blocks import deal, require_statistics
from jaxem.data.rows import Rows
from jaxem.numerics.checks import positive_integer
from jaxem.numerics.control import compiled, when
from jaxem.numerics.pytree import Node, Tree, static, tree_where, zeros_like
from jaxem.protocols.algorithm import Algorithm, State, after_em_steps
from jaxem.protocols.model import Statistics, Update


def _power_decay(count: Array) -> Array:
    return (count + 2.0) ** -0.6


class Window(Node):
    """The recent batches, as a sum of statistics in which the older ones have faded.

    Attributes:
        update: The last M-step. Its `params` are the current ones.
        anchor: What `stats` are centred on.
        size, rows: How many batches, and rows, the sum is worth.
        age: Batches since the anchor was set.
        count: Batches in all, which the schedule reads.
        full: Whether the sum was enough for an M-step, and so may fade.
        brake: A factor on the schedule's rate.
    """

    update: Update
    anchor: Tree
    stats: Statistics
    size: Array
    rows: Array
    age: Array
    count: Array
    full: Array
    brake: Array

    def emptied(self) -> "Window":
        """A window that holds no batch, anchored at the current parameters."""
        stats, size, rows, age, full = zeros_like((self.stats, self.size, self.rows, self.age, self.full))
        return self.replace(anchor=self.update.params, stats=stats, size=size, rows=rows, age=age, full=full)


class Online(Algorithm):
    """After each minibatch, s ← (1 − γ) s + γ s(batch), and an M-step from s. A step is one epoch.

    The batches are dealt anew in each epoch, so the order of the rows does not matter. An M-step waits until s
    holds enough rows of every component. Each epoch that fails to lower F halves γ, until s spans all the
    rows and the run ends as plain EM, at the exact maximum.

    Attributes:
        batch_size: Rows in a batch, on each shard.
        schedule: An optax schedule from the number of batches so far to γ in (0, 1]. By default (t + 2) ** -0.6.
    """

    batch_size: int = static()
    schedule: Callable[[Array], Any] = static(default=_power_decay)

    monotone = False
    fluctuates = True

    def __post_init__(self) -> None:
        self._set(batch_size=positive_integer(self.batch_size, "batch_size"))
        if not callable(self.schedule):
            raise ValueError(f"schedule must be a function such as optax.constant_schedule(0.1), not {self.schedule}.")
        with jax.ensure_compile_time_eval():
            if self.schedule is not _power_decay and not 0 <= (rate := float(self.schedule(jnp.int32(0)))) <= 1:
                raise ValueError(f"schedule must give rates between 0 and 1, but it starts at {rate:g}.")

    @property
    def minibatch(self) -> int:
        return self.batch_size

    def init(self, model: Any, params: Tree, rows: Any, *, key: Array | None = None) -> State:
        state = State.before(model, params, rows)
        return state.replace(memory=self.open(model, state.params, rows))

    @compiled()
    def step(self, model: Any, state: State, rows: Any) -> State:
        count = -(-rows.size // self.batch_size)

        def visit(window: Window, batch: Rows) -> tuple[Window, tuple[Array, Array]]:
            window, stats = self.absorb(model, window, batch, rows.total, most=count)
            return window, (stats.log_likelihood, stats.rounding_error)

        batches = deal(model, rows, count, state.memory.count)
        window, totals = lax.scan(visit, self.reopen(state), batches)
        return self.close(model, state, window, totals[0].sum(), totals[1].sum(), rows.total, count)

    def reopen(self, state: State) -> Window:
        """The window at the start of an epoch."""
        return state.memory.replace(update=state.memory.update.replace(params=state.params)).emptied()

    def close(
        self, model: Any, state: State, window: Window, log_likelihood: Array, noise: Array, total: Array, count: Any
    ) -> State:
        """The state after an epoch of `count` batches, from the sums of their log-likelihoods and noise."""
        energy = -(log_likelihood + model.log_prior(state.params)) / total
        update = window.update.replace(energy=energy, rounding_error=noise / total)
        stalled = energy > state.energy - 2 * update.rounding_error
        brake = jnp.maximum(jnp.where(stalled, window.brake / 2, window.brake), 0.5 / count)
        return after_em_steps(model, state, update, None).replace(memory=window.replace(brake=brake))

    def open(self, model: Any, params: Tree, batch: Rows) -> Window:
        """An empty window for batches like this one."""
        require_statistics(self, model)
        stats = zeros_like(jax.eval_shape(model.statistics, params, batch))
        update = zeros_like(jax.eval_shape(model.maximize, params, stats)).replace(params=params)
        zero, none = jnp.zeros((), batch.dtype), jnp.int32(0)
        return Window(update, params, stats, zero, zero, none, none, jnp.array(False), zero + 1)

    @compiled()
    def absorb(
        self, model: Any, window: Window, batch: Rows, total: Any, most: Any = None
    ) -> tuple[Window, Statistics]:
        """The window after one more batch, and that batch's own statistics.

        Args:
            total: The weight of all the data, against which a prior counts.
            most: After this many batches the M-step waits no longer. By default 64 / γ.
        """
        new = model.statistics(window.update.params, batch, window.anchor)
        span = 1 / jnp.clip(window.brake * jnp.asarray(self.schedule(window.count), batch.dtype), 1e-9, 1)
        keep = jnp.where(window.full, jnp.minimum((span - 1) / jnp.maximum(window.size, 1), 1), 1)
        stats = jax.tree.map(lambda old, new: keep * old + new, window.stats, new)
        size, rows = keep * window.size + 1, keep * window.rows + batch.count

        def maximize(window: Window) -> Window:
            about = window.anchor if model.anchored else window.update.params
            update = model.maximize(about, jax.tree.map(lambda s: s * (total / stats.weight), stats))
            full = model.can_maximize(window.update.params, update.shares, rows, batch) | overdue
            return window.replace(update=tree_where(full, update, window.update), full=full)

        overdue = size >= (64 * span if most is None else most)
        window = window.replace(stats=stats, size=size, rows=rows, age=window.age + 1, count=window.count + 1)
        window = when((overdue | (size > span - 0.5)) & (stats.weight > 0), maximize, window)
        if not model.anchored:
            return window, new
        adrift = window.full & (window.update.rough | (window.age > 16 * size))
        return when(adrift, Window.emptied, window), new
