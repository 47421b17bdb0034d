"""The weighted sum, over many rows, of a function that a user wrote for one.

A row's statistics are often large and simple: an outer product, or a few entries added to an array of zeros, as a
document's words are to the whole vocabulary. `vmap` followed by a sum would build that array for every row. So the
function is traced once, and the sum is moved up through its last operations: an outer product becomes one matrix
product, and the additions of all rows go to one array.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Literal

from jaxem.numerics.pytree import Tree

Variable = Any
Total = Callable[[], Array]


def weighted_total(function: Callable[[Tree], Tree], rows: Tree, weights: Array) -> Tree:
    """Σ weights[i] · function(row i), for rows on the last axis of every leaf. The totals have the weights' type."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(jax.tree.map(lambda leaf: leaf[..., 0], rows))
    plan = _Plan(traced.jaxpr, weights)
    totals = [plan.total(variable) for variable in traced.jaxpr.outvars]
    plan.evaluate(traced.consts, jax.tree.leaves(rows))
    return jax.tree.unflatten(jax.tree.structure(shapes), [total() for total in totals])


class _Plan:
    """Finds which of a traced function's values the totals need, computes those, and then gives the totals."""

    def __init__(self, jaxpr: Any, weights: Array) -> None:
        self.jaxpr, self.weights = jaxpr, weights
        self.source = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}
        self.by_row = set(jaxpr.invars)
        for equation in jaxpr.eqns:
            if any(map(self.varies, equation.invars)):
                self.by_row.update(equation.outvars)
        self.needed: list[Variable] = []
        self.values: list[Array] = []

    def varies(self, variable: Variable) -> bool:
        """Whether the value depends on the row."""
        return not isinstance(variable, Literal) and variable in self.by_row

    def evaluate(self, constants: list[Any], leaves: list[Array]) -> None:
        jaxpr = self.jaxpr.replace(outvars=self.needed)
        axes = [0 if self.varies(variable) else None for variable in self.needed]
        self.values = jax.vmap(lambda *row: jax.core.eval_jaxpr(jaxpr, constants, *row), -1, axes)(*leaves)

    def value(self, variable: Variable, dtype: Any = None) -> Total:
        """The value itself, with a first axis of rows if it depends on them."""
        index = len(self.needed)
        self.needed.append(variable)
        return lambda: jnp.asarray(self.values[index], dtype or self.weights.dtype)

    def weighted(self, variable: Variable) -> Total:
        """Each row's value times its weight."""
        value, weights = self.value(variable), self.weights.reshape(-1, *[1] * variable.aval.ndim)
        return lambda: weights * (value() if self.varies(variable) else value()[None])

    def total(self, variable: Variable) -> Total:
        if not self.varies(variable):
            value = self.value(variable)
            return lambda: self.weights.sum() * value()
        equation = self.source.get(variable)
        if equation is not None and jnp.issubdtype(variable.aval.dtype, jnp.floating):
            rule = _RULES.get(equation.primitive.name)
            if rule is not None and (total := rule(self, *equation.invars, **equation.params)):
                return total
        weighted = self.weighted(variable)
        return lambda: weighted().sum(0)


def _product(plan: _Plan, a: Variable, b: Variable, **_: Any) -> Total | None:
    if plan.varies(a) != plan.varies(b):
        factor, total = (plan.value(b), plan.total(a)) if plan.varies(a) else (plan.value(a), plan.total(b))
        return lambda: factor() * total()
    shape = jnp.broadcast_shapes(a.aval.shape, b.aval.shape)
    if shape in (a.aval.shape, b.aval.shape):  # no larger than a factor, so there is nothing to save
        return None
    left, right, axes = plan.weighted(a), plan.value(b), list(range(len(shape) + 1))
    return lambda: jnp.einsum(left(), axes, right(), axes, axes[1:])


def _quotient(plan: _Plan, a: Variable, b: Variable, **_: Any) -> Total | None:
    if plan.varies(b):
        return None
    total, divisor = plan.total(a), plan.value(b)
    return lambda: total() / divisor()


def _sum(plan: _Plan, a: Variable, b: Variable, **_: Any) -> Total:
    first, second = plan.total(a), plan.total(b)
    return lambda: first() + second()


def _transpose(plan: _Plan, a: Variable, *, permutation: tuple[int, ...]) -> Total:
    total = plan.total(a)
    return lambda: lax.transpose(total(), permutation)


def _contraction(plan: _Plan, a: Variable, b: Variable, *, dimension_numbers: Any, **_: Any) -> Total | None:
    """A matrix product, which now contracts the rows too."""
    if not (plan.varies(a) and plan.varies(b)):
        return None
    left, right = plan.weighted(a), plan.value(b)
    contracted, batch = jax.tree.map(lambda axis: axis + 1, dimension_numbers)
    return lambda: lax.dot_general(left(), right(), (((0, *contracted[0]), (0, *contracted[1])), batch))


def _scatter(
    plan: _Plan, base: Variable, where: Variable, what: Variable, *, dimension_numbers: Any, mode: Any, **_: Any
) -> Total | None:
    """`base.at[where].add(what)`, which now takes the entries of all rows."""
    if not plan.varies(where) or dimension_numbers.operand_batching_dims:
        return None
    total, indices, updates = plan.total(base), plan.value(where, where.aval.dtype), plan.weighted(what)
    window = tuple(axis + 1 for axis in dimension_numbers.update_window_dims)
    numbers = dimension_numbers._replace(update_window_dims=window)
    return lambda: lax.scatter_add(total(), indices(), updates(), numbers, mode=mode)


_RULES: dict[str, Callable[..., Total | None]] = {
    "mul": _product,
    "div": _quotient,
    "add": _sum,
    "transpose": _transpose,
    "dot_general": _contraction,
    "scatter-add": _scatter,
}
