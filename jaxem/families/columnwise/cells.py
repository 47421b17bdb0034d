"""Exponential families of single cells, with columns that are independent given the component.

A cell's log density is base(x) + constant + Σ coefficient · feature(x), so a pass is a few matrix products.
Where those terms cancel, a careful kernel evaluates each cell about each component instead.
"""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.resolution import variance_floor
from jaxem.families.columnwise.base import Columnwise, num_columns
from jaxem.numerics.linalg import sum_rows
from jaxem.numerics.pytree import Stats, Tree, epsilon
from jaxem.protocols.family import Estimate, Family, Kernel

Arrays = Sequence[Array]

_STAND_IN = 0.5  # for a missing cell, or the moments of an empty one: every formula is finite there


class CellFamily(Columnwise):
    """A family is its formulas. Cells `x` are (d, t); leaves are (k, d), or (k, d, 1) where they meet cells."""

    linear: ClassVar[bool] = True
    """Whether there is a linear form: `features` and `natural`."""

    cancels: ClassVar[bool] = True
    """Whether the linear form can lose digits. If not, it serves always and has no base."""

    short: ClassVar[bool] = False
    """Whether `cell_log_prob` and `moments` are so short that they are best fused with the sums over them."""

    discrete: ClassVar[bool] = False
    """Whether cells are counts, so that 0 has a probability of its own."""

    inflatable: ClassVar[bool] = True
    """Whether extra zeros can be told from the family's own, as `ZeroInflated` needs."""

    @abc.abstractmethod
    def solve(self, about: Tree, weight: Array, means: Arrays, prior: Any) -> Estimate:
        """The M-step of each cell, from its weight and its means of `moments`. `floored` and `rough` are by cell."""

    def no_narrower(self, params: Tree, least: Array) -> tuple[Tree, Array]:
        """For a family that has `measured` cells: each density widened to (1, d) variances, and which ones were."""
        raise NotImplementedError

    def features(self, x: Tree) -> Arrays:
        """The sufficient statistics."""
        return [x]

    def natural(self, params: Tree) -> tuple[Array, Arrays]:
        """The constant, and the coefficient of each feature."""
        raise NotImplementedError

    def cell_base(self, x: Tree) -> Array | None:
        """The terms that hold no parameter."""
        return None

    def cell_log_prob(self, params: Tree, x: Tree) -> Array:
        """(k, d, t) whole log densities of (1, d, t) cells, in a form that does not cancel."""
        raise NotImplementedError

    def moments(self, params: Tree, x: Tree) -> Arrays:
        """What the M-step needs the means of: (d, t) features, or (k, d, t) ones about the parameters."""
        return self.features(x)

    def centre(self, params: Tree, weight: Array, sums: Arrays) -> Arrays:
        """Sums of `moments` from sums of `features`."""
        return sums

    def cancellation(self, params: Tree) -> Array:
        """(k,) the size of the terms of the linear form at a typical row."""
        constant, coefficients = self.natural(params)
        terms = zip(coefficients, self.features(self.expectation(params)), strict=True)
        return jnp.sum(jnp.abs(constant) + sum(jnp.abs(a * b) for a, b in terms), 1)

    def kernel(self, params: Tree) -> Kernel:
        return CellKernel(self, params) if self.cancels else FeatureKernel.of(self, params)

    def fast_kernel(self, params: Tree, log_weights: Array, precise: bool) -> tuple[Kernel, Array] | None:
        if not (self.linear and self.cancels):
            return None
        size = lax.stop_gradient(jnp.where(jnp.isneginf(log_weights), 0, self.cancellation(params)))
        return FeatureKernel.of(self, params, epsilon(size) * size), is_harmless(size, num_columns(params), precise)

    def log_base(self, x: Tree) -> Array | None:
        x, seen = self.split(x)
        base = self.cell_base(x)
        return None if base is None else masked(base, seen).sum(0)

    def maximize(self, about: Tree, stats: Stats) -> Estimate:
        weight = stats["seen"] if self.missing else stats["count"][:, None]
        live = weight > 1e-30 * stats["count"].sum()
        weight = jnp.where(live, weight, 1)
        means = [jnp.where(live, total / weight, _STAND_IN) for total in stats["moments"]]
        new = self.solve(about, weight, means, self.cell_prior(about))
        if (least := variance_floor(stats)) is not None:
            params, raised = self.no_narrower(new.params, least[None])
            new = new.replace(params=params, floored=new.floored | raised)
        params = jax.tree.map(lambda new, old: jnp.where(live, new, old), new.params, about)
        return Estimate(params, jnp.sum(live & jnp.asarray(new.floored, bool), 1), jnp.any(live & new.rough))

    def width(self, x: Tree, k: int) -> int:
        return 2 * k + (2 + self.missing if self.linear else k) * jax.tree.leaves(x)[0].shape[1]

    def split(self, x: Tree) -> tuple[Tree, Array | None]:
        """The cells without NaN, and which were seen, or None if all must be."""
        if not self.missing:
            return x, None
        seen = self.seen(x)
        return jax.tree.map(lambda leaf: jnp.where(seen, leaf, _STAND_IN), x), seen


