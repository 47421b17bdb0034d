"""Hidden Markov models: the component at each time step depends on the one before."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.arrays import Data, as_arrays
from jaxem.data.names import NamedParams
from jaxem.data.padding import Padded, Slack
from jaxem.data.rows import Rows
from jaxem.data.tiling import Tile, Use
from jaxem.models.components import Components, checked_components
from jaxem.models.gates import ConstantGate
from jaxem.models.hmm import generation, sequences
from jaxem.models.hmm.chain import NAMES, Chain, ChainParams, read_prior, read_table
from jaxem.models.hmm.feedback import refuse_nested
from jaxem.models.hmm.gated import GatedChain, GatedParams
from jaxem.models.hmm.layout import sequences_per_tile
from jaxem.models.hmm.mixtures import Mixtures
from jaxem.models.hmm.packing import Steps, StepTerms, at_ends, step_weights, steps_of
from jaxem.models.hmm.passes import Pass, Paths
from jaxem.models.hmm.recursions import IMPOSSIBLE
from jaxem.models.hmm.sequences import Length, Sequences, flatten, length_of, unflatten
from jaxem.models.hmm.starts import ChainStarts, time_steps
from jaxem.models.mixture import Mixture
from jaxem.numerics.checks import Faults, as_floats, check_names, positive_integer
from jaxem.numerics.control import across
from jaxem.numerics.design import Weighting
from jaxem.numerics.metric import Preconditioner
from jaxem.numerics.pytree import Tree, cast, epsilon, float_type
from jaxem.protocols.components import Terms
from jaxem.protocols.distribution import Distribution
from jaxem.protocols.family import Values
from jaxem.protocols.gate import Gate
from jaxem.protocols.model import Statistics
from jaxem.protocols.starts import Observations, Starts


class HMMParams(NamedParams):
    mixing: Any
    components: Any

    @property
    def value_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*self.mixing.value_names, "components")

    @property
    def initial(self) -> Array:
        """(k,) probabilities of the first state."""
        return self.mixing.initial

    @property
    def transition(self) -> Array:
        """(k, k) probabilities of moving from the row's state to the column's."""
        if "transition" not in self.value_names:
            raise AttributeError("With a gate the transitions depend on the step. Its parameters are params.gate.")
        return self.mixing.transition

    @property
    def gate(self) -> Tree:
        """The gate's parameters, with a first axis for the state that is left."""
        if "gate" not in self.value_names:
            raise AttributeError("This HMM has no gate. Its transitions are params.transition.")
        return self.mixing.gate


