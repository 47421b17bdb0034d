"""A mixture as the emission of each state (Juang, 1985)."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.models.gates import WeightParams
from jaxem.models.mixture import Mixture, MixtureParams
from jaxem.numerics.checks import Faults
from jaxem.numerics.metric import Scaling, joined
from jaxem.numerics.pytree import Stats, Tree, nodes_where, static
from jaxem.numerics.user_code import map_values
from jaxem.protocols.family import Estimate, Family, Kernel, Values
from jaxem.protocols.model import Statistics


def _flat(tree: Tree) -> Tree:
    """(k m, ...) from (k, m, ...)."""
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), tree)


class MixturesKernel(Kernel):
    """The k m components, without their weights.

    Attributes:
        kernel: One for them all if `flat`, so that they share the work on the rows. Else one for each state, stacked.
    """

    kernel: Kernel
    shape: tuple[int, ...] = static()
    flat: bool = static()

    def _each(self, function: Callable[..., Tree], *by_state: Tree) -> Tree:
        return (function if self.flat else jax.vmap(function))(self.kernel, *by_state)

    def _by_state(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: leaf.reshape(*self.shape, *leaf.shape[1:]), tree)

    def view(self, x: Tree) -> Tree:
        return self._each(lambda kernel: kernel.view(x))

    def log_prob(self, x: Tree) -> Array:
        log_prob = self._each(lambda kernel, x: kernel.log_prob(x), x)
        return log_prob if self.flat else _flat(log_prob)

    def sums(self, x: Tree, q: Array) -> Tree:
        return self._each(lambda kernel, x, q: kernel.sums(x, q), x, q if self.flat else self._by_state(q))

    def statistics(self, sums: Tree) -> Stats:
        stats = self._each(lambda kernel, sums: kernel.statistics(sums), sums)
        stats = self._by_state(stats) if self.flat else stats
        return {"count": _flat(stats["count"]), "states": stats}

    def rounding_error(self) -> Array:
        k, m = self.shape
        return self._each(lambda kernel: kernel.rounding_error() + jnp.zeros(k * m if self.flat else m, "f4")).ravel()


class Mixtures(Family):
    """A copy of a mixture of m components for each of k states.

    The parameters are the mixture's, with a first axis for the state. A pass and the search see k m components, state
    by state, and the arguments `k` and `index` count states.
    """

    mixture: Mixture

    def __post_init__(self) -> None:
        mixture = self.mixture
        if mixture.gate is not None:
            raise ValueError("The mixture in an HMM takes no gate. For transitions that read inputs, give the HMM one.")
        if mixture.background is not None:
            raise ValueError("The mixture in an HMM takes no background. Put jaxem.Uniform in a list of families.")
        if mixture.num_active is not None:
            raise ValueError("The mixture in an HMM takes no num_active.")

    def __repr__(self) -> str:
        return repr(self.mixture)

    @property
    def inner(self) -> Family:
        return self.mixture.family

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return self.mixture.exact

    @property
    def most_repeats(self) -> int:  # type: ignore[override]
        return self.inner.most_repeats

    @property
    def reads_names(self) -> bool:  # type: ignore[override]
        return self.inner.reads_names

    def log_weights(self, params: MixtureParams) -> Array:
        """(k, m) those of the components within each state."""
        return jax.nn.log_softmax(params.mixing.logits)

    def flat(self, params: MixtureParams) -> tuple[Family, Tree]:
        """A family of all k m components, and its parameters."""
        k, m = params.mixing.logits.shape
        if not self.inner.alike:
            each = [jax.tree.map(lambda leaf, j=j: leaf[j], params.components) for j in range(k)]
            return self.inner.replace(families=k * self.inner.families), [part for own in each for part in own]  # type: ignore[attr-defined]
        own = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (k, m, *leaf.shape[2:])), params.components)
        return self.inner, _flat(own)

    # The step.

    def kernel(self, params: MixtureParams) -> Kernel:
        return MixturesKernel(jax.vmap(self.inner.kernel)(params.components), params.mixing.logits.shape, flat=False)

    def fast_kernel(self, params: MixtureParams, log_weights: Array, precise: bool) -> tuple[Kernel, Array] | None:
        # Fixed values may have an axis for m components, and a kernel may read them.
        holds_values = nodes_where(lambda node: bool(getattr(node, "fixed", None)), self.inner)
        if holds_values or not (self.inner.exact and self.inner.alike):
            return None
        shares = log_weights[:, None] + self.log_weights(params)
        offer = self.inner.fast_kernel(self.flat(params)[1], shares.ravel(), precise)
        return offer and (MixturesKernel(offer[0], shares.shape, flat=True), offer[1])

    def log_base(self, x: Tree) -> Array | None:
        return self.inner.log_base(x)

    def maximize(self, about: MixtureParams, stats: Stats) -> Estimate:
        def step(about: MixtureParams, stats: Stats) -> Estimate:
            total = stats["count"].sum()
            update = self.mixture.maximize(about, Statistics(total, total, total, components=stats))
            return Estimate(update.params, update.floored, update.rough)

        def if_visited(own: Array, other: Array | int) -> Array:
            return jnp.where(visited.reshape(-1, *[1] * (own.ndim - 1)), own, other)

        # A family needs some weight. So a state that has none takes the busiest state's step, which is then dropped.
        counts = stats["states"]["count"].sum(1)
        visited, busiest = counts > jnp.finfo(counts.dtype).tiny ** 0.5, counts.argmax()
        new = jax.vmap(step)(*jax.tree.map(lambda leaf: if_visited(leaf, leaf[busiest]), (about, stats["states"])))
        return Estimate(
            jax.tree.map(if_visited, new.params, about), if_visited(new.floored, 0).ravel(), new.rough.any()
        )

    def log_prior(self, params: MixtureParams) -> Array:
        return jax.vmap(self.mixture.log_prior)(params)

    def width(self, x: Tree, k: int) -> int:
        return self.inner.width(x, k * self.mixture.k) + k * self.mixture.k

    def map_parts(self, function: Callable[[Family, Tree, Stats], Any], params: MixtureParams, stats: Stats) -> Tree:
        if self.exact:
            return function(self, params, stats)
        parts = jax.vmap(lambda *own: self.inner.map_parts(function, *own))(params.components, stats["states"])
        return params.replace(mixing=Scaling(exact=True), components=joined(parts))

    def centred(self, x: Tree, weighting: Tree) -> Family:
        return self.replace(mixture=self.mixture.replace(family=self.inner.centred(x, weighting)))

    # Observations.

    def read(self, x: Any) -> Any:
        return self.inner.read(x)

    def observe(self, x: Tree, dtype: Any) -> Tree:
        return self.inner.observe(x, dtype)

    def faults(self, x: Tree) -> Faults:
        return self.inner.faults(x)

    def given(self, x: Tree) -> Tree:
        return self.inner.given(x)

    def sample(self, params: MixtureParams, z: Array, key: Array, given: Tree) -> Tree:
        """`z` are states."""
        (which, what), (family, components) = jax.random.split(key), self.flat(params)
        within = jax.random.categorical(which, self.log_weights(params)[z])
        return family.sample(components, self.mixture.k * z + within, what, given)

    def impute(self, params: MixtureParams, x: Tree, q: Array) -> Tree:
        """For the (n, k) probabilities of the states."""
        kernel, log_weights = self.kernel(params), self.log_weights(params)
        logits = kernel.log_prob(kernel.view(jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), x)))
        within = jnp.nan_to_num(jax.nn.softmax(logits.T.reshape(-1, *log_weights.shape) + log_weights))
        means = jax.vmap(self.inner.impute, (0, None, 1))(params.components, x, within)
        return jax.tree.map(lambda mean: jnp.einsum("kn...,nk->n...", mean, q), means)

    def marginal(self, params: MixtureParams, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        family = self.inner.marginal(jax.tree.map(lambda leaf: leaf[0], params.components), columns)[0]
        components = jax.vmap(lambda own: self.inner.marginal(own, columns)[1])(params.components)
        return Mixtures(Mixture(family, self.mixture.k)), MixtureParams(params.mixing, components)

    def measured(self, x: Tree) -> Tree:
        return self.inner.measured(x)

    def with_floor(self, stats: Stats, floor: Tree) -> Stats:
        return stats | {"states": jax.vmap(lambda own: self.inner.with_floor(own, floor))(stats["states"])}

    def spread(self, params: MixtureParams) -> Tree:
        return _flat(jax.vmap(self.inner.spread)(params.components))

    # Starts.

    def blank(self, x: Tree, weights: Array, k: int, key: Array) -> MixtureParams:
        m = self.mixture.k
        components = jax.vmap(lambda key: self.inner.blank(x, weights, m, key))(jax.random.split(key, k))
        return MixtureParams(WeightParams(jnp.zeros((k, m), weights.dtype)), components)

    def loosen(self, params: MixtureParams) -> MixtureParams:
        return jax.vmap(self.mixture.loosen)(params)

    def points(self, x: Tree) -> Array:
        return self.inner.points(x)

    def seed_rows(self, x: Tree) -> int | None:
        return self.inner.seed_rows(x)

    def min_rows(self, x: Tree) -> int:
        return self.inner.min_rows(x)

    # Parameters.

    def params(self, values: Values, k: int) -> MixtureParams:
        if not isinstance(values, dict):
            raise ValueError("The components of an HMM of mixtures must be a dict with `weights` and `components`.")
        return map_values(lambda own: self.mixture.params(**own), values, k)

    def values(self, params: MixtureParams) -> Values:
        return jax.vmap(self.mixture.values)(params)

    def stored_values(self, params: MixtureParams) -> Values:
        return jax.vmap(lambda own: self.mixture.values(own, stored=True))(params)

    def num_params(self, params: MixtureParams) -> Array:
        return jax.vmap(self.mixture.num_params)(params).sum()

    def constrain(self, params: MixtureParams, k: int) -> MixtureParams:
        return jax.vmap(self.mixture.constrain)(params)

    def standardize(self, about: MixtureParams, change: MixtureParams) -> MixtureParams:
        return change.replace(components=jax.vmap(self.inner.standardize)(about.components, change.components))

    def unstandardize(self, about: MixtureParams, step: MixtureParams) -> MixtureParams:
        return jax.vmap(self.mixture.unstandardize)(about, step)

    def squared_length(self, about: MixtureParams, change: MixtureParams, shares: Array) -> Array:
        return jax.vmap(self.mixture.squared_length)(about, change, shares.reshape(-1, self.mixture.k)).sum()
