"""Components of different families, presented to a mixture as one family."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.data.arrays import Derived
from jaxem.numerics.checks import Faults
from jaxem.numerics.pytree import Stats, Tree, cast, float_type
from jaxem.numerics.user_code import as_value_tree
from jaxem.protocols.composite import Composite, total
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate, Family, Kernel


class Views(Derived):
    """The same rows as each family sees them.

    Attributes:
        raw: As the first family observed them.
        parts: For each family, with the rows outside its support replaced by one inside.
        inside: (n, k) whether each row is in each family's support.
    """

    parts: list[Tree]
    inside: Array


class UnlikeKernel(Kernel):
    kernels: list[Kernel]

    def view(self, x: Views) -> Views:
        return x.replace(parts=[kernel.view(part) for kernel, part in zip(self.kernels, x.parts, strict=True)])

    def log_prob(self, x: Views) -> Array:
        parts = [kernel.log_prob(part) for kernel, part in zip(self.kernels, x.parts, strict=True)]
        return jnp.where(x.inside, jnp.concatenate(parts), -jnp.inf)

    def sums(self, x: Views, q: Array) -> list[Tree]:
        q = jnp.where(x.inside, q, 0)
        return [kernel.sums(x.parts[j], q[j : j + 1]) for j, kernel in enumerate(self.kernels)]

    def statistics(self, sums: list[Tree]) -> Stats:
        parts = [kernel.statistics(part) for kernel, part in zip(self.kernels, sums, strict=True)]
        return {"count": jnp.concatenate([part["count"] for part in parts]), "members": parts}

    def rounding_error(self) -> Array:
        return _join([kernel.rounding_error() for kernel in self.kernels])


class Unlike(Composite):
    """One component of each family. The parameters are a list, each entry without the k axis.

    A row needs to be in the support of just one family; the others give it density 0.
    """

    families: list[Family]

    alike = False

    def __post_init__(self) -> None:
        if not self.families or not all(isinstance(family, Family) for family in self.families):
            raise ValueError(f"The list must hold families, such as jaxem.Gaussian(), not {self.families!r}.")
        if len({family.history for family in self.families}) > 1:
            raise ValueError("The families in the list must condition on the same steps. Give them one hold_back=.")

    def member_params(self, params: Tree) -> Tree:
        return _with_axis(params)

    def own_params(self, params: Tree) -> Tree:
        return _without_axis(params)

    def member_rows(self, x: Views) -> list[Tree]:
        return x.parts

    def _each(self, function: Callable[..., Any], params: list[Tree], *others: list[Any]) -> list[Any]:
        return self.each(function, _with_axis(params), *others)

    # The step.

    def kernel(self, params: list[Tree]) -> Kernel:
        return UnlikeKernel(self._each(lambda family, own: family.kernel(own), params))

    def maximize(self, about: list[Tree], stats: Stats) -> Estimate:
        parts = self._each(lambda family, *own: family.maximize(*own), about, stats["members"])
        rough = functools.reduce(operator.or_, (part.rough for part in parts))
        return Estimate(_without_axis([part.params for part in parts]), _join([part.floored for part in parts]), rough)

    def log_prior(self, params: list[Tree]) -> Array:
        return _join(self._each(lambda family, own: family.log_prior(own), params))

    def width(self, x: Views, k: int) -> int:
        return sum(family.width(part, 1) for family, part in zip(self.families, x.parts, strict=True))

    # Observations.

    @property
    def reads_names(self) -> bool:  # type: ignore[override]
        return self.families[0].reads_names

    def read(self, x: Any) -> Any:
        return self.families[0].read(x)

    def observe(self, x: Tree, dtype: Any) -> Views:
        if isinstance(x, Views):
            return x
        seen = [family.observe(x, dtype) for family in self.families]
        inside = [~_any(family.faults(part)) for family, part in zip(self.families, seen, strict=True)]
        return Views(seen[0], list(map(_kept_inside, seen, inside)), jnp.stack(inside, 1))

    def faults(self, x: Views) -> Faults:
        strictest = min(self.families, key=lambda family: family.missing)
        return Family.faults(strictest, x.raw) | {"is outside the support of every family": ~x.inside.any(1)}

    def marginals(self, params: list[Tree], given: Tree) -> Tree:
        return jax.tree.map(
            Marginals.concatenate, *self._each(lambda family, own: family.marginals(own, given), params)
        )

    def sample(self, params: list[Tree], z: Array, key: Array, given: Tree) -> Tree:
        keys = list(jax.random.split(key, len(params)))
        draws = self._each(lambda family, own, key: family.sample(own, jnp.zeros_like(z), key, given), params, keys)
        return jax.tree.map(lambda *leaves: jnp.stack(cast(leaves, float_type(params)))[z, jnp.arange(len(z))], *draws)

    def given(self, x: Views) -> Tree:
        return self.families[0].given(x.raw)

    def impute(self, params: list[Tree], x: Views, q: Array) -> Views:
        def average(*means: Array) -> Array:
            return jnp.einsum("kn...,nk->n...", jnp.stack(means), q)

        means = self._each(lambda family, *own: family.impute(*own, jnp.ones_like(q[:, :1])), params, x.parts)
        filled = jax.tree.map(average, *means)
        return x.replace(raw=jax.tree.map(lambda raw, mean: jnp.where(jnp.isnan(raw), mean, raw), x.raw, filled))

    def marginal(self, params: list[Tree], columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        return self._of(self._each(lambda family, own: family.marginal(own, columns), params))

    def condition(self, params: list[Tree], x: Tree, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        return self._of(self._each(lambda family, own: family.condition(own, x, columns), params))

    def _of(self, parts: list[tuple[Family, Tree]]) -> tuple[Family, Tree]:
        return self.replace(families=[family for family, _ in parts]), _without_axis([params for _, params in parts])

    # Starts.

    def blank(self, x: Views, weights: Array, k: int, key: Array) -> list[Tree]:
        entries = zip(self.families, x.parts, jax.random.split(key, k), strict=True)
        return _without_axis([family.blank(part, weights, 1, own) for family, part, own in entries])

    def points(self, x: Views) -> Array:
        return Family.points(self, x.raw)

    def min_rows(self, x: Views) -> int:
        return min(family.min_rows(part) for family, part in zip(self.families, x.parts, strict=True))

    # Parameters.

    def params(self, values: Any, k: int) -> list[Tree]:
        if not isinstance(values, list | tuple) or len(values) != k:
            raise ValueError(f"components must be a list of {k} entries, one for each family, without the k axis.")
        entries = zip(self.families, values, strict=True)
        return _without_axis([family.params(_with_axis(as_value_tree(part)), 1) for family, part in entries])

    def constrain(self, params: list[Tree], k: int) -> list[Tree]:
        return _without_axis(self._each(lambda family, own: family.constrain(own, 1), params))

    def take(self, params: list[Tree], index: Array) -> list[Tree]:
        raise ValueError("Unlike components cannot be reordered: each has its own family.")

    def squared_length(self, about: list[Tree], change: list[Tree], shares: Array) -> Array:
        own = about, _with_axis(change), list(shares[:, None])
        return total(self._each(lambda family, *own: family.squared_length(*own), *own))


def _with_axis(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[None], tree)


def _without_axis(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[0], tree)


def _join(parts: list[Any]) -> Array:
    """(k,) from a scalar or a (1,) array for each component."""
    return jnp.stack([jnp.reshape(part, ()) for part in parts])


def _any(faults: Faults) -> Array:
    return functools.reduce(operator.or_, faults.values())


def _kept_inside(x: Tree, inside: Array) -> Tree:
    def fill(leaf: Array) -> Array:
        stand_in = jnp.where(inside.any(), leaf[jnp.argmax(inside)], jnp.ones_like(leaf[0]))
        return jnp.where(inside.reshape(-1, *[1] * stand_in.ndim), leaf, stand_in)

    return jax.tree.map(fill, x) if len(inside) else x
