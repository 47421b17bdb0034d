"""The distributions that fits and forecasts are: mixtures of a family's components, and multivariate normals."""

import abc
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxem.data.arrays import as_unrounded
from jaxem.data.frames import is_frame
from jaxem.data.names import match
from jaxem.data.rows import map_rows
from jaxem.entry import as_key
from jaxem.numerics.checks import any_in_row, positive_integer
from jaxem.numerics.control import compiled, is_concrete
from jaxem.numerics.linalg import diagonal, invert_unit_lower, ldl, matvec
from jaxem.numerics.pytree import Tree, epsilon, float_type, static
from jaxem.numerics.roots import invert_cdf
from jaxem.protocols.distribution import Distribution, Marginals, is_shape
from jaxem.protocols.family import Family

Shape = tuple[int, ...]


class CompiledDistribution(Distribution):
    """Reads and checks a user's arguments, and compiles each method.

    The methods of a subclass get floats that are already broadcast to `(..., *batch_shape, *event_shape)`.
    """

    @abc.abstractmethod
    def _log_prob(self, x: Tree) -> Array: ...

    @abc.abstractmethod
    def _sample(self, key: Array, shape: Shape) -> Tree: ...

    @abc.abstractmethod
    def _cdf(self, x: Tree) -> Tree: ...

    @abc.abstractmethod
    def _quantile(self, p: Tree) -> Tree: ...

    def _read(self, x: Any) -> Tree:
        """What a user passed, as arrays. Runs outside `jit`."""
        return jax.tree.map(as_unrounded, x, is_leaf=lambda leaf: isinstance(leaf, list))

    def log_prob(self, x: Tree) -> Array:
        return self._apply("_log_prob", self._read(x))

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Tree:
        sizes = shape if isinstance(shape, Sequence) else (shape,)
        return self._draw(as_key(key, "sample"), tuple(positive_integer(size, "Each size in shape") for size in sizes))

    def cdf(self, x: Tree) -> Tree:
        return self._apply("_cdf", self._read(x))

    def quantile(self, p: Tree) -> Tree:
        p = CompiledDistribution._read(self, p)
        for leaf in map(np.asarray, filter(is_concrete, jax.tree.leaves(p))):
            if (bad := (leaf < 0) | (leaf > 1)).any():
                raise ValueError(f"quantile takes probabilities from 0 to 1, not {leaf[bad][0]}.")
        return self._apply("_quantile", p)

    @compiled("shape")
    def _draw(self, key: Array, shape: Shape) -> Tree:
        return self._sample(key, shape)

    @compiled("method")
    def _apply(self, method: str, x: Tree) -> Tree:
        structure: Any
        events, structure = jax.tree.flatten(self.event_shape, is_leaf=is_shape)
        by_column, dtype = method != "_log_prob", float_type(self)
        try:
            leaves = [x] * len(events) if by_column and isinstance(x, Array) else structure.flatten_up_to(x)
            added = [_lacks_column_axis(leaf, e, self.batch_shape) for leaf, e in zip(leaves, events, strict=True)]
            leaves = [leaf[..., None] if add else leaf for leaf, add in zip(leaves, added, strict=True)]
            pairs = list(zip(leaves, events, strict=True))
            batch = np.broadcast_shapes(self.batch_shape, *(_batch_of(leaf, e, by_column) for leaf, e in pairs))
            leaves = [jnp.broadcast_to(leaf.astype(dtype), batch + event) for leaf, event in pairs]
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                f"{method[1:]} got shape {jax.tree.map(jnp.shape, x)}, which does not suit a distribution with "
                f"batch shape {self.batch_shape} whose observations have shape {self.event_shape}."
            ) from error
        if 0 in batch:
            raise ValueError(f"{method[1:]} got an empty array, of shape {jax.tree.map(jnp.shape, x)}.")
        result = getattr(self, method)(structure.unflatten(leaves))
        if not by_column:
            return result
        return jax.tree.map(lambda leaf, add: leaf[..., 0] if add else leaf, result, structure.unflatten(added))


def _lacks_column_axis(leaf: Array, event: Shape, batch: Shape) -> bool:
    return event == (1,) and leaf.ndim > 0 and (leaf.shape[-1] != 1 or leaf.shape == batch)


def _batch_of(leaf: Array, event: Shape, by_column: bool) -> Shape:
    """The leading axes. A function that works column by column may get one value for all the columns."""
    rank = max(leaf.ndim - len(event), 0)
    if not by_column and math.prod(leaf.shape[rank:]) != math.prod(event):
        raise ValueError("A whole observation is needed.")
    return leaf.shape[:rank]


