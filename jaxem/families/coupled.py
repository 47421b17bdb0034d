"""The metric of two logs whose difference places a density and whose common part sets its width."""

import abc

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.family import Family
from jaxem.core.pytree import Tree
from jaxem.families.cells import CellFamily


class CoupledFamily(CellFamily):
    """The narrower the density, the more alike its two leaves u and v act, so steps are taken in a whitened frame."""

    @abc.abstractmethod
    def fisher(self, params: Tree) -> tuple[Array, Array, Array, Array]:
        """`(c, uu, uv, vv)`: the information is c (du − dv)² + uu du² + 2 uv du dv + vv dv². Only c grows large."""

    def information(self, params: Tree) -> Tree:
        c, uu, _, vv = self.fisher(params)
        return self.params_type(c + uu, c + vv)

    def _frame(self, params: Tree) -> tuple[Array, Array, Array]:
        """The information as (first · du)² + (second · (dv − slope · du))². A fixed leaf moves nothing else."""
        c, uu, uv, vv = self.fisher(params)
        u_free, v_free = (self.is_free(name, c.shape) for name in self.domains)
        first = jnp.where(u_free & v_free, (c * (uu + 2 * uv + vv) + uu * vv - uv**2) / (c + vv), c + uu)
        first, second = (jnp.sqrt(jnp.maximum(amount, 1e-4)) for amount in (first, c + vv))
        return first, second, jnp.where(u_free & v_free, (c - uv) / (c + vv), 0)

    def standardize(self, about: Tree, change: Tree) -> Tree:
        (first, second, slope), (du, dv) = self._frame(about), jax.tree.leaves(change)
        return self.params_type(first * du, second * (dv - slope * du))

    def unstandardize(self, about: Tree, step: Tree) -> Tree:
        (first, second, slope), (u, v) = self._frame(about), jax.tree.leaves(step)
        return self.params_type(u / first, v / second + slope * u / first)

    squared_length = Family.squared_length