class FeatureKernel(Kernel):
    """A matrix product each way for each feature. Joined into one array, features would not be vectorised.

    With missing cells the last feature is 1 for each cell that was seen, and carries the constant.
    """

    family: CellFamily
    params: Tree
    constant: Array
    coefficients: list[Array]
    error: Any

    @classmethod
    def of(cls, family: CellFamily, params: Tree, error: Any = 0.0) -> "FeatureKernel":
        constant, coefficients = family.natural(params)
        if family.missing:
            constant, coefficients = jnp.zeros_like(constant), [*coefficients, constant]
        return cls(family, params, constant.sum(1, keepdims=True), list(coefficients), error)

    def view(self, x: Tree) -> list[Array]:
        x, seen = self.family.split(x)
        features = [masked(feature, seen) for feature in self.family.features(x)]
        return features if seen is None else [*features, seen.astype(self.constant.dtype)]

    def log_prob(self, features: list[Array]) -> Array:
        return sum((a @ b for a, b in zip(self.coefficients, features, strict=True)), self.constant)

    def sums(self, features: list[Array], q: Array) -> list[Array]:
        return [q.sum(1), *(feature @ q.T for feature in features)]

    def statistics(self, sums: list[Array]) -> Stats:
        count, *parts = (total.T for total in sums)
        stats = {"count": count, "seen": parts.pop()} if self.family.missing else {"count": count}
        return stats | {"moments": list(self.family.centre(self.params, stats.get("seen", count[:, None]), parts))}

    def rounding_error(self) -> Array | float:
        return self.error


class CellKernel(Kernel):
    """Works on (k, d, t) arrays, about each component's own parameters."""

    family: CellFamily
    params: Tree

    @property
    def _across_rows(self) -> Tree:
        return jax.tree.map(lambda leaf: leaf[..., None], self.params)

    def view(self, x: Tree) -> tuple[Tree, Array | None]:
        return self.family.split(x)

    def log_prob(self, view: tuple[Tree, Array | None]) -> Array:
        def column(parts: tuple[Tree, Tree, Array | None]) -> Array:
            params, x, seen = parts
            return masked(self.family.cell_log_prob(params, x), seen)

        if self.family.short:
            return column((self._across_rows, *jax.tree.map(lambda leaf: leaf[None], view))).sum(1)
        # Fused with the sum over the columns, a long formula would not be vectorised.
        params = jax.tree.map(lambda leaf: leaf.T[:, :, None, None], self.params)
        column = jax.checkpoint(column, prevent_cse=False)
        return lax.map(column, (params, *jax.tree.map(lambda leaf: leaf[:, None, None], view))).sum(0)[:, 0]

    def sums(self, view: tuple[Tree, Array | None], q: Array) -> Stats:
        x, seen = view

        def total(cells: Array) -> Array:
            if cells.ndim == 2:
                return q @ cells.T
            cells = jnp.where(q[:, None] != 0, cells, 0)  # far cells may overflow
            # A batched product stores its terms first.
            return sum_rows(q[:, None] * cells) if self.family.short else jnp.einsum("kdt,kt->kd", cells, q)

        moments = [total(masked(moment, seen)) for moment in self.family.moments(self._across_rows, x)]
        stats = {"count": q.sum(-1), "moments": moments}
        return stats if seen is None else stats | {"seen": total(seen.astype(q.dtype))}

    def rounding_error(self) -> Array:
        return self.family.rounding(self.params)


def masked(cells: Array, seen: Array | None) -> Array:
    return cells if seen is None else jnp.where(seen, cells, 0)


def is_harmless(size: Array, d: int, precise: bool) -> Array:
    """Whether terms of these sizes may cancel: for responsibilities and statistics, or even for log densities."""
    limit = 4 * d**0.5 * epsilon(size) ** -0.4
    return size.max() <= (limit / 32 if precise else limit)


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
