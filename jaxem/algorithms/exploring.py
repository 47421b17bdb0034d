"""What the algorithms that choose q row by row share."""

import abc
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.algorithms.squarem import Squarem
from jaxem.data.rows import Rows
from jaxem.numerics.control import compiled, when
from jaxem.numerics.pytree import Node, Tree, tree_where
from jaxem.protocols.algorithm import Algorithm, State
from jaxem.protocols.model import Model, Update
from jaxem.protocols.rowwise import RowwiseModel


def require_rowwise(algorithm: Algorithm, model: Model) -> None:
    """Raise `ValueError` unless each row has a component of its own."""
    if not model.rowwise:
        raise ValueError(
            f"{type(algorithm).__name__} chooses q row by row, which needs a model such as Mixture whose rows each "
            f"have one component. For a {type(model).__name__}, use Squarem() or EM()."
        )


class _Memory(Node):
    """What one step leaves to the next.

    Attributes:
        count: Exploring steps so far.
        best, least: The parameters with the lowest F among those explored, and that F.
        finish: The state of the run from there.
    """

    count: Array
    key: Any
    best: Tree
    least: Array
    finish: State


class Explorer(Algorithm):
    """Some steps with a distorted q, which can leave a poor basin, then `Squarem` from the best point that they met.

    The energy of these steps is the objective itself, which may rise.
    """

    monotone = False
    streams = False

    @property
    @abc.abstractmethod
    def length(self) -> Any:
        """The number of exploring steps."""

    @abc.abstractmethod
    def explore(self, model: RowwiseModel, params: Tree, rows: Rows, count: Array, key: Any) -> Update:
        """The exploring step of this number."""

    def init(self, model: Model, params: Tree, rows: Any, *, key: Array | None = None) -> State:
        require_rowwise(self, model)
        finish = Squarem().init(model, params, rows)
        memory = _Memory(jnp.int32(0), key if self.draws else None, finish.params, finish.energy, finish)
        return State.before(model, params, rows, memory)

    @compiled()
    def step(self, model: Any, state: State, rows: Any) -> State:
        def explore(state: State) -> State:
            memory = state.memory
            update = self.explore(model, state.params, rows, memory.count, memory.key)
            best, least = tree_where(
                update.energy < memory.least, (state.params, update.energy), (memory.best, memory.least)
            )
            count = memory.count + 1
            params = tree_where(count < self.length, update.params, best)
            # An infinite gain keeps the run from being judged.
            new = state.after(update.replace(params=params), gain=jnp.full_like(least, jnp.inf))
            return new.replace(memory=memory.replace(count=count, best=best, least=least))

        def finish(state: State) -> State:
            new = Squarem().step(model, state.memory.finish.replace(params=state.params), rows)
            passes = state.memory.count.astype(rows.dtype) + new.passes
            return new.replace(passes=passes, memory=state.memory.replace(finish=new))

        exploring = state.memory.count < self.length
        return when(~exploring, finish, when(exploring, explore, state))
