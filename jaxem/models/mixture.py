"""Finite mixtures: each row comes from one of k components."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlogy

from jaxem.data.arrays import Data
from jaxem.data.names import NamedParams
from jaxem.data.padding import Padded, Slack
from jaxem.data.rows import Rows
from jaxem.data.sampling import draw
from jaxem.data.shards import join, part
from jaxem.data.tiling import Tile, rows_last
from jaxem.models import labels, series
from jaxem.models.components import Components, centred, checked_components
from jaxem.models.distributions import MixtureDistribution
from jaxem.models.gates import ConstantGate, GroupParams, WeightParams, checked_fixed
from jaxem.models.importance import combine, misfit
from jaxem.models.unlike import Unlike
from jaxem.numerics.checks import Faults, check_names
from jaxem.numerics.control import varying_like, when
from jaxem.numerics.design import Weighting
from jaxem.numerics.pytree import Tree, all_finite, cast, epsilon, float_type, static
from jaxem.numerics.simplex import arg_max, softmax
from jaxem.priors import Dirichlet, DirichletProcess
from jaxem.protocols.components import Terms
from jaxem.protocols.distribution import Distribution
from jaxem.protocols.family import Kernel, Values, is_guarded, unguarded
from jaxem.protocols.gate import Gate
from jaxem.protocols.model import Statistics, Update
from jaxem.protocols.rowwise import Assign, RowwiseModel, posterior_assignment
from jaxem.protocols.starts import Guide, Observations, Starts

T = TypeVar("T")

_BARRED = -1e30

_OUTLIERS = 0.1  # the background's least share in a start


class MixtureParams(NamedParams):
    mixing: Any
    components: Any

    @property
    def value_names(self) -> tuple[str, ...]:  # type: ignore[override]
        constant = isinstance(self.mixing, WeightParams) and not isinstance(self.mixing, GroupParams)
        return ("weights" if constant else "gate", "components")

    @property
    def weights(self) -> Array:
        """(k,) mixing weights, and the background's after them."""
        if "weights" not in self.value_names:
            raise AttributeError("With a gate the weights depend on the row. Its parameters are params.gate.")
        return self.mixing.weights

    @property
    def gate(self) -> Tree:
        """The gate's parameters."""
        if "gate" not in self.value_names:
            raise AttributeError("This mixture has no gate. Its mixing weights are params.weights.")
        return self.mixing