class Normal(CompiledDistribution):
    """Multivariate normal distributions, from a `mean` (..., d) and a `covariance` (..., d, d) of one batch shape."""

    _mean: Array
    _covariance: Array

    def __init__(self, mean: Array, covariance: Array) -> None:
        self._set(_mean=mean, _covariance=covariance)

    def _shown(self) -> dict[str, Any]:
        return {"mean": self._mean, "covariance": self._covariance}

    @property
    def batch_shape(self) -> Shape:
        return self._mean.shape[:-1]

    @property
    def event_shape(self) -> Shape:
        return self._mean.shape[-1:]

    @property
    def mean(self) -> Array:
        return self._mean

    @property
    @compiled()
    def variance(self) -> Array:
        return diagonal(self._covariance)

    @property
    def covariance(self) -> Array:
        return self._covariance

    def _log_prob(self, x: Array) -> Array:
        lower, pivots = ldl(self._covariance)
        infinite = jnp.isinf(x)
        residuals = matvec(invert_unit_lower(lower), jnp.where(infinite, 0, x - self._mean))
        log_prob = -0.5 * jnp.sum(jnp.square(residuals * lax.rsqrt(pivots)) + jnp.log(2 * math.pi * pivots), -1)
        return jnp.where(infinite.any(-1), -jnp.inf, log_prob)

    def _sample(self, key: Array, shape: Shape) -> Array:
        lower, pivots = ldl(self._covariance)
        noise = jax.random.normal(key, shape + self._mean.shape, pivots.dtype)
        return self._mean + matvec(lower, jnp.where(pivots > 0, jnp.sqrt(jnp.where(pivots > 0, pivots, 1)), 0) * noise)

    def _cdf(self, x: Array) -> Array:
        return Marginals.normal(self._mean, self.variance).cdf(x)  # type: ignore[misc]

    def _quantile(self, p: Array) -> Array:
        return self._mean + jnp.sqrt(self.variance) * ndtri(p)


