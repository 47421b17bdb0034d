"""A model, and online EM, whose passes run over a stream.

The driver and the algorithms call these with `jit` switched off, so that their loops are Python's. Each call
switches it on again for its own work.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.algorithms.online import Online, Window
from jaxem.data.rows import Rows, compensated_add
from jaxem.fitting.stream.blocks import Stream
from jaxem.numerics.control import compiled
from jaxem.numerics.pytree import Tree, zeros_like
from jaxem.protocols.algorithm import Algorithm, State
from jaxem.protocols.model import Model, Statistics, Update
from jaxem.protocols.rowwise import Assign


class Streamed(Model):
    """`model`, reading a `Stream`."""

    model: Model

    @property
    def num_components(self) -> int:
        return self.model.num_components

    @property
    def active(self) -> Array:
        return self.model.active

    @property
    def rowwise(self) -> bool:
        return self.model.rowwise

    def used(self, params: Tree) -> Array:
        return self._run("used", params)

    def reported(self, log_likelihood: Array, log_prior: Array | float) -> Array:
        return self.model.reported(log_likelihood, log_prior)

    @property
    def has_metric(self) -> bool:
        return self.model.has_metric

    def first_shares(self, params: Tree, dtype: Any) -> Any:
        return self.model.first_shares(params, dtype)

    def constrain(self, params: Tree) -> Tree:
        return self._run("constrain", params)

    def statistics(self, params: Tree, rows: Any, about: Tree = None, assign: Assign | None = None) -> Statistics:
        return self._sum(lambda block: _call(self.model, "statistics", params, block, about, assign=assign), rows)

    def maximize(self, about: Tree, stats: Statistics) -> Update:
        return self._run("maximize", about, stats)

    def update(self, params: Tree, rows: Stream, assign: Assign | None = None) -> Update:
        return self.maximize(params, self.statistics(params, rows, assign=assign))

    def log_likelihood(self, params: Tree, rows: Stream) -> Array:
        return self._sum(lambda block: _call(self.model, "log_likelihood", params, block), rows)

    def log_prior(self, params: Tree) -> Array:
        return self._run("log_prior", params)

    def ruler(self, about: Tree, rows: Stream) -> Callable[[Tree, Array], Array]:
        return jax.disable_jit(False)(functools.partial(_squared_length, self.model, about, rows.first))

    @jax.disable_jit(False)
    def _run(self, method: str, *args: Any) -> Any:
        return _call(self.model, method, *args)

    @jax.disable_jit(False)
    def _sum(self, function: Callable[[Rows], Tree], stream: Stream) -> Any:
        return _compensated_sum(_two_at_a_time(function, stream))


@compiled("method", "assign")
def _call(model: Model, method: str, *args: Any, assign: Assign | None = None) -> Any:
    return getattr(model, method)(*args, **({} if assign is None else {"assign": assign}))


@compiled()
def _squared_length(model: Model, about: Tree, rows: Rows, change: Tree, shares: Array) -> Array:
    return model.ruler(about, rows)(change, shares)


def _two_at_a_time(function: Callable[[Rows], Tree], stream: Stream) -> Iterator[Tree]:
    """The function of each block, in order. One block leaves a CPU's cores partly idle, so threads overlap two."""
    x64, device = jax.enable_x64.value, jax.default_device.value  # each thread has its own

    def work(rows: Rows) -> Tree:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.block_until_ready(function(rows))

    with ThreadPoolExecutor(2) as pool:
        pending: deque[Future[Tree]] = deque()
        for number, (_, rows) in enumerate(stream.read()):
            pending.append(pool.submit(work, rows))
            if number == 0 or len(pending) > 2:  # the first goes alone, as it may have to compile
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _compensated_sum(terms: Iterable[Tree]) -> Tree:
    sums = None
    for term in terms:
        sums = _add(*(sums or zeros_like((term, term))), term)
    return sums and sums[0]


@jax.jit
def _add(total: Tree, lost: Tree, term: Tree) -> tuple[Tree, Tree]:
    pairs = jax.tree.map(compensated_add, total, lost, term)
    return jax.tree.transpose(jax.tree.structure(term), jax.tree.structure((0, 0)), pairs)


class StreamedOnline(Algorithm):
    """`online`, with an epoch that is one pass. Rows are shuffled within each block, but not between blocks."""

    online: Any

    monotone = False
    fluctuates = True

    def init(self, model: Any, params: Tree, rows: Any, *, key: Array | None = None) -> State:
        with jax.disable_jit(False):
            return self.online.init(model.model, params, rows.first)

    def step(self, model: Any, state: State, rows: Any) -> State:
        online, inner, stream = self.online, model.model, rows
        window = online.reopen(state)
        most = None if stream.size is None else -(-stream.size // online.batch_size)
        rng = np.random.default_rng(int(window.count))

        def absorb(block: Any, rows: Rows) -> tuple[Array, Array]:
            nonlocal window
            order = np.r_[rng.permutation(block.filled), block.filled : rows.size].astype(np.int32)
            count = -(-block.filled // online.batch_size)
            window, sums = _absorb_block(online, inner, window, rows, order, count, stream.total, most)
            return sums

        with jax.disable_jit(False):
            log_likelihood, noise = _compensated_sum(absorb(*pair) for pair in stream.read())
            if not window.update.rounding_error and window.stats.weight > 0:  # the stream ended before the first M-step
                window = window.replace(update=_call(inner, "maximize", window.anchor, window.stats))
            count = -(-stream.size // online.batch_size)
            return _close(online, inner, state, window, log_likelihood, noise, stream.total, count)


_close = compiled()(lambda online, *args: online.close(*args))


@compiled()
def _absorb_block(
    online: Online, model: Model, window: Window, rows: Rows, order: Array, count: int, total: Array, most: Any
) -> tuple[Window, tuple[Array, Array]]:
    """The window after `count` minibatches of the rows in this order, and their log-likelihood and its noise."""
    data, indices = rows.data(), order.reshape(-1, online.batch_size)

    def visit(number: Array, carry: tuple[Window, Array]) -> tuple[Window, Array]:
        batch = model.prepare(jax.tree.map(lambda leaf: leaf[indices[number]], data), rows.dtype)
        window, stats = online.absorb(model, carry[0], batch.part_of(rows), total, most)
        return window, carry[1].at[number].set(jnp.stack([stats.log_likelihood, stats.rounding_error]))

    window, terms = lax.fori_loop(0, count, visit, (window, jnp.zeros((len(indices), 2), rows.dtype)))
    return window, (terms[:, 0].sum(), terms[:, 1].sum())
