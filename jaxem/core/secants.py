"""The curvature that recent steps reveal, in the compact form of L-BFGS (Byrd, Nocedal and Schnabel, 1994)."""

import jax.numpy as jnp
from jax import Array, lax

from jaxem.core.pytree import Node

_MOST_STRETCH = 8  # of a step that is sure to gain as it is


class Secants(Node):
    """The last m steps, in a ring. Unused slots have zero rows and columns in `inverse`.

    Attributes:
        steps: (m, p) changes of position, s.
        turns: (m, p) the changes that they brought in the plain step, which is minus a preconditioned gradient.
        changes: (m, p) and those of the gradient, y.
        curvatures: (m,) s · y.
        inverse: (m, m) inverse of the matrix that holds s_i · y_j where i is no newer than j, and 0 elsewhere.
        stretch: The factor on the plain step in directions that no step has explored.
    """

    steps: Array
    turns: Array
    changes: Array
    curvatures: Array
    inverse: Array
    stretch: Array
    count: Array

    @classmethod
    def none(cls, size: int, like: Array) -> "Secants":
        blank, inverse = jnp.zeros((size, len(like)), like.dtype), jnp.zeros((size, size), like.dtype)
        return cls(blank, blank, blank, inverse[0], inverse, jnp.ones((), like.dtype), jnp.int32(0))

    def forgotten(self) -> "Secants":
        """With no step in use."""
        return self.replace(
            inverse=jnp.zeros_like(self.inverse), stretch=jnp.ones_like(self.stretch), count=jnp.zeros_like(self.count)
        )

    def add(self, step: Array, turn: Array, change: Array, curvature: Array) -> "Secants":
        """With a new step in place of the oldest. `curvature` must be positive."""
        slot = self.count % len(self.steps)
        is_new = jnp.arange(len(self.steps)) == slot
        inverse = jnp.where(is_new[:, None] | is_new[None], 0, self.inverse)
        column = jnp.where(is_new, 1, -inverse @ (self.steps @ change)) / curvature
        return Secants(
            steps=self.steps.at[slot].set(step),
            turns=self.turns.at[slot].set(turn),
            changes=self.changes.at[slot].set(change),
            curvatures=jnp.where(is_new, curvature, self.curvatures),
            inverse=lax.stop_gradient(jnp.where(is_new[None], column[:, None], inverse)),
            stretch=lax.stop_gradient(jnp.clip(curvature / jnp.abs(change @ turn), 1e-12, 1e12)),
            count=self.count + 1,
        )

    def direction(self, move: Array, gradient: Array, proposed: Array | bool = False) -> Array:
        """The quasi-Newton step from a point with this plain step and this gradient.

        The plain step is an M-step, except in the entries that are only `proposed`. Their scale may be far off.
        """
        stretch = jnp.where(proposed, self.stretch, jnp.clip(self.stretch, 1, _MOST_STRETCH))
        first = lax.stop_gradient(self.inverse @ (self.steps @ gradient))
        rough = stretch * (move - first @ self.turns)
        second = lax.stop_gradient((self.curvatures * first + self.changes @ rough) @ self.inverse)
        return rough - second @ self.steps