class MixtureDistribution(CompiledDistribution):
    """p(x) = Σ_z weights[z] · p(x | z, given), for the k components of a family.

    Attributes:
        components: The family's parameters.
        log_weights: (*batch, k), up to a constant. A background's comes last.
        given: What the family conditions on, as for its `sample` but with the batch axes in place of the rows.
            A scalar, or an axis of length 1, serves the whole batch.
        background: A `Uniform`, or None.
        names: Those of the columns, if they came from a frame.
        rank: The number of batch axes at construction. `vmap` puts further ones before them, on every leaf.
    """

    family: Family
    components: Tree
    log_weights: Array
    given: Tree = None
    _: dataclasses.KW_ONLY
    background: Any = None
    names: Any = static(default=None)
    rank: int = static(default=0, init=False, repr=False)

    def __post_init__(self) -> None:
        *batch, k = self.log_weights.shape
        rank = len(batch)
        given = jax.tree.map(lambda leaf: leaf if jnp.ndim(leaf) else jnp.reshape(leaf, (1,) * rank), self.given)
        try:
            full = np.broadcast_shapes(tuple(batch), *(leaf.shape[:rank] for leaf in jax.tree.leaves(given)))
        except ValueError as error:
            shapes = jax.tree.map(jnp.shape, given)
            raise ValueError(f"given must have the leading axes {tuple(batch)}, but has shape {shapes}.") from error
        self._set(log_weights=jnp.broadcast_to(self.log_weights, (*full, k)), given=given, rank=rank)

    @property
    def batch_shape(self) -> Shape:
        return self.log_weights.shape[:-1]

    @property
    def event_shape(self) -> Tree:
        def first_means(law: Self) -> Tree:
            law = jax.tree.map(lambda leaf: leaf[(0,) * law._mapped], law)
            return jax.tree.map(lambda part: part.mean, law._marginals(_first(law.given, law.rank)))

        return jax.tree.map(lambda mean: mean.shape[1:], jax.eval_shape(first_means, self))

    def _read(self, x: Any) -> Tree:
        if is_frame(x):
            x = self.family.read(x) if self.family.reads_names else match(x, dict(self.names or ()))
        return super()._read(x)

    # The batch as rows.

    @property
    def _mapped(self) -> int:
        """How many batch axes come from `vmap`."""
        return len(self.batch_shape) - self.rank

    def _by_rows(self, function: Callable[[Self, Tree], Tree], x: Tree = None, batch: Shape | None = None) -> Tree:
        """`function(distribution, x)` with the batch axes of both, broadcast to `batch`, made into one axis of rows."""
        batch = self.batch_shape if batch is None else batch
        axis = len(batch) - len(self.batch_shape)
        if self._mapped:
            lanes = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (batch[axis], *leaf.shape[1:])), self)
            rest = batch[:axis] + batch[axis + 1 :]
            return jax.vmap(lambda law, x: law._by_rows(function, x, rest), (0, axis), axis)(lanes, x)

        def rows(leaf: Array, rank: int) -> Array:
            return jnp.broadcast_to(leaf, batch + leaf.shape[rank:]).reshape(math.prod(batch), *leaf.shape[rank:])

        log_weights, given = jax.tree.map(
            lambda leaf: rows(leaf, self.rank), (jax.nn.log_softmax(self.log_weights), self.given)
        )
        law = self.replace(log_weights=log_weights, given=given, rank=1)
        result = function(law, jax.tree.map(lambda leaf: rows(leaf, len(batch)), x))
        return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), result)

    def _batch_of(self, x: Tree) -> Shape:
        leaf, event = jax.tree.leaves(x)[0], jax.tree.leaves(self.event_shape, is_leaf=is_shape)[0]
        return leaf.shape[: leaf.ndim - len(event)]

    def _marginals(self, given: Tree) -> Tree:
        """Those of all the components, for what one row is given."""
        own = self.family.marginals(self.components, given)
        if self.background is None:
            return own
        return Marginals.concatenate(own, self.background.marginals(self.background.box(own.mean[:1]), None))

    def _each(self, function: Callable[..., Tree], x: Tree = None) -> Tree:
        """`function(weights, marginals, x)` of each distribution in the batch, and its own entry of x."""

        def one(law: Self, log_weights: Array, given: Tree, x: Tree) -> Tree:
            return function(jnp.exp(log_weights), law._marginals(given), x)

        def rows(law: Self, x: Tree) -> Tree:
            return jax.vmap(functools.partial(one, law))(law.log_weights, law.given, x)

        return self._by_rows(rows, x, None if x is None else self._batch_of(x))

    def _require(self, marginals: Tree, field: str, what: str) -> None:
        if any(getattr(part, field) is None for part in jax.tree.leaves(marginals)):
            raise ValueError(
                f"This {type(self.family).__name__} gives no {what}. Estimate it from the draws of `sample`, or, in a "
                "family of your own, supply it from the method `marginals(params, given)`."
            )

    # The density, and draws.

    def _log_prob(self, x: Tree) -> Array:
        return self._by_rows(MixtureDistribution._log_prob_of_rows, x, self._batch_of(x))

    def _log_prob_of_rows(self, x: Tree) -> Array:
        def observation(x: Tree, given: Tree) -> Tree:
            return jax.tree.map(lambda part, cells: part.observation(cells), self._marginals(given), x)

        rows = self.family.observe(jax.vmap(observation)(x, self.given), self.log_weights.dtype)
        logits = _log_densities(self.family, self.components, rows, self.log_weights.shape[1])
        if self.background is not None:
            background = self.background.replace(missing=self.family.missing)
            logits = jnp.column_stack([logits, _log_densities(background, background.box(x[:1]), x, 1)])
        logits += self.log_weights
        possible = ~jnp.isneginf(logits).all(1)
        log_prob = jnp.where(possible, jax.nn.logsumexp(jnp.where(possible[:, None], logits, 0), 1), -jnp.inf)
        # A family that integrates missing cells out has given such rows a density.
        return jnp.where(any_in_row(jnp.isnan, x) & ~possible, jnp.nan, log_prob)

    def _sample(self, key: Array, shape: Shape) -> Tree:
        if self._mapped:
            keys = jax.random.split(key, self.batch_shape[0])
            return jax.vmap(lambda law, key: law._sample(key, shape), out_axes=len(shape))(self, keys)
        return self._by_rows(lambda law, _: law._sample_rows(key), batch=shape + self.batch_shape)

    def _sample_rows(self, key: Array) -> Tree:
        which, what, outlier = jax.random.split(key, 3)
        n, k = self.log_weights.shape
        running = jnp.cumsum(jnp.exp(self.log_weights), 1)
        z = jnp.sum(running <= jax.random.uniform(which, (n, 1), running.dtype) * running[:, -1:], 1)
        last = k - 1 - (self.background is not None)
        rows = self.family.sample(self.components, jnp.minimum(z, last), what, self.given)
        x = jax.tree.map(lambda part, own: part.outcome(own), self._marginals(_first(self.given, 1)), rows)
        return x if self.background is None else jnp.where(z[:, None] > last, self.background.draw(outlier, x), x)

    # Moments.

    @property
    @compiled()
    def mean(self) -> Tree:
        def mean(weights: Array, marginals: Tree, _: None) -> Tree:
            self._require(marginals, "variance", "mean")
            return jax.tree.map(lambda part: _average(weights, part.mean), marginals)

        return self._each(mean)

    @property
    @compiled()
    def variance(self) -> Tree:
        def variance(weights: Array, marginals: Tree, _: None) -> Tree:
            self._require(marginals, "variance", "variance")
            return jax.tree.map(lambda part: _average(weights, part.variance + _offsets(weights, part) ** 2), marginals)

        return self._each(variance)

    @property
    @compiled()
    def covariance(self) -> Tree:
        def covariance(weights: Array, marginals: Tree, _: None) -> Tree:
            self._require(marginals, "variance", "covariance")

            def block(first: Marginals, second: Marginals) -> Array:
                left = jnp.moveaxis(_offsets(weights, first), 0, -1) * weights
                between = jnp.tensordot(left, _offsets(weights, second), 1)
                return between + _average(weights, first.matrices) if first is second else between

            return jax.tree.map(lambda first: jax.tree.map(functools.partial(block, first), marginals), marginals)

        return self._each(covariance)

    # Column by column.

    def _by_column(self, function: Callable[[Array, Marginals, Array], Array], x: Tree) -> Tree:
        def columns(weights: Array, marginals: Tree, x: Tree) -> Tree:
            self._require(marginals, "cdf", "cdf")
            return jax.tree.map(functools.partial(function, weights), marginals, x)

        return jax.tree.map(lambda found, own: jnp.where(jnp.isnan(own), jnp.nan, found), self._each(columns, x), x)

    def _cdf(self, x: Tree) -> Tree:
        return self._by_column(_mixed_cdf, x)

    def _quantile(self, p: Tree) -> Tree:
        return self._by_column(_mixed_quantile, p)


