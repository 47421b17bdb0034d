"""Groups of columns from different families, independent given the component."""

import dataclasses
import functools
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.data.frames import is_frame, sources
from jaxem.numerics.checks import Faults, check_names
from jaxem.numerics.pytree import Stats, Tree
from jaxem.protocols.composite import Composite, total
from jaxem.protocols.family import Estimate, Family, Kernel, Values

Named = dict[str, Any]


class Product(Composite):
    """Mixed column types: p(x) = Π p(x[name]), with a family for each name.

    Observations, parameters and values are dicts by name. So are `prior` and `fixed`, which like `missing`
    are handed to the members.

    Attributes:
        families: The members by name.
    """

    families: Mapping[str, Family]

    reads_names = True

    def __post_init__(self) -> None:
        members = dict(self.families) if isinstance(self.families, Mapping) else {}
        if not members or not all(isinstance(member, Family) for member in members.values()):
            raise ValueError(f"Product takes a dict of families, such as {{'age': Gaussian()}}, not {self.families!r}.")
        for option, by_name in (("prior", self.prior), ("fixed", self.fixed)):
            if not isinstance(by_name, Mapping | None):
                raise ValueError(f"The {option} of a Product must be a dict by member, not {by_name!r}.")
            check_names(by_name or {}, members, f"{option} in Product", complete=False)
            for name, value in (by_name or {}).items():
                if getattr(members[name], option) is not None:
                    raise ValueError(f"{option} is given twice for {name!r}: to the Product and to the member.")
                members[name] = dataclasses.replace(members[name], **{option: value})  # type: ignore[type-var]
        if self.missing:
            members = {name: dataclasses.replace(member, missing=True) for name, member in members.items()}  # type: ignore[type-var]
        self._set(families=members, prior=None, fixed=None)

    def _keys(self, key: Array) -> Named:
        return dict(zip(sorted(self.families), jax.random.split(key, len(self.families)), strict=True))

    # The step.

    def kernel(self, params: Named) -> Kernel:
        return ProductKernel(self.each(lambda family, own: family.kernel(own), params))

    def fast_kernel(self, params: Named, log_weights: Array, precise: bool) -> tuple[Kernel, Array] | None:
        offers = self.each(lambda family, own: family.fast_kernel(own, log_weights, precise), params)
        accurate = [offer[1] for offer in offers.values() if offer is not None]
        if not accurate:
            return None
        kernels = {
            name: self.families[name].kernel(params[name]) if offer is None else offer[0]
            for name, offer in offers.items()
        }
        return ProductKernel(kernels), jnp.stack(accurate).all()

    def log_base(self, x: Named) -> Array | None:
        bases = [base for base in self.each(lambda family, own: family.log_base(own), x).values() if base is not None]
        return total(bases) if bases else None

    def maximize(self, about: Named, stats: Stats) -> Estimate:
        estimates = self.each(lambda family, *own: family.maximize(*own), about, stats["members"])
        return Estimate(
            {name: estimate.params for name, estimate in estimates.items()},
            total([estimate.floored for estimate in estimates.values()]),
            functools.reduce(operator.or_, (estimate.rough for estimate in estimates.values())),
        )

    def log_prior(self, params: Named) -> Array | float:
        return total(self.each(lambda family, own: family.log_prior(own), params))

    def width(self, x: Named, k: int) -> int:
        return sum(self.each(lambda family, own: family.width(own, k), x).values()) - k * (len(self.families) - 1)

    # Observations.

    def read(self, x: Any) -> Any:
        if is_frame(x):
            found = sources(x, list(map(str, self.families)))
            x = {name: found[str(name)].numbers() for name in self.families}
        if not isinstance(x, Mapping):
            raise ValueError(
                f"Product needs a dict of observations for {list(self.families)}, not a {type(x).__name__}."
            )
        check_names(x, self.families, "For its observations, Product")
        return self.each(lambda family, own: family.read(own), dict(x))

    def observe(self, x: Named, dtype: Any) -> Named:
        return self.each(lambda family, own: family.observe(own, dtype), x)

    def faults(self, x: Named) -> Faults:
        by_name = self.each(lambda family, own: family.faults(own), x)
        return {f"in {name!r} {cause}": mask for name, faults in by_name.items() for cause, mask in faults.items()}

    def sample(self, params: Named, z: Array, key: Array, given: Named | None) -> Named:
        keys, given = self._keys(key), self._each_given(given)
        return self.each(lambda family, own, *rest: family.sample(own, z, *rest), params, keys, given)

    def marginals(self, params: Named, given: Named | None) -> Named:
        return self.each(lambda family, *own: family.marginals(*own), params, self._each_given(given))

    def _each_given(self, given: Named | None) -> Named:
        if not isinstance(given, Mapping | None):
            raise ValueError(f"given must be a dict by member for a Product, not a {type(given).__name__}.")
        check_names(given or {}, self.families, "given in Product", complete=False)
        return dict.fromkeys(self.families) | dict(given or {})

    def given(self, x: Named) -> Named | None:
        return {
            name: part for name, part in self.each(lambda family, own: family.given(own), x).items() if part is not None
        } or None

    def impute(self, params: Named, x: Named, q: Array) -> Named:
        return {
            name: member.impute(params[name], x[name], q) if _allows_missing(member) else x[name]
            for name, member in self.families.items()
        }

    def marginal(self, params: Named, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        """A column is a member's name, or `(name, column)` for one of its own."""
        parts = {
            name: (self.families[name], params[name])
            if own is None
            else self.families[name].marginal(params[name], own)
            for name, own in self._by_member(columns).items()
        }
        return self._of(parts)

    def condition(self, params: Named, x: Named, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        known = self._by_member(columns)
        parts = {name: (member, params[name]) for name, member in self.families.items() if name not in known}
        for name, own in known.items():
            if own is not None:
                parts[name] = self.families[name].condition(params[name], x[name], own)
        return self._of(parts)

    def _by_member(self, columns: tuple[Any, ...]) -> dict[str, tuple[Any, ...] | None]:
        """Each chosen member's own columns, or None for all of them."""
        pairs = [column if isinstance(column, tuple) else (column, None) for column in columns]
        check_names(dict(pairs), self.families, "As its columns, Product", complete=False)
        own = {name: tuple(column for owner, column in pairs if owner == name) for name, _ in pairs}
        return {name: None if None in chosen else chosen for name, chosen in own.items()}

    def _of(self, parts: dict[str, tuple[Family, Tree]]) -> tuple[Family, Tree]:
        if not parts:
            raise ValueError("At least one column must be chosen and one left.")
        family = self.replace(families={name: part[0] for name, part in parts.items()})
        return family, {name: part[1] for name, part in parts.items()}

    def for_posterior(self, params: Named, x: Named) -> Named:
        return self.each(lambda family, *own: family.for_posterior(*own), params, x)

    def spread(self, params: Named) -> Named:
        return self.each(lambda family, own: family.spread(own), params)

    # Starts.

    def blank(self, x: Named, weights: Array, k: int, key: Array) -> Named:
        return self.each(lambda family, x, key: family.blank(x, weights, k, key), x, self._keys(key))

    def points(self, x: Named) -> Array:
        return jnp.concatenate(list(self.each(lambda family, own: family.points(own), x).values()), 1)

    def min_rows(self, x: Named) -> int:
        return max(self.each(lambda family, own: family.min_rows(own), x).values())

    # Parameters.

    def params(self, values: Values, k: int) -> Named:
        check_names(values, self.families, "Product")
        return self.each(lambda family, own: family.params(own, k), dict(values))

    def constrain(self, params: Named, k: int) -> Named:
        return self.each(lambda family, own: family.constrain(own, k), params)

    def take(self, params: Named, index: Array) -> Named:
        return self.each(lambda family, own: family.take(own, index), params)

    def units(self, params: Named) -> Named:
        return self.each(lambda family, own: family.units(own), params)

    def squared_length(self, about: Named, change: Named, shares: Array) -> Array:
        return total(self.each(lambda family, *own: family.squared_length(*own, shares), about, change))


class ProductKernel(Kernel):
    """Log densities add, and each member keeps its own statistics."""

    kernels: dict[str, Kernel]

    def view(self, x: Named) -> Named:
        return {name: kernel.view(x[name]) for name, kernel in self.kernels.items()}

    def log_prob(self, x: Named) -> Array:
        return total([kernel.log_prob(x[name]) for name, kernel in self.kernels.items()])

    def sums(self, x: Named, q: Array) -> Named:
        return {name: kernel.sums(x[name], q) for name, kernel in self.kernels.items()}

    def statistics(self, sums: Named) -> Stats:
        members = {name: kernel.statistics(sums[name]) for name, kernel in self.kernels.items()}
        return {"count": members[min(members)]["count"], "members": members}

    def rounding_error(self) -> Array | float:
        return total([kernel.rounding_error() for kernel in self.kernels.values()])

    def latent_mean(self, x: Named, q: Array) -> Named | None:
        means = {name: kernel.latent_mean(x[name], q) for name, kernel in self.kernels.items()}
        return {name: mean for name, mean in means.items() if mean is not None} or None


def _allows_missing(member: Family) -> bool:
    return member.missing or isinstance(member, Product)
