"""What families share whose values have one entry for each component and column, and the ranges of those values."""

import abc
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.numerics.checks import Faults, any_in_row, as_floats, check_names
from jaxem.numerics.control import is_concrete
from jaxem.numerics.pytree import Tree, cast, epsilon, float_type
from jaxem.protocols.family import Family, Values

LEAST = 1e-12
"""Stands for a probability or a rate of 0, whose log would not be finite."""

_LONGEST_UNIT = 10.0  # near a boundary the information vanishes, but a step of more in a log is never wise


class Domain(NamedTuple):
    words: str
    holds: Callable[[np.ndarray], np.ndarray]
    to_leaf: Callable[[Array], Array]

    def check(self, name: str, value: Any) -> None:
        """Raise `ValueError` for concrete entries out of range. NaN passes: it marks a free entry."""
        if is_concrete(value):
            value = np.asarray(value)
            if (bad := ~(np.isnan(value) | (np.isfinite(value) & self.holds(value)))).any():
                raise ValueError(f"{name} must be {self.words}, but holds {value[bad][0]}.")


def finite_log(value: Array) -> Array:
    return jnp.log(jnp.where(value == 0, LEAST, value))


def log_shares(counts: Array, total: Array) -> Array:
    """The logs of counts over their total, held at the floor."""
    return jnp.log(jnp.maximum(counts / jnp.where(total > 0, total, 1), LEAST))


def lifted(log_values: Array) -> Array:
    """Logs of probabilities or rates, raised to a twentieth of the components' mean, or of 1 if that is less."""
    log_mean = jax.nn.logsumexp(log_values, 0, keepdims=True) - math.log(len(log_values))
    return jnp.maximum(log_values, jnp.minimum(log_mean, 0) - math.log(20))


REAL = Domain("finite", np.isfinite, lambda value: value)
POSITIVE = Domain("positive and finite", lambda value: value > 0, jnp.log)
NON_NEGATIVE = Domain("at least 0 and finite", lambda value: value >= 0, finite_log)
PROBABILITY = Domain("from 0 to 1", lambda p: (p >= 0) & (p <= 1), lambda p: finite_log(p) - finite_log(1 - p))


