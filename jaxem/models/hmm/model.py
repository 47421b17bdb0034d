"""Hidden Markov models: the component at each time step depends on the one before."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.arrays import Data, as_arrays
from jaxem.data.names import NamedParams
from jaxem.data.padding import Padded, Slack
from jaxem.data.rows import Rows
from jaxem.data.tiling import Tile, Use
from jaxem.models.components import Components, checked_components
from jaxem.models.distributions import MixtureDistribution
from jaxem.models.hmm import sequences
from jaxem.models.hmm.chain import NAMES, Chain, ChainParams, read_prior, read_table
from jaxem.models.hmm.layout import sequences_per_tile
from jaxem.models.hmm.passes import Pass, Paths, expected_chain
from jaxem.models.hmm.recursions import IMPOSSIBLE
from jaxem.models.hmm.sequences import Length, Sequences, flatten, length_of, present, unflatten
from jaxem.models.hmm.starts import ChainStarts, time_steps
from jaxem.numerics.checks import Faults, as_floats, check_names, positive_integer
from jaxem.numerics.control import across
from jaxem.numerics.metric import Preconditioner
from jaxem.numerics.pytree import Tree, cast, epsilon, float_type
from jaxem.protocols.components import Terms
from jaxem.protocols.distribution import Distribution
from jaxem.protocols.family import Values
from jaxem.protocols.model import Statistics
from jaxem.protocols.starts import Observations, Starts


class HMMParams(NamedParams):
    mixing: Any
    components: Any

    value_names = ("initial", "transition", "components")

    @property
    def initial(self) -> Array:
        """(k,) probabilities of the first state."""
        return self.mixing.initial

    @property
    def transition(self) -> Array:
        """(k, k) probabilities of moving from the row's state to the column's."""
        return self.mixing.transition


class HMM(Components):
    """A hidden Markov model with k states, whose EM is Baum-Welch (Baum, Petrie, Soules and Weiss, 1970).

        p(x, z) = initial[z_0] · Π_t transition[z_t−1, z_t] · Π_t p(x_t | component z_t)

    A row of the data is a sequence: x is (n, t, d), and (t, d) or (t,) is one sequence. The values are
    `initial` (k,), `transition` (k, k) and `components`.

    Attributes:
        family: The emissions.
        prior: A `priors.Dirichlet` on `initial` and on each row of `transition`, or a dict of them by name.
        fixed: Values to hold, by name. NaN entries stay free, and share what the fixed ones leave.
        num_active: Only this many of the states take part. It is traced, so one compiled fit serves every
            smaller k.
    """

    capacities = (4, 8, 12, 16)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prior is not None:
            self._set(prior=read_prior(self.prior, self.k))
        if self.fixed is not None:
            self._set(fixed=self._checked(self.fixed))

    def _checked(self, fixed: Any) -> dict[str, Any]:
        if not isinstance(fixed, Mapping):
            raise ValueError(f"fixed must be a dict from the names of values to the values, not {fixed!r}.")
        check_names(fixed, HMMParams.value_names, "fixed in HMM", complete=False)
        read_table(fixed, self.k, "fixed", partial=True)
        return {
            name: checked_components(self.family, self.k, value) if name == "components" else as_floats(value)
            for name, value in fixed.items()
        }

    @property
    def mixer(self) -> Chain:
        fixed = self.fixed or {}
        held = read_table(fixed, self.k, "fixed", partial=True) if set(fixed) & set(NAMES) else None
        return Chain(self.active, held, self.prior or {})

    # Data.

    def read(self, data: Any) -> Data:
        return super().read(sequences.stack_listed(self.family, data))

    def observe(self, data: Data, dtype: Any) -> Data:
        return sequences.observe(self.family, self.k, data, dtype)

    def row_faults(self, data: Data) -> Faults:
        return sequences.faults(self.family, self.active, data)

    def width(self, data: Data) -> int:
        step = jax.tree.map(lambda leaf: jnp.zeros((1, *leaf.shape[2:]), leaf.dtype), data.x)
        return length_of(data.x) * (4 * self.k + self.family.width(step, self.k))

    def padded(self, data: Data, slack: Slack) -> Padded:
        # A user's own init would take padded steps for real ones.
        return sequences.padded(data, slack) if self.exact else Padded(data)

    def cells(self, tile: Tile) -> Tree:
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -2).reshape(*leaf.shape[1:-1], -1), tile.x)

    def log_base(self, tile: Tile) -> Array | None:
        if (base := self.family.log_base(self.cells(tile))) is None:
            return None
        base = base.reshape(-1, len(tile.weights))
        return jnp.where(jnp.arange(len(base))[:, None] < tile.lengths[None], base, 0).sum(0)

    def prepare(
        self, data: Data, dtype: Any, axis_name: Any = None, most: int | None = None, use: Use = Use.MANY
    ) -> Sequences:
        data = self.observe(data, dtype)
        most = most or min(len(data.lengths), sequences_per_tile(length_of(data.x), self.k))
        rows = super().prepare(data, dtype, axis_name, most, use)
        weights, lengths = rows.tiles.weights, rows.tiles.lengths.astype(dtype)
        count, steps = across(
            lax.psum, (jnp.where(weights > 0, lengths, 0).sum(), jnp.sum(weights * lengths)), axis_name
        )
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
        """The shares one step after all states were equally likely."""
        reached = jnp.where(self.active[:, None], jnp.exp(self.mixer.log_probs(params.mixing)[1:]), 0).sum(0)
        return jnp.where(self.active, jnp.log(jnp.maximum(reached / reached.sum(), 1e-30)), -jnp.inf)

    def statistics(self, params: Tree, rows: Any, about: Tree = None) -> Statistics:
        chain = self.log_table(params, rows)

        def visit(tile: Tile) -> tuple[Array, Array, Tree]:
            work = Pass(self, rows, tile)
            marginals, counts, log_likelihood = work.expect(params, chain)
            return log_likelihood, counts, work.statistics(params if about is None else about, marginals)

        def of_kernel(kernels: Any, fast: bool) -> tuple[Array, Array]:
            return rows.base if fast else 0 * rows.base, jnp.sum(stats["count"] * kernels[0].rounding_error())

        log_likelihood, counts, stats = rows.sum(visit)
        base, rounding_error = self.with_kernels([params], rows, of_kernel)
        rounding_error += epsilon(rows.dtype) * (jnp.abs(log_likelihood) + 2 * rows.steps)
        stats = self.family.with_floor(stats, rows.floor)
        if rows.any_first:
            counts = counts.at[0].set(0)
        if rows.pseudo_count is not None:
            counts += rows.pseudo_count
        return Statistics(
            rows.total, log_likelihood + base + self.smoothing(params, rows), rounding_error, counts, stats
        )

    def value_and_gradient(self, params: Tree, rows: Any, at: Tree, **options: Any) -> tuple[Array, Tree]:
        value, gradient = jax.value_and_grad(self._expected_log_joint)(params, rows, params if at is None else at)
        return self.log_likelihood(params, rows) if at is None else value, gradient

    def _expected_log_joint(self, params: Tree, rows: Any, at: Tree) -> Array:
        chain, old_chain = self.log_table(params, rows), self.log_table(at, rows)

        def visit(tile: Tile) -> Array:
            work = Pass(self, rows, tile)
            marginals, counts, _ = work.expect(at, old_chain)
            return expected_chain(counts, chain) + work.expected_emissions(params, marginals).sum()

        return rows.sum(visit) + self.smoothing(params, rows)

    def log_likelihood(self, params: Tree, rows: Any) -> Array:
        return super().log_likelihood(params, rows) + self.smoothing(params, rows)

    def log_prob(self, params: Tree, rows: Any) -> Array:
        chain = self.log_table(params, rows)
        return rows.map(lambda tile: Pass(self, rows, tile).smooth(params, chain, precise=True)[1])

    def posterior(self, params: Tree, rows: Any) -> Paths:
        chain = self.log_table(params, rows)
        return rows.map(lambda tile: Pass(self, rows, tile).posterior(params, chain))

    def predict(self, params: Tree, rows: Any) -> Array:
        chain = self.log_table(params, rows)
        return rows.map(lambda tile: Pass(self, rows, tile).viterbi(params, chain))

    def filtered(self, params: Tree, rows: Any) -> Array:
        chain = self.log_table(params, rows)
        log_probs = rows.map(lambda tile: Pass(self, rows, tile).filtered(params, chain))
        return jnp.where(present(rows.data())[..., None], jnp.exp(log_probs), 0)

    def terms(self, params: HMMParams, rows: Any) -> Terms:
        chain = self.log_table(params, rows)
        sums = rows.sum(lambda tile: Pass(self, rows, tile).terms(params, chain))
        return jax.tree.map(lambda term: term / rows.total, sums.replace(prior=-self.log_prior(params)))

    def log_table(self, params: HMMParams, rows: Sequences) -> Array:
        table = self.mixer.log_probs(params.mixing)
        if not rows.any_first:
            return table
        return table.at[0].set(jax.nn.log_softmax(jnp.where(self.active, 0, IMPOSSIBLE).astype(table.dtype)))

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
        return time_steps(rows.data())

    def blank(self, rows: Rows, key: Array) -> HMMParams:
        observations, mixing = self.observations(rows), ChainParams(jnp.zeros((self.k + 1, self.k), rows.dtype))
        return self.constrain(HMMParams(mixing, self.family.blank(observations.x, observations.weights, self.k, key)))

    # Parameters.

    def params(self, **values: Any) -> HMMParams:
        """Parameters from `initial` (k,), `transition` (k, k) and `components`. Those fixed whole may be left out."""
        values = {**(self.fixed or {}), **values}
        check_names(values, HMMParams.value_names, "HMM.params")
        mixing = ChainParams.of(read_table(values, self.k, "HMM.params"))
        params = HMMParams(mixing, self.family.params(values["components"], self.k))
        return self.constrain(cast(params, float_type(params.components)))

    def mixing_values(self, params: HMMParams) -> Values:
        return {"initial": params.initial, "transition": params.transition}

    def take(self, params: HMMParams, index: Array) -> HMMParams:
        return HMMParams(params.mixing.take(index), self.family.take(params.components, index))

    def ruler(
        self, about: Tree, rows: Any, preconditioner: Preconditioner | None = None
    ) -> Callable[[Tree, Array], Array]:
        """With the first state too, whose share of the time steps only the data tell."""
        others = super().ruler(about, rows.replace(total=rows.steps), preconditioner)
        first = rows.total / rows.steps
        return lambda change, shares: (
            others(change, shares) + self.mixer.squared_length(about.mixing, change.mixing, 0 * shares, first)
        )

    # Drawing and forecasting.

    def last_states(self, params: HMMParams, rows: Any) -> Array:
        """(n, k) the log probabilities of each sequence's last state."""
        chain = self.log_table(params, rows)
        log_probs = rows.map(lambda tile: Pass(self, rows, tile).filtered(params, chain))
        return log_probs[jnp.arange(rows.size), rows.data().lengths - 1]

    def forecast(self, params: HMMParams, rows: Any, steps: int, given: Tree) -> Distribution:
        transition = self.log_table(params, rows)[1:]

        def advance(states: Array, _: None) -> tuple[Array, Array]:
            states = jax.nn.log_softmax(jax.nn.logsumexp(states[:, :, None] + transition, 1))
            return states, states

        log_weights = lax.scan(advance, self.last_states(params, rows), length=steps)[1].swapaxes(0, 1)
        given = sequences.for_each_step(given, rows.size, steps)
        return MixtureDistribution(self.family, params.components, log_weights, given)

    def read_given(self, given: Any) -> Tree:
        if given is None:
            raise ValueError("To sample from an HMM, pass given= the length, or the (n, t, ...) covariates or trials.")
        if isinstance(given, numbers.Number) or getattr(given, "ndim", None) == 0:
            return Length(positive_integer(given, "The length"))
        return as_arrays(given, "given")

    def given(self, data: Data) -> Tree:
        """What `sample` must be given to draw data of this shape."""
        given = self.family.given(flatten(data.x))
        return Length(length_of(data.x)) if given is None else unflatten(given, *present(data).shape)

    def sample(self, params: HMMParams, n: int, key: Array, given: Tree) -> tuple[Tree, Array]:
        if isinstance(given, Length):
            length, given = given.steps, None
        else:
            if n == 1 and all(leaf.ndim == 1 or len(leaf) > 1 for leaf in jax.tree.leaves(given)):
                given = jax.tree.map(lambda leaf: leaf[None], given)
            if any(leaf.ndim < 2 or len(leaf) != n for leaf in jax.tree.leaves(given)):
                shapes = jax.tree.map(jnp.shape, given)
                raise ValueError(f"given must be a length, or have shape (n, t, ...) with n = {n}, not {shapes}.")
            length, given = length_of(given), flatten(given)
        which, what = jax.random.split(key)
        z = self.mixer.sample(params.mixing, n, length, which)
        return unflatten(self.family.sample(params.components, z.reshape(-1), what, given), n, length), z