class Mixture(Components, RowwiseModel):
    """p(x) = Σ_z weights[z] · p(x | z), with values `weights` (k,) and `components`.

    Attributes:
        family: The family of all k components; or a list with one for each, and then k may be left out.
        prior: A `Dirichlet` on the weights; or inside `Variational`, a `DirichletProcess`.
        fixed: `{"weights": w}` holds the weights that are not NaN. `{"components": values}` holds all components.
        gate: Makes the weights depend on `Data.gate`. Its values `gate` replace `weights`.
        background: `Uniform(low, high)`, a last component for outliers (Banfield and Raftery, 1993).
        num_active: Only this many of the components take part. It is traced, so one compiled fit serves
            every smaller k.
    """

    family: Any
    k: int = static(default=None)
    _: dataclasses.KW_ONLY
    gate: Gate | None = None
    background: Any = None

    capacities = (10, 16, 24, 32, 48, 64)

    def __post_init__(self) -> None:
        family, k = as_family(self.family, self.k)
        self._set(family=family, k=k)
        super().__post_init__()
        self._set(fixed=checked_options(self))

    @property
    def num_components(self) -> int:
        return self.k + (self.background is not None)

    @property
    def can_widen(self) -> bool:
        return super().can_widen and (self.gate is None or self.gate.alike)

    @property
    def interchangeable(self) -> bool:
        return self.gate is None and self.background is None and super().interchangeable

    @property
    def _included(self) -> Array:
        return self.active | (jnp.arange(self.num_components) == self.k)

    @property
    def mixer(self) -> Gate:
        return (self.gate or ConstantGate()).replace(
            included=None if self.num_active is None else self._included,
            prior=self.prior,
            fixed=(self.fixed or {}).get("weights"),
        )

    @property
    def exact(self) -> bool:
        return super().exact and (self.gate is None or self.gate.exact)

    # Data.

    def absorb(self, data: Any) -> tuple[Self, Any]:
        family, x = self.family.absorb(data.x if isinstance(data, Data) else data)
        if family is self.family:
            return self, data
        return self.replace(family=family), data.replace(x=x) if isinstance(data, Data) else x

    def read(self, data: Any) -> Data:
        return super().read(series.with_ends_marked(data) if self.family.history else data)

    def padded(self, data: Data, slack: Slack) -> Padded:
        return series.padded(data) if self.family.history else super().padded(data, slack)

    def read_given(self, given: Any) -> Tree:
        return super().read_given(series.unknown_starts(given) if self.family.history else given)

    def observe(self, data: Data, dtype: Any) -> Data:
        if data.lengths is not None:
            raise ValueError("lengths are for the sequences of an HMM. To leave rows out of a mixture, use weights.")
        if self.gate is not None and data.gate is None:
            raise ValueError(f"{type(self.gate).__name__} has no inputs. Pass jaxem.Data(x, gate=inputs).")
        x = self.family.observe(data.x, dtype)
        if self.background is not None:
            self.background.observe(x, dtype)
        known = None if data.labels is None else labels.observe(data.labels, self.num_components, dtype)
        return data.replace(x=x, labels=known, gate=self.mixer.observe(data.gate, dtype))

    def row_faults(self, data: Data) -> Faults:
        faults = self.family.faults(data.x) | self.mixer.faults(data.gate)
        return faults if data.labels is None else faults | labels.faults(data.labels, self._included)

    def extreme_rows(self, data: Data) -> Data:
        return data.replace(x=self.family.extreme_rows(data.x))

    def width(self, data: Data) -> int:
        return self.family.width(data.x, self.k) + self.mixer.width(data.gate, self.num_components)

    def check_q(self, q: Tree, rows: Rows) -> Array:
        if jnp.shape(q) != (expected := (rows.size, self.num_components)):
            raise ValueError(f"q must have shape (n, k) = {expected}, but has shape {jnp.shape(q)}.")
        return jnp.asarray(q, rows.dtype)

    # Passes. The background, if there is one, is the last component.

    def log_shares(self, params: Tree) -> Array:
        """(k,), without the background."""
        return self.mixer.log_shares(params.mixing, self.num_components)[: self.k]

    def with_kernels(
        self, params: list[Tree], rows: Rows, use: Callable[[list[Kernel], bool], T], precise: bool = False
    ) -> T:
        if self.background is not None and self.has_base(rows):
            rows = rows.replace(careful=True)  # the background does not share the term that a fast kernel leaves out
        return super().with_kernels(params, rows, use, precise)

    def _log_mixing(self, params: Tree, tile: Tile) -> Array:
        """(m, t or 1) log p(z), times the labels' factors."""
        log_weights = self.mixer.log_weights(params.mixing, tile.gate)
        return log_weights if tile.labels is None else log_weights + labels.log_factors(tile.labels, len(log_weights))

    def _log_densities(self, kernel: Kernel, tile: Tile, view: Tree) -> Array:
        """(m, t) log p(x | z)."""
        if self.background is None:
            return kernel.log_prob(view)
        return jnp.concatenate([kernel.log_prob(view), self.background.log_density(tile.x)[None]])

    def joint(self, params: Tree, kernel: Kernel) -> Callable[[Tile, Tree], Array]:
        log_weights = self.log_shares(params)

        def logits(tile: Tile, view: Tree) -> Array:
            if self.gate is None and self.background is None and tile.labels is None:
                joint = kernel.log_joint(view, log_weights)
            else:
                joint = self._log_densities(kernel, tile, view) + self._log_mixing(params, tile)
            if tile.guide is None:
                return joint
            # The background is open to all rows. The bar is finite, since a row may be impossible where it is held.
            barred = tile.guide.bars() & (np.arange(self.num_components) < self.k)[:, None]
            return jnp.where(barred, jnp.minimum(joint, _BARRED), joint)

        return logits

    def statistics(
        self, params: Tree, rows: Rows, about: Tree = None, assign: Assign = posterior_assignment
    ) -> Statistics:
        def fold(kernels: list[Kernel], fast: bool) -> Statistics:
            joint, anchor = self.joint(params, kernels[0]), kernels[-1]

            def visit(tile: Tile) -> tuple[Array, Tree, Tree]:
                views = [kernel.view(tile.x) for kernel in kernels]
                if tile.q is None:
                    q, log_prob = assign(joint(tile, views[0]), tile)
                    log_likelihood = log_prob @ tile.weights if log_prob.ndim > 1 else jnp.sum(tile.weights * log_prob)
                else:
                    q, log_likelihood = _weighted_q(tile), jnp.zeros((), rows.dtype)
                mixing = self.mixing_sums(params if about is None else about, tile, q)
                return log_likelihood, mixing, anchor.sums(views[-1], q[: self.k])

            log_likelihood, mixing, sums = rows.for_kernel(fast).sum(visit)
            stats = anchor.statistics(sums)
            rounding_error = jnp.sum(stats["count"] * kernels[0].rounding_error())
            rounding_error += epsilon(rows.dtype) * (jnp.abs(log_likelihood) + rows.total)
            log_likelihood += rows.base if fast else 0
            return Statistics(
                rows.total, log_likelihood, rounding_error, mixing, self.family.with_floor(stats, rows.floor)
            )

        return self.with_kernels([params] if about is None else [params, about], rows, fold)

    def mixing_sums(self, about: Tree, tile: Tile, q: Array) -> Tree:
        """A tile's `Statistics.mixing`; None where the family's counts are enough."""
        if self.gate is None and self.background is None:
            return None
        return self.mixer.sums(about.mixing, tile.gate, q) | {"count": q.sum(1)}

    def value_and_gradient(self, params: Tree, rows: Rows, at: Tree, **options: Any) -> tuple[Array, Tree]:
        term = self._term(at, **options)

        def fold(kernels: list[Kernel], fast: bool) -> tuple[Array, Tree]:
            def with_kernel(params: Tree) -> tuple[list[Any], list[Any]]:
                """The leaves of the parameters and their kernel: the floats, and the others."""
                offer = self.family.fast_kernel(params.components, self.log_shares(params), True) if fast else None
                leaves = jax.tree.leaves((params, offer[0] if offer else self.family.kernel(params.components)))
                return part(leaves, lambda leaf: jnp.issubdtype(jnp.result_type(leaf), jnp.floating))

            # The kernel is made and differentiated once, not for each tile.
            floats, pull_back, others = jax.vjp(with_kernel, params, has_aux=True)

            def total(kernel: Kernel) -> tuple[Array, list[Any]]:
                @jax.value_and_grad
                def visit(floats: list[Any], tile: Tile) -> Array:
                    return term(
                        jax.tree.unflatten(jax.tree.structure((params, kernel)), join(floats, others)), tile, fast
                    )

                return rows.for_kernel(fast).sum(lambda tile: visit(varying_like(floats, tile.weights), tile))

            both = total(unguarded(kernels[0]))
            if any(map(is_guarded, jax.tree.leaves(kernels[0], is_leaf=is_guarded))):
                both = when(jnp.isfinite(both[0]) & ~all_finite(both[1]), lambda _: total(kernels[0]), both)
            return both[0], pull_back(both[1])[0]

        return self.with_kernels([params], rows, fold, precise=True)

    def second_order(self, params: Tree) -> Any:
        return self.family.second_order(params.components) if self.gate is None else None

    def _term(self, at: Tree, assign: Assign = posterior_assignment) -> Callable[..., Array]:
        """From parameters with their kernel, a tile's part of Σ q log p(x, z), or of the log-likelihood."""
        old = None if at is None else self.family.kernel(at.components)

        def term(model: tuple[Tree, Kernel], tile: Tile, fast: bool) -> Array:
            # Labels would only add a constant, which is infinite if a given q goes against them.
            tile = tile if tile.q is None else tile.replace(labels=None)
            logits = self.joint(*model)(tile, model[1].view(tile.x))
            if fast and (base := self.log_base(tile)) is not None:
                logits += base[None]
            if old is None:
                return jnp.sum(tile.weights * softmax(logits)[1])
            q = assign(self.joint(at, old)(tile, old.view(tile.x)), tile)[0] if tile.q is None else _weighted_q(tile)
            return jnp.sum(q * jnp.where(q > 0, logits, 0))

        return term

    def map_joint(self, params: Tree, rows: Rows, function: Callable[[Array], Tree], precise: bool = False) -> Tree:
        """`function` of each tile's (k, t) log p(x, z), for all rows.

        Unless `precise`, these may be off by a term that is the same for all components.
        """
        relative = not precise and self.background is None
        return self.over_joint(params, rows, Rows.map, lambda logits, _: function(logits), precise, relative)

    def log_likelihood(self, params: Tree, rows: Rows) -> Array:
        def total(logits: Array, tile: Tile) -> Array:
            return jnp.sum(tile.weights * softmax(logits)[1])

        return self.over_joint(params, rows.replace(parallel=False), Rows.sum, total, precise=True)

    def over_joint(
        self,
        params: Tree,
        rows: Rows,
        over: Callable[..., Any],
        function: Callable[[Array, Tile], Any],
        precise: bool,
        relative: bool = False,
    ) -> Tree:
        """With `relative`, only the differences between the components' logits count."""

        def run(kernels: list[Kernel], fast: bool) -> Tree:
            joint = self.joint(params, kernels[0])

            def visit(tile: Tile) -> Tree:
                base = self.log_base(tile) if fast and precise else None
                x = self.family.for_posterior(params.components, tile.x) if relative else tile.x
                logits = joint(tile, kernels[0].view(x))
                return function(logits if base is None else logits + base, tile)

            return over(rows.for_kernel(fast), visit)

        return self.with_kernels([params], rows, run, precise)

    def log_prob(self, params: Tree, rows: Rows) -> Array:
        return self.map_joint(params, rows, lambda logits: softmax(logits)[1], precise=True)

    def posterior(self, params: Tree, rows: Rows) -> Array:
        return self.map_joint(params, rows, lambda logits: softmax(logits)[0])

    def log_posterior(self, params: Tree, rows: Rows) -> Array:
        return self.map_joint(params, rows, lambda logits: jax.nn.log_softmax(logits, 0))

    def latent_mean(self, params: Tree, rows: Rows) -> Tree:
        kernel = self.family.kernel(params.components)
        joint = self.joint(params, kernel)

        def visit(tile: Tile) -> Tree:
            view = kernel.view(tile.x)
            return kernel.latent_mean(view, softmax(joint(tile, view))[0][: self.k])

        if (means := rows.map(visit)) is None:
            raise ValueError(
                f"{type(self.family).__name__} has no continuous hidden variable. In a mixture, latent_mean needs "
                "NoisyGaussian or FactorAnalyzer. For the posterior of the components, use e_step."
            )
        return means

    def predict(self, params: Tree, rows: Rows) -> Array:
        return self.map_joint(params, rows, arg_max)

    def terms(self, params: Tree, rows: Rows) -> Terms:
        def fold(kernels: list[Kernel], fast: bool) -> Terms:
            def visit(tile: Tile) -> Terms:
                q, log_prob = _weighted_q(tile), self._log_densities(kernels[0], tile, kernels[0].view(tile.x))
                if fast and (base := self.log_base(tile)) is not None:
                    log_prob += base
                return Terms(
                    weights=-_expect(q, self._log_mixing(params, tile)).sum(),
                    components=-_expect(q, log_prob),
                    entropy=-jnp.sum(xlogy(q, jnp.where(q > 0, tile.q, 1))),
                    prior=jnp.zeros((), rows.dtype),
                )

            return rows.for_kernel(fast).sum(visit)

        sums = self.with_kernels([params], rows, fold, precise=True)
        return jax.tree.map(lambda term: term / rows.total, sums.replace(prior=-self.log_prior(params)))

    def update(self, params: Tree, rows: Rows, assign: Assign = posterior_assignment, **options: Any) -> Update:
        return super().update(params, rows, assign=assign, **options)

    def counts(self, stats: Statistics) -> tuple[Array, Tree]:
        mixing = stats.mixing or {"count": stats.components["count"]}
        return mixing["count"], mixing

    def centred(self, rows: Rows) -> Self:
        if self.exact:
            return self
        data = rows.data()
        weighting = Weighting(data.weights, rows.axis_name)
        gate = self.gate and self.gate.centred(data.gate, weighting)
        return self.replace(family=centred(self.family, data.x, weighting), gate=gate)

    # Starts.

    @property
    def starts(self) -> Starts:
        return MixtureStarts(self)

    def observations(self, rows: Rows) -> Observations:
        data = rows.data()
        return Observations(data.x, data.weights, None if data.labels is None else labels.favourites(data.labels))

    def blank(self, rows: Rows, key: Array) -> MixtureParams:
        data = rows.data()
        mixing = self.mixer.blank(data.gate, self.num_components, rows.dtype, jax.random.fold_in(key, 1))
        return self.constrain(MixtureParams(mixing, self.family.blank(data.x, data.weights, self.k, key)))

    # Parameters.

    def params(self, **values: Any) -> MixtureParams:
        """Parameters from `weights` (k,) or `gate`, and `components`. Values that are fixed whole may be left out."""
        name = "weights" if self.gate is None else "gate"
        values = {**(self.fixed or {}), **values}
        check_names(values, (name, "components"), "Mixture.params")
        components = self.family.params(values["components"], self.k)
        params = MixtureParams(self.mixer.params(values[name], self.num_components), components)
        return self.constrain(cast(params, float_type(components)))

    def mixing_values(self, params: MixtureParams) -> Values:
        return {params.value_names[0]: self.mixer.values(params.mixing)}

    def take(self, params: MixtureParams, index: Array) -> MixtureParams:
        """The components at `index`, in that order. A background stays last."""
        weighted = index if self.background is None else jnp.append(index, self.k)
        mixing = (self.gate or ConstantGate()).take(params.mixing, weighted)
        return MixtureParams(mixing, self.family.take(params.components, index))

    def given(self, data: Data) -> Tree:
        return super().given(data) if self.gate is None else Data(super().given(data), gate=data.gate)

    def sample(self, params: MixtureParams, n: int, key: Array, given: Tree) -> tuple[Tree, Array]:
        """With a gate, `given` is its inputs, or `Data(what the family is given, gate=inputs)`."""
        (which, what), m = jax.random.split(key), self.num_components
        if self.gate is None:
            z = jax.random.choice(which, m, (n,), p=jnp.exp(self.mixer.log_shares(params.mixing, m)))
        else:
            given, log_weights = self._gated(params, given, n)
            z = jax.random.categorical(which, log_weights, axis=0)
        x = self.family.sample(params.components, jnp.minimum(z, self.k - 1), what, given)
        if self.background is not None:
            x = jnp.where((z == self.k)[:, None], self.background.draw(jax.random.fold_in(key, 2), x), x)
        return x, z

    def distribution(self, params: MixtureParams, given: Tree) -> Distribution:
        if self.family.history:
            raise ValueError(
                f"A step of an {type(self.family).__name__} depends on those before it, so it has no distribution "
                "of its own. For the coming steps, use jaxem.forecast with an HMM."
            )
        if self.gate is None:
            log_weights = self.mixer.log_shares(params.mixing, self.num_components)
            log_weights = log_weights[None] if any(leaf.ndim for leaf in jax.tree.leaves(given)) else log_weights
        else:
            given, by_row = self._gated(params, given)
            log_weights = by_row.T
        names = tuple(params.column_names.items())
        law = MixtureDistribution(
            self.family, params.components, log_weights, given, background=self.background, names=names
        )
        _ = law.event_shape  # raises at once if the family is not given what it needs
        return law

    def _gated(self, params: MixtureParams, given: Tree, n: int | None = None) -> tuple[Tree, Array]:
        """What the family is given, and (m, n) log weights for the gate's inputs."""
        given, inputs = (given.x, given.gate) if isinstance(given, Data) else (None, given)
        sizes = {leaf.shape[:1] for leaf in jax.tree.leaves(inputs)}
        if len(sizes) != 1 or () in sizes or (n is not None and sizes != {(n,)}):
            raise ValueError(
                f"With a gate, pass its inputs for {n or 'some'} rows as given=; "
                "or given=jaxem.Data(covariates, gate=inputs) if the family needs covariates too."
            )
        tile = jax.tree.map(rows_last, self.mixer.observe(inputs, float_type(params)))
        return given, self.mixer.log_weights(params.mixing, tile)