class Columnwise(Family):
    """Each value is (k, d), and has one leaf of that shape."""

    params_type: ClassVar[Any]
    """A `Params` class with a field for each of `domains`, in that order."""

    domains: ClassVar[dict[str, Domain]]
    prior_types: ClassVar[tuple[type, ...]] = ()

    support: ClassVar[str]
    """What a cell must be, in words that follow "is not"."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_options(self.domains, *self.prior_types)
        for name, value in (self.fixed or {}).items():
            self.domains[name].check(f"The fixed {name}", value)

    # Observations.

    @abc.abstractmethod
    def in_support(self, x: Tree) -> Array:
        """Which cells are possible."""

    @abc.abstractmethod
    def expectation(self, params: Tree) -> Array:
        """(k, d) mean of each cell."""

    def seen(self, x: Tree) -> Array:
        """Which cells are not missing."""
        return ~functools.reduce(operator.or_, map(jnp.isnan, jax.tree.leaves(x)))

    def faults(self, x: Tree) -> Faults:
        outside = self.seen(x) & ~self.in_support(x)
        cause = f"holds a value that is not {self.support}, as {type(self).__name__} needs"
        return super().faults(x) | {cause: any_in_row(jnp.asarray, outside)}

    def impute(self, params: Tree, x: Tree, q: Array) -> Tree:
        return jnp.where(jnp.isnan(x), q @ self.expectation(params), x)

    def marginal(self, params: Tree, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        d = num_columns(params)
        index = jnp.asarray(column_numbers(columns, d))
        family = jax.tree.map(lambda option: option[..., index] if option.shape[-1:] == (d,) else option, self)
        return family, jax.tree.map(lambda leaf: leaf[:, index], params)

    def condition(self, params: Tree, x: Tree, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        known = column_numbers(columns, num_columns(params))
        return self.marginal(params, tuple(j for j in range(num_columns(params)) if j not in known))

    # Parameters.

    def params(self, values: Values, k: int) -> Tree:
        check_names(values, self.domains, type(self).__name__)
        arrays = {name: as_floats(values[name]) for name in self.domains}
        shapes = {name: value.shape for name, value in arrays.items()}
        shape = max(shapes.values(), key=len)
        if len(shape) != 2 or shape[0] != k or set(shapes.values()) != {shape}:
            raise ValueError(f"The values must have shape (k, d) with k = {k}, but their shapes are {shapes}.")
        for name, domain in self.domains.items():
            domain.check(name, arrays[name])
        arrays = cast(arrays, float_type(arrays))
        return self.params_type(*(domain.to_leaf(arrays[name]) for name, domain in self.domains.items()))

    def log_prior(self, params: Tree) -> Array | float:
        if self.prior is None:
            return 0.0
        shape = jax.tree.leaves(params)[0].shape
        terms = self.cell_log_prior(self.cell_prior(params), params)
        if terms.shape != shape:
            raise ValueError(f"The prior's arrays must broadcast to (k, d) = {shape}, but make {terms.shape}.")
        return terms.sum(1)

    def cell_prior(self, params: Tree) -> Any:
        """The prior, with arrays of the type and the rank of the leaves."""
        return jax.tree.map(jnp.atleast_2d, cast(self.prior, float_type(params)))

    def cell_log_prior(self, prior: Any, params: Tree) -> Array:
        """(k, d) log density of the prior, for a family that has `prior_types`."""
        raise NotImplementedError

    # Distances.

    @abc.abstractmethod
    def information(self, params: Tree) -> Tree:
        """The Fisher information that one cell holds about each leaf."""

    def units(self, params: Tree) -> Tree:
        return jax.tree.map(lambda amount: jax.lax.rsqrt(amount + _LONGEST_UNIT**-2), self.information(params))

    def squared_length(self, about: Tree, change: Tree, shares: Array) -> Array:
        # Unlike `units`, this lets a log that sinks towards its floor count for nothing.
        terms = jax.tree.map(lambda amount, step: amount * step**2, self.information(about), change)
        return jnp.sum(shares * sum(term.reshape(len(term), -1).sum(1) for term in jax.tree.leaves(terms)))

    def rounding(self, params: Tree) -> Array:
        """(k,) the error in nats that comes from the last digit of the leaves."""
        eps = epsilon(float_type(params))

        def error(leaf: Array, amount: Array) -> Array:
            return jnp.sum(amount * jnp.square(eps * (1 + jnp.abs(leaf))) + eps * jnp.sqrt(amount), 1)

        return jax.tree.reduce(operator.add, jax.tree.map(error, params, self.information(params)))


def num_columns(params: Tree) -> int:
    return jax.tree.leaves(params)[0].shape[1]


def column_numbers(columns: tuple[Any, ...], d: int) -> list[int]:
    """The columns counted from 0. Raises `ValueError` unless they are some of the d."""
    if not columns or not all(hasattr(j, "__index__") and -d <= j < d for j in columns):
        raise ValueError(f"At least one column must be chosen and one left, by numbers under {d}, not {columns}.")
    return [operator.index(j) % d for j in columns]


def is_count(x: Array) -> Array:
    return (x >= 0) & (x == jnp.floor(x))


def too_large(counts: Array, most: float, what: str) -> Faults:
    """Rows with counts so large that their relative spread is finer than the parameters are in float32."""
    cause = f"has {what} over {most:.0e}, whose spread float32 cannot resolve. Enable x64"
    return {} if counts.dtype == jnp.float64 else {cause: any_in_row(lambda cells: cells > most, counts)}


def column_means(x: Array, weights: Array, k: int) -> Array:
    """(k, d) copies of the weighted means of the cells that are not NaN; 0 for a column without any."""
    cell_weights = jnp.where(jnp.isnan(x), 0, weights[:, None])
    total = cell_weights.sum(0, keepdims=True)
    return jnp.tile(jnp.sum(cell_weights / jnp.where(total > 0, total, 1) * jnp.nan_to_num(x), 0), (k, 1))