class HMM(Components):
    """A hidden Markov model with k states, whose EM is Baum-Welch (Baum, Petrie, Soules and Weiss, 1970).

        p(x, z) = initial[z_0] · Π_t transition[z_t−1, z_t] · Π_t p(x_t | component z_t)

    A row of the data is a sequence: x is (n, t, d), and (t, d) or (t,) is one sequence. The values are
    `initial` (k,), `transition` (k, k) and `components`.

    Attributes:
        family: The emissions. With a `Mixture` of m components each state emits from a mixture of its own, and
            `components` holds the mixture's values with a first axis for the state.
        gate: Makes the transitions into each step depend on `Data.gate` at that step. Its values `gate` replace
            `transition`, and have a first axis for the state that is left.
        prior: A `priors.Dirichlet` on `initial` and on each row of `transition`, or a dict of them by name.
        fixed: Values to hold, by name. NaN entries stay free, and share what the fixed ones leave.
        num_active: Only this many of the states take part. It is traced, so one compiled fit serves every
            smaller k.
    """

    family: Any
    _: dataclasses.KW_ONLY
    gate: Gate | None = None

    capacities = (4, 8, 12, 16)

    def __post_init__(self) -> None:
        if isinstance(self.family, Mixture):
            self._set(family=Mixtures(self.family))
        super().__post_init__()
        refuse_nested(self.family)
        if self.m > 1 and self.num_active is not None:
            raise ValueError("An HMM whose states emit from mixtures takes no num_active.")
        if not isinstance(self.gate, Gate | None):
            raise ValueError(f"gate must be an instance such as jaxem.LinearGate(), not {self.gate!r}.")
        if self.prior is not None:
            self._set(prior=read_prior(self.prior, self.k))
            if "transition" in self.prior and not isinstance(self.gate, ConstantGate | None):
                raise ValueError(
                    f"{type(self.gate).__name__} has no transitions for a Dirichlet prior to act on. "
                    "For the first state alone, pass prior={'initial': ...}."
                )
        if self.fixed is not None:
            self._set(fixed=self._checked(self.fixed))

    def _checked(self, fixed: Any) -> dict[str, Any]:
        if not isinstance(fixed, Mapping):
            raise ValueError(f"fixed must be a dict from the names of values to the values, not {fixed!r}.")
        check_names(fixed, (*NAMES, "components"), "fixed in HMM", complete=False)
        if "transition" in fixed and self.gate is not None:
            raise ValueError("With a gate the transitions depend on the step, so they cannot be fixed.")
        read_table(fixed, self.k, "fixed", partial=True)
        return {
            name: checked_components(self.family, self.k, value) if name == "components" else as_floats(value)
            for name, value in fixed.items()
        }

    @property
    def m(self) -> int:
        """The number of components in each state."""
        return self.family.mixture.k if isinstance(self.family, Mixtures) else 1

    @property
    def num_components(self) -> int:
        return self.k * self.m

    @property
    def num_fitted(self) -> int:
        return self.k * self.m

    @property
    def can_widen(self) -> bool:
        return super().can_widen and self.m == 1 and (self.gate is None or self.gate.alike)

    @property
    def interchangeable(self) -> bool:
        return self.gate is None and super().interchangeable

    @property
    def exact(self) -> bool:
        return super().exact and (self.gate is None or self.gate.exact)

    @property
    def mixer(self) -> Any:
        fixed, active = self.fixed or {}, self.active[: self.k]
        if self.gate is not None:
            return GatedChain.of(self.gate, active, fixed.get("initial"), self.prior or {})
        held = read_table(fixed, self.k, "fixed", partial=True) if set(fixed) & set(NAMES) else None
        return Chain(active, held, self.prior or {})

    # Data.

    def read(self, data: Any) -> Data:
        return super().read(sequences.stack_listed(self.family, data))

    def observe(self, data: Data, dtype: Any) -> Data:
        return sequences.observe(self.family, self.k, data, dtype, self.gate)

    def row_faults(self, data: Data) -> Faults:
        return sequences.faults(self.family, self.active[: self.k], data, self.gate)

    def step_width(self, x: Tree, inputs: Tree) -> int:
        """Roughly how many numbers the family and the gate hold for each step, from some steps' x and inputs."""
        return self.family.width(x, self.k) + (0 if self.gate is None else self.k * self.gate.width(inputs, self.k))

    @property
    def _recursion_width(self) -> int:
        """The numbers for each step in the largest array of a recursion."""
        return self.k if self.gate is None else self.k * (self.k + 1)

    def width(self, data: Data) -> int:
        step = jax.tree.map(lambda leaf: jnp.zeros((1, *leaf.shape[2:]), leaf.dtype), (data.x, data.gate))
        return length_of(data.x) * (4 * self._recursion_width + self.step_width(*step))

    def padded(self, data: Data, slack: Slack) -> Padded:
        return sequences.padded(data, slack, packs=True)

    def cells(self, tile: Tile) -> Tree:
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -2).reshape(*leaf.shape[1:-1], -1), tile.x)

    def log_base(self, tile: Tile) -> Array | None:
        if (base := self.family.log_base(self.cells(tile))) is None:
            return None
        base = base.reshape(-1, len(tile.weights))
        if isinstance(tile.lengths, Steps):
            return jnp.sum(base * tile.lengths.weights, 0)
        return jnp.where(jnp.arange(len(base))[:, None] < tile.lengths[None], base, 0).sum(0)

    def prepare(
        self, data: Data, dtype: Any, axis_name: Any = None, most: int | None = None, use: Use = Use.MANY
    ) -> Sequences:
        data = self.observe(data, dtype)
        most = most or min(
            len(jax.tree.leaves(data.x)[0]), sequences_per_tile(length_of(data.x), self._recursion_width)
        )
        rows = super().prepare(data, dtype, axis_name, most, use)
        weights, lengths = rows.tiles.weights, rows.tiles.lengths
        if isinstance(lengths, Steps):
            each = step_weights(data := rows.data())
            begins = (data.lengths.position == 0).at[:, 0].set(True)
            rows = rows.replace(total=jnp.where(begins, each, 0).sum())
            count, steps = jnp.sum(each > 0).astype(dtype), each.sum()
        else:
            count, steps = (
                jnp.where(weights > 0, lengths, 0).astype(dtype).sum(),
                jnp.sum(weights * lengths.astype(dtype)),
            )
        count, steps = across(lax.psum, (count, steps), axis_name)
        return Sequences(**vars(rows.replace(count=count)), steps=steps)

    def check_q(self, q: Tree, rows: Any) -> Paths:
        n, length, k = rows.size, rows.length, self.k
        expected = {"marginals": (n, length, k), "pairs": (n, length - 1, k, k)}
        parts = {name: q.get(name) if isinstance(q, Mapping) else getattr(q, name, None) for name in expected}
        if (found := {name: None if part is None else jnp.shape(part) for name, part in parts.items()}) != expected:
            raise ValueError(f"An HMM's q must have the parts {expected}, as from e_step, but has {found}.")
        return cast(Paths(**parts), rows.dtype)

    # Passes.

    def log_shares(self, params: HMMParams) -> Array:
        """The shares of the states, one step after all were equally likely."""
        active = self.active[: self.k]
        reached = jnp.where(active[:, None], jnp.exp(self.mixer.log_probs(params.mixing)[1:]), 0).sum(0)
        return jnp.where(active, jnp.log(jnp.maximum(reached / reached.sum(), 1e-30)), -jnp.inf)

    def statistics(self, params: Tree, rows: Any, about: Tree = None) -> Statistics:
        about = params if about is None else about

        def visit(tile: Tile) -> tuple[Array, Tree, Tree]:
            work = Pass(self, rows, tile)
            marginals, counts, log_likelihood = work.expect(params)
            return log_likelihood, work.chain_statistics(about, counts), work.statistics(params, about, marginals)

        def of_kernel(kernels: Any, fast: bool) -> tuple[Array, Array]:
            return rows.base if fast else 0 * rows.base, jnp.sum(stats["count"] * kernels[0].rounding_error())

        log_likelihood, counts, stats = rows.sum(visit)
        base, rounding_error = self.with_kernels([params], rows, of_kernel)
        rounding_error += epsilon(rows.dtype) * (jnp.abs(log_likelihood) + 2 * rows.steps)
        stats = self.family.with_floor(stats, rows.floor)
        if rows.pseudo_count is not None:
            counts += rows.pseudo_count
        return Statistics(
            rows.total, log_likelihood + base + self.smoothing(params, rows), rounding_error, counts, stats
        )

    def value_and_gradient(self, params: Tree, rows: Any, at: Tree, **options: Any) -> tuple[Array, Tree]:
        value, gradient = jax.value_and_grad(self._expected_log_joint)(params, rows, params if at is None else at)
        return self.log_likelihood(params, rows) if at is None else value, gradient

    def _expected_log_joint(self, params: Tree, rows: Sequences, at: Tree) -> Array:
        def visit(tile: Tile) -> Array:
            work = Pass(self, rows, tile)
            marginals, counts, _ = work.expect(at)
            return work.expected_chain(params, counts) + work.expected_emissions(params, marginals).sum()

        return rows.sum(visit) + self.smoothing(params, rows)

    def log_likelihood(self, params: Tree, rows: Sequences) -> Array:
        def visit(tile: Tile) -> Array:
            work = Pass(self, rows, tile)
            return work.log_likelihood(work.smooth(params, precise=True))

        return rows.sum(visit) + self.smoothing(params, rows)

    def log_prob(self, params: Tree, rows: Any) -> Any:
        def visit(tile: Tile) -> Any:
            work = Pass(self, rows, tile)
            evidence = work.smooth(params, precise=True).evidence
            packed = isinstance(tile.lengths, Steps)
            return StepTerms(work.layout.join(evidence)) if packed else work.layout.total(evidence)

        return rows.map(visit)

    def posterior(self, params: Tree, rows: Sequences) -> Paths:
        return rows.map(lambda tile: Pass(self, rows, tile).posterior(params))

    def log_posterior(self, params: Tree, rows: Any) -> Array:
        return rows.map(lambda tile: Pass(self, rows, tile, in_logs=True).log_posterior(params))

    def predict(self, params: Tree, rows: Any) -> Array:
        return rows.map(lambda tile: Pass(self, rows, tile, in_logs=True).viterbi(params))

    def filtered(self, params: Tree, rows: Any) -> Array:
        return jnp.exp(self._log_filtered(params, rows))

    def _log_filtered(self, params: Tree, rows: Sequences) -> Array:
        return rows.map(lambda tile: Pass(self, rows, tile, in_logs=True).filtered(params))

    def terms(self, params: HMMParams, rows: Any) -> Terms:
        sums = rows.sum(lambda tile: Pass(self, rows, tile).terms(params))
        return jax.tree.map(lambda term: term / rows.total, sums.replace(prior=-self.log_prior(params)))

    def log_table(self, params: HMMParams, rows: Sequences, inputs: Tree = None) -> Array:
        """The chain's (k + 1, k) table of logs; (k + 1, k, t) for a tile of a gate's inputs."""
        table = self.mixer.log_probs(params.mixing) if inputs is None else self.mixer.log_weights(params.mixing, inputs)
        if not rows.any_first:
            return table
        even = jax.nn.log_softmax(jnp.where(self.active[: self.k], 0, IMPOSSIBLE).astype(table.dtype))
        return table.at[0].set(even if inputs is None else even[:, None])

    def smoothing(self, params: HMMParams, rows: Sequences) -> Array | float:
        """What a sample's pseudo-counts add to its log-likelihood, so that EM on it stays monotone."""
        if rows.pseudo_count is None:
            return 0.0
        return rows.pseudo_count * jnp.where(self.mixer.free, self.mixer.log_probs(params.mixing), 0).sum()

    # Starts.

    @property
    def starts(self) -> Starts:
        return ChainStarts(self)

    def observations(self, rows: Rows) -> Observations:
        steps = time_steps(rows.data())
        return steps if self.m == 1 else steps.replace(labels=None)  # a label names a state, and no component

    def blank(self, rows: Rows, key: Array) -> HMMParams:
        observations = self.observations(rows)
        x, inputs, weights = observations.x, flatten(rows.data().gate), observations.weights
        if not self.exact:  # a user's own init sees no weights, so the real steps in turn take the place of padding
            real, place = weights > 0, jnp.arange(len(weights))
            place = jnp.where(real, place, jnp.nonzero(real, size=len(real))[0][place % real.sum()])
            x, inputs = jax.tree.map(lambda leaf: leaf[place], (x, inputs))
        mixing = self.mixer.blank(inputs, rows.dtype, jax.random.fold_in(key, 1))
        return self.constrain(HMMParams(mixing, self.family.blank(x, weights, self.k, key)))

    # Parameters.

    def params(self, **values: Any) -> HMMParams:
        """Parameters from `initial`, `transition` or `gate`, and `components`. Those fixed whole may be left out."""
        values = {**(self.fixed or {}), **values}
        names = (ChainParams if self.gate is None else GatedParams).value_names
        check_names(values, (*names, "components"), "HMM.params")
        params = HMMParams(self.mixer.params(values), self.family.params(values["components"], self.k))
        return self.constrain(cast(params, float_type(params.components)))

    def mixing_values(self, params: HMMParams) -> Values:
        return self.mixer.values(params.mixing)

    def take(self, params: HMMParams, index: Array) -> HMMParams:
        chain = Chain if self.gate is None else self.mixer  # making a `Chain` would compile, in a plain call
        return HMMParams(chain.take(params.mixing, index), self.family.take(params.components, index))

    # Coordinates that are free of the data's units.

    def centred(self, rows: Rows) -> Self:
        if self.gate is None or self.gate.exact:
            return super().centred(rows)
        weighting = Weighting(self.observations(rows).weights, rows.axis_name)
        return super().centred(rows).replace(gate=self.gate.centred(flatten(rows.data().gate), weighting))

    def squared_length(self, about: Tree, change: Tree, shares: Array) -> Array:
        mixing = self.mixer.squared_length(about.mixing, change.mixing, shares.reshape(self.k, self.m).sum(1))
        return mixing + self.family.squared_length(about.components, change.components, shares)

    def ruler(
        self, about: Tree, rows: Any, preconditioner: Preconditioner | None = None
    ) -> Callable[[Tree, Array], Array]:
        """With the first state too, whose share of the time steps only the data tell."""
        others = super().ruler(about, rows.replace(total=rows.steps), preconditioner)
        first, none = rows.total / rows.steps, jnp.zeros(self.k, rows.dtype)
        return lambda change, shares: (
            others(change, shares) + self.mixer.squared_length(about.mixing, change.mixing, none, first)
        )

    # Drawing and forecasting.

    def read_given(self, given: Any) -> Tree:
        if self.gate is None and given is None:
            raise ValueError("To sample from an HMM, pass given= the length, or the (n, t, ...) covariates or trials.")
        if self.gate is None and (isinstance(given, numbers.Number) or getattr(given, "ndim", None) == 0):
            return Length(positive_integer(given, "The length"))
        self.check_given(given := as_arrays(given, "given"))
        return given

    def check_given(self, given: Tree) -> None:
        generation.check_inputs(self, given)

    def given(self, data: Data) -> Tree:
        """What `sample` must be given to draw data of this shape."""
        given = unflatten(self.family.given(flatten(data.x)), *steps_of(data).position.shape)
        if self.gate is not None:
            return Data(given, gate=data.gate)
        return Length(length_of(data.x)) if given is None else given

    def sample(self, params: HMMParams, n: int, key: Array, given: Tree) -> tuple[Tree, Array]:
        return generation.sample(self, params, n, key, given)

    def forecast(self, params: HMMParams, rows: Any, steps: int, given: Tree) -> Distribution:
        data = rows.data()
        x, states = at_ends(data, (data.x, self._log_filtered(params, rows)))
        return generation.forecast(self, params, x, states, steps, given)