class MixtureStarts(Starts):
    def guided(self, rows: Rows, guide: Guide) -> Rows:
        closed = jnp.tile(guide.closed, (len(rows.tiles.index), 1))
        weights = rows.tiles.weights if guide.weights is None else rows.tiles.weights * rows.tiled(guide.weights)
        tiled = Guide(rows.tiled(guide.owner), rows.tiled(guide.held), closed)
        return rows.replace(tiles=rows.tiles.replace(guide=tiled, weights=weights))

    def after_guide(self, params: MixtureParams, rows: Rows, key: Array) -> MixtureParams:
        if self.model.gate is not None:
            return params.replace(mixing=self.model.blank(rows, key).mixing)
        if self.model.background is None:
            return params
        logits = jax.nn.log_softmax(params.mixing.logits)
        return params.replace(mixing=WeightParams(logits.at[self.model.k].max(math.log(_OUTLIERS))))

    def subsample(self, params: Tree, rows: Rows, size: int, key: Array) -> Rows:
        observations, axis_name = self.model.observations(rows), rows.axis_name
        rarity = 1 / (jnp.exp(self.model.mixer.log_shares(params.mixing, self.model.num_components)) + 1 / rows.count)

        def assess(logits: Array, _: Tile) -> tuple[Array, Array]:
            q, log_prob = softmax(logits)
            return jnp.sum(q * rarity[:, None], 0), log_prob

        rare, log_prob = self.model.over_joint(params, rows, Rows.map, assess, precise=self.model.has_base(rows))
        scores = [rare, misfit(log_prob, observations, axis_name)]
        return self.model.prepare(
            draw(rows.data(), combine(scores, observations, axis_name), size, key, axis_name), rows.dtype
        )

    def assess(self, params: Tree, rows: Rows) -> tuple[Array, Array]:
        logits = self.model.map_joint(params, rows, lambda logits: logits, precise=True).T
        return jnp.sum(self.model.observations(rows).weights * softmax(logits)[1]), logits


