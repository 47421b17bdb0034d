"""A Markov chain whose transitions depend on each step's inputs (Bengio and Frasconi, 1995).

Each state has a gate of its own, which gives the probabilities of the next state.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.models.gates import ConstantGate, WeightParams, logits_of
from jaxem.models.hmm.chain import read_probabilities, stack
from jaxem.models.hmm.recursions import IMPOSSIBLE
from jaxem.numerics.metric import Informed, Scaling, joined
from jaxem.numerics.pytree import Node, Params, Stats, Tree
from jaxem.numerics.user_code import map_values
from jaxem.priors import Dirichlet
from jaxem.protocols.family import Values
from jaxem.protocols.gate import Gate


class GatedParams(Params):
    """Attributes:
    first: Those of the first state.
    gate: The gate's, with a first axis for the state that is left.
    """

    first: WeightParams
    gate: Tree

    value_names = ("initial", "gate")

    @property
    def initial(self) -> Array:
        return self.first.weights


class GatedChain(Node, Informed):
    """What a model says of its chain, with the methods of `Chain`.

    Attributes:
        first: The distribution of the first state.
        priors: A `Dirichlet` whose (k, k) concentration has a row for each state's gate, or None.
    """

    active: Array
    first: ConstantGate
    gate: Gate
    priors: Dirichlet | None

    @classmethod
    def of(cls, gate: Gate, active: Array, initial: Array | None, priors: Mapping[str, Dirichlet]) -> "GatedChain":
        """`initial` holds the fixed probabilities of the first state."""
        first, rows = ConstantGate().replace(included=active, prior=priors.get("initial"), fixed=initial), None
        if (prior := priors.get("transition")) is not None:
            rows = prior.replace(concentration=jnp.broadcast_to(prior.concentration, (len(active), len(active))))
        return cls(active, first, gate.replace(included=active), rows)

    @property
    def exact(self) -> bool:
        return self.gate.exact

    def _each(self, method: Callable[..., Any], *by_state: Tree) -> Any:
        """`method(gate, *entries)` for each state that is left."""
        return jax.vmap(lambda prior, *own: method(self.gate.replace(prior=prior), *own))(self.priors, *by_state)

    # The step.

    def log_weights(self, params: GatedParams, inputs: Tree) -> Array:
        """The (k + 1, k, t) table of logs for a tile of inputs."""
        moves = self._each(lambda gate, own: gate.log_weights(own, inputs), params.gate)
        return _table(self._log_first(params)[:, None], moves)

    def log_probs(self, params: GatedParams) -> Array:
        """The (k + 1, k) table of a typical step, at least roughly."""
        moves = self._each(lambda gate, own: gate.log_shares(own, len(self.active)), params.gate)
        return _table(self._log_first(params), moves)

    def _log_first(self, params: GatedParams) -> Array:
        first = self.first.log_shares(params.first, len(self.active))
        return first if self.first.fixed is None else jnp.where(self.first.fixed == 0, IMPOSSIBLE, first)

    def sums(self, about: GatedParams, inputs: Tree, counts: Array) -> Stats:
        """The statistics of a tile, from its (k + 1, k, t) weighted counts."""
        moves = self._each(lambda gate, own, q: gate.sums(own, inputs, q) | {"count": q.sum(1)}, about.gate, counts[1:])
        return {"first": {"count": counts[0].sum(1)}, "gate": moves}

    def maximize(self, about: GatedParams, stats: Stats) -> GatedParams:
        moves = self._each(type(self.gate).maximize, about.gate, stats["gate"])
        return GatedParams(self.first.maximize(about.first, stats["first"]), moves)

    def information(self, about: GatedParams, stats: Stats) -> Any:
        moves: Any = Scaling(self.gate.exact)
        if isinstance(self.gate, Informed):
            moves = joined(self._each(type(self.gate).information, about.gate, stats["gate"]))
        return GatedParams(Scaling(exact=True), moves)  # type: ignore[arg-type]

    def log_prior(self, params: GatedParams) -> Array:
        moves = self._each(type(self.gate).log_prior, params.gate)
        return self.first.log_prior(params.first) + jnp.where(self.active, moves, 0).sum()

    def squared_length(self, about: GatedParams, change: GatedParams, shares: Array, first: Any = 0) -> Array:
        """For one time step, of which `first` begin a sequence."""
        rows = jnp.exp(self.log_probs(about))
        moves = self._each(type(self.gate).squared_length, about.gate, change.gate, rows[1:])
        return shares @ moves + first * self.first.squared_length(about.first, change.first, rows[0])

    # Parameters.

    def blank(self, inputs: Tree, dtype: Any, key: Array) -> GatedParams:
        k = len(self.active)
        moves = self._each(lambda gate, key: gate.blank(inputs, k, dtype, key), jax.random.split(key, k))
        return GatedParams(self.first.blank(None, k, dtype, key), moves)

    def loosen(self, params: GatedParams) -> GatedParams:
        return params.replace(gate=self._each(type(self.gate).loosen, params.gate))

    def constrain(self, params: GatedParams) -> GatedParams:
        return GatedParams(self.first.constrain(params.first), self._each(type(self.gate).constrain, params.gate))

    def params(self, values: Values) -> GatedParams:
        k = len(self.active)
        first = WeightParams(logits_of(read_probabilities(values["initial"], (k,), "initial in HMM.params")))
        return GatedParams(first, map_values(lambda own: self.gate.params(own, k), values["gate"], k))

    def values(self, params: GatedParams) -> Values:
        return {"initial": params.initial, "gate": self._each(type(self.gate).values, params.gate)}

    def num_params(self, params: GatedParams) -> Array:
        moves = self._each(type(self.gate).num_params, params.gate)
        return self.first.num_params(params.first) + jnp.where(self.active, moves, 0).sum()

    def take(self, params: GatedParams, index: Array) -> GatedParams:
        moves = jax.vmap(lambda own: self.gate.take(own, index))(jax.tree.map(lambda leaf: leaf[index], params.gate))
        return GatedParams(self.first.take(params.first, index), moves)


def _table(first: Array, moves: Array) -> Array:
    return jnp.maximum(stack(jnp.broadcast_to(first, moves.shape[1:]), moves), IMPOSSIBLE)
