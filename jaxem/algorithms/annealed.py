"""Deterministic annealing (Ueda and Nakano, 1998) with an overshoot (Naim and Gildea, 2012)."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.algorithms.exploring import Explorer
from jaxem.data.rows import Rows
from jaxem.data.tiling import Tile
from jaxem.numerics.checks import positive_integer
from jaxem.numerics.control import is_concrete
from jaxem.numerics.pytree import Tree
from jaxem.numerics.simplex import softmax
from jaxem.protocols.model import Update
from jaxem.protocols.rowwise import RowwiseModel


class Annealed(Explorer):
    """q ∝ p(x, z) ** β, which for β < 1 smooths the likelihood and merges its lesser maxima.

    β rises geometrically from `beta` to 1. That draws overlapping components together, and EM is slow to part
    them again, so β then stays above 1 for as long again, by just enough to undo the pull: the product of all β
    is 1. `Squarem` finishes the run from the best point met.

    Attributes:
        beta: The first inverse temperature, in (0, 1].
        steps: How many steps β takes to reach 1.
    """

    beta: Any = 0.9
    steps: Any = 15

    def __post_init__(self) -> None:
        if is_concrete(self.beta):
            if not 0 < self.beta <= 1:
                raise ValueError(f"beta, the first inverse temperature, must lie in (0, 1], not {self.beta!r}.")
            self._set(beta=float(self.beta))
        if is_concrete(self.steps):
            self._set(steps=positive_integer(self.steps, "steps"))

    @property
    def length(self) -> Any:
        return 2 * self.steps + 4

    def explore(self, model: RowwiseModel, params: Tree, rows: Rows, count: Array, key: Any) -> Update:
        rising, overshoot = 1 - count / self.steps, -(self.steps + 1) / (2 * self.steps)
        # The last few steps are plain EM, so that F at the end can be compared with F at the start.
        power = jnp.where(count < self.steps, rising, jnp.where(count < 2 * self.steps, overshoot, 0))
        beta = jnp.asarray(self.beta**power, rows.dtype)

        def temper(logits: Array, tile: Tile) -> tuple[Array, Array]:
            return softmax(beta * logits, tile.weights)[0], softmax(logits)[1]

        return model.update(params, rows, temper)