def _weighted_q(tile: Tile) -> Array:
    return jnp.where(tile.weights[None] > 0, tile.q, 0) * tile.weights[None]


def _expect(q: Array, log_prob: Array) -> Array:
    """(m,) Σ q log p, with 0 · log 0 = 0 in the value and in the gradient."""
    return jnp.sum(q * jnp.where((q > 0) | jnp.isfinite(log_prob), log_prob, 0), 1)


def as_family(family: Any, k: Any) -> tuple[Any, Any]:
    """`(family, k)`, with a list of families made into one."""
    if isinstance(family, list | tuple):
        family = Unlike(list(family))
    if not isinstance(family, Unlike):
        return family, k
    if k is not None and k != len(family.families):
        raise ValueError(f"k is {k}, but the list holds {len(family.families)} families. Leave k out.")
    return family, len(family.families)


def checked_options(model: Any) -> dict[str, Any] | None:
    """Raise `ValueError` for options that make no sense. Returns `fixed` as arrays."""
    m = model.num_components
    if model.gate is not None and not isinstance(model.gate, Gate):
        raise ValueError(f"gate must be an instance such as jaxem.LinearGate(), not {model.gate!r}.")
    if model.background is not None:
        if not hasattr(model.background, "log_density"):
            raise ValueError(f"background must be jaxem.Uniform(low, high), not {model.background!r}.")
        if isinstance(model.family, Unlike):
            raise ValueError("With a list of families, put jaxem.Uniform(low, high) in the list, not in background.")
    if model.prior is not None:
        if not isinstance(model.prior, Dirichlet | DirichletProcess):
            raise ValueError(
                f"A mixture's prior is on its weights, so it must be a jaxem.priors.Dirichlet, not {model.prior!r}. "
                "Give other priors to the family."
            )
        if not isinstance(model.gate, ConstantGate | None):
            raise ValueError(f"{type(model.gate).__name__} has no weights for a Dirichlet prior to act on.")
        if np.shape(model.prior.concentration) not in ((), (m,)):
            raise ValueError(f"The prior needs one concentration, or {m}, not {np.shape(model.prior.concentration)}.")
    return None if model.fixed is None else _checked_fixed(model)


def _checked_fixed(model: Any) -> dict[str, Any]:
    if not isinstance(model.fixed, Mapping):
        raise ValueError(f"fixed must be a dict such as {{'weights': [0.5, 0.5]}}, not {model.fixed!r}.")
    check_names(model.fixed, ("weights", "components"), "fixed in Mixture", complete=False)
    fixed = dict(model.fixed)
    if "weights" in fixed:
        if model.gate is not None:
            raise ValueError("With a gate the weights depend on the row, so they cannot be fixed.")
        fixed["weights"] = checked_fixed(fixed["weights"], model.num_components)
    if "components" in fixed:
        fixed["components"] = checked_components(model.family, model.k, fixed["components"])
    return fixed