def _first(tree: Tree, rank: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf[(0,) * rank], tree)


def _log_densities(family: Family, params: Tree, x: Tree, k: int) -> Array:
    """(n, k) log p(x | z). A row outside the support gets −∞, and adds nothing to any gradient."""
    inside = ~functools.reduce(operator.or_, family.faults(x).values())

    def stand_in(leaf: Array) -> Array:
        return jnp.where(inside.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, lax.stop_gradient(leaf[jnp.argmax(inside)]))

    kernel = family.kernel(jax.tree.map(lambda leaf: jnp.where(inside.any(), leaf, lax.stop_gradient(leaf)), params))
    found = map_rows(lambda tile: kernel.log_prob(kernel.view(tile)), jax.tree.map(stand_in, x), k * family.width(x, k))
    return jnp.where(inside[:, None], found, -jnp.inf)


def _present(weights: Array, values: Array, otherwise: float = 0) -> Array:
    """The (k, ...) values of the components that have weight. The others may have no finite moments."""
    return jnp.where(weights.reshape(-1, *[1] * (values.ndim - 1)) > 0, values, otherwise)


def _average(weights: Array, values: Array) -> Array:
    return jnp.sum(jnp.moveaxis(_present(weights, values), 0, -1) * weights, -1)


def _offsets(weights: Array, part: Marginals) -> Array:
    return _present(weights, part.mean - _average(weights, part.mean))


def _mixed_cdf(weights: Array, part: Any, x: Array) -> Array:
    """The rounded weights may not sum to 1, but past the support the result is 1."""
    each = jnp.broadcast_to(part.cdf(x), part.mean.shape)
    below, above = _average(weights, each), _average(weights, 1 - each)
    return jnp.where(below < 0.5, below, 1 - above)


def _mixed_quantile(weights: Array, part: Marginals, p: Array) -> Array:
    inner = jnp.where((p > 0) & (p < 1), p, 0.5)
    # A p that is the cdf of a count, up to rounding, must give that count and not the next.
    slack = epsilon(p) * (32 * jnp.minimum(inner, 1 - inner) + inner)
    x = invert_cdf(functools.partial(_mixed_cdf, weights, part), inner - slack if part.discrete else inner)
    x = jnp.where(x == jnp.floor(x), lax.stop_gradient(x), x) if part.discrete else x
    low = _present(weights, jnp.broadcast_to(part.low, part.mean.shape), jnp.inf).min(0)
    high = _present(weights, jnp.broadcast_to(part.high, part.mean.shape), -jnp.inf).max(0)
    return jnp.select([p == inner, p == 0, p == 1], [x, low.astype(x.dtype), high.astype(x.dtype)], jnp.nan)
