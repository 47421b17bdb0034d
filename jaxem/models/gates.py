"""Mixing weights: the same for every row, or a function of its inputs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.numerics.checks import Faults, as_floats, as_matrix, check_names, positive_integer
from jaxem.numerics.control import is_concrete, varying_like
from jaxem.numerics.design import Basis, Linear, LinearParams, Weighting, predictor
from jaxem.numerics.metric import Information, Informed
from jaxem.numerics.pytree import Params, Stats, Tree, cast, float_type, static
from jaxem.numerics.scores import score_information, score_sums
from jaxem.numerics.simplex import check_sums, maximize_shares, share_rest
from jaxem.numerics.softmax_regression import softmax_information, softmax_sums
from jaxem.numerics.user_code import as_rows, as_scalar, as_value_tree, call_user
from jaxem.protocols.gate import Gate, from_mixture

LEAST_SHARE = 1e-30  # keeps the logit of an empty component finite


class WeightParams(Params):
    logits: Array

    value_names = ("weights",)

    @property
    def weights(self) -> Array:
        return jax.nn.softmax(self.logits)


def logits_of(shares: Array) -> Array:
    return jnp.log(jnp.maximum(shares, LEAST_SHARE))


class ConstantGate(Gate):
    """The default gate, which reads nothing. Its parameters may have leading axes, as a `GroupGate`'s do."""

    exact = alike = True

    def log_weights(self, params: WeightParams, inputs: Tree) -> Array:
        return self.normalize(params.logits)[:, None]

    def log_shares(self, params: WeightParams, m: int) -> Array:
        return self.normalize(params.logits)

    def sums(self, params: WeightParams, inputs: Tree, q: Array) -> Stats:
        return {}

    def maximize(self, about: WeightParams, stats: Stats) -> WeightParams:
        count = stats["count"]
        count = count if self.prior is None else count + self.prior.counts(count)
        free = self._is_included() if self.fixed is None else self._is_included() & jnp.isnan(self.fixed)
        return about.replace(logits=maximize_shares(about.logits, count, free, LEAST_SHARE))

    def log_prior(self, params: WeightParams) -> Array | float:
        if self.prior is None:
            return 0.0
        included = jnp.broadcast_to(self._is_included(), params.logits.shape)
        return self.prior.log_prob(self.normalize(params.logits, -1), included).sum()

    def _is_included(self) -> Any:
        return True if self.included is None else self.included

    def width(self, inputs: Tree, m: int) -> int:
        return 0

    def observe(self, inputs: Tree, dtype: Any) -> Tree:
        if inputs is not None:
            raise ValueError("The data have gate inputs, but the mixture has no gate. Give it gate=jaxem.LinearGate().")
        return None

    def faults(self, inputs: Tree) -> Faults:
        return {}

    def blank(self, inputs: Tree, m: int, dtype: Any, key: Array) -> WeightParams:
        return WeightParams(jnp.zeros(m, dtype))

    def params(self, values: Any, m: int) -> WeightParams:
        return WeightParams(checked_logits(values, (m,)))

    def values(self, params: WeightParams) -> Any:
        return params.weights

    def constrain(self, params: WeightParams) -> WeightParams:
        """The free weights share what the fixed ones leave."""
        if self.fixed is None:
            return params
        free = jnp.isnan(self.fixed)
        shared = share_rest(params.logits, self.fixed, free & self._is_included(), LEAST_SHARE, -1e4)
        held = logits_of(jnp.nan_to_num(self.fixed).astype(shared.dtype))
        return params.replace(logits=jnp.where(free, shared, held))

    def num_params(self, params: WeightParams) -> Array | int:
        free = jnp.ones(params.logits.shape, bool) if self.fixed is None else jnp.isnan(self.fixed)
        return jnp.maximum(jnp.sum(free & jnp.broadcast_to(self._is_included(), free.shape), -1) - 1, 0).sum()

    def take(self, params: WeightParams, index: Array) -> WeightParams:
        return params.replace(logits=params.logits[..., index])

    def squared_length(self, about: WeightParams, change: WeightParams, shares: Array) -> Array:
        return jnp.sum(shares * change.logits**2)


def checked_logits(weights: Any, shape: tuple[int, ...]) -> Array:
    """The logits of a user's weights, which are scaled to sum to 1 along the last axis."""
    weights = as_floats(weights)
    if weights.shape != shape:
        raise ValueError(f"weights must have shape {shape}, but have shape {weights.shape}.")
    if is_concrete(weights):
        known = np.asarray(weights)
        if not (np.all(np.isfinite(known) & (known >= 0)) and np.all(known.sum(-1) > 0)):
            raise ValueError(f"weights must be at least 0 and have a positive sum, but are {weights}.")
    return logits_of(weights / weights.sum(-1, keepdims=True))


def checked_fixed(weights: Any, m: int) -> Array:
    """(m,) weights to hold, with NaN for those that stay free."""
    weights = as_floats(weights)
    if weights.shape not in ((), (m,)):
        raise ValueError(f"The fixed weights must have shape ({m},), but have shape {weights.shape}.")
    if is_concrete(weights):
        check_sums(known := np.broadcast_to(np.asarray(weights, float), m), "The fixed weights")
        if np.isnan(known).any() and np.nansum(known) >= 1:
            raise ValueError(f"The fixed weights must sum to less than 1 if some are NaN, but are {weights}.")
    return jnp.broadcast_to(weights, m)


class GroupParams(WeightParams):
    """`weights` (groups, k)."""


class GroupGate(ConstantGate):
    """Each group has its own `weights` (groups, k), fitted in closed form. `Data.gate` holds (n,) group numbers."""

    num_groups: int = static()

    def __post_init__(self) -> None:
        self._set(num_groups=positive_integer(self.num_groups, "num_groups"))

    def log_weights(self, params: WeightParams, inputs: Array) -> Array:
        return self.normalize(params.logits, -1).T[:, inputs.astype(jnp.int32)]

    def log_shares(self, params: WeightParams, m: int) -> Array:
        return self.normalize(jax.nn.logsumexp(self.normalize(params.logits, -1), 0))

    def sums(self, params: WeightParams, inputs: Array, q: Array) -> Stats:
        return {"groups": jax.ops.segment_sum(q.T, inputs.astype(jnp.int32), self.num_groups)}

    def maximize(self, about: WeightParams, stats: Stats) -> WeightParams:
        return super().maximize(about, {"count": stats["groups"]})

    def width(self, inputs: Array, m: int) -> int:
        return m

    def observe(self, inputs: Tree, dtype: Any) -> Array:
        inputs = as_matrix(inputs, dtype, "GroupGate")
        if inputs.shape[1] != 1:
            raise ValueError(f"GroupGate reads (n,) group numbers, but got shape {inputs.shape}.")
        return inputs[:, 0]

    def faults(self, inputs: Array) -> Faults:
        known = (inputs >= 0) & (inputs < self.num_groups) & (inputs == jnp.floor(inputs))
        return {f"has a group that is not a whole number from 0 to {self.num_groups - 1}": ~known}

    def blank(self, inputs: Array, m: int, dtype: Any, key: Array) -> GroupParams:
        return GroupParams(jnp.zeros((self.num_groups, m), dtype))

    def loosen(self, params: WeightParams) -> WeightParams:
        least = self.log_shares(params, params.logits.shape[1]) - 3
        return params.replace(logits=jnp.maximum(jax.nn.log_softmax(params.logits), least))

    def params(self, values: Any, m: int) -> GroupParams:
        check_names(values, ("weights",), "GroupGate")
        return GroupParams(checked_logits(values["weights"], (self.num_groups, m)))

    def values(self, params: WeightParams) -> Any:
        return {"weights": params.weights}

    def squared_length(self, about: WeightParams, change: WeightParams, shares: Array) -> Array:
        return jnp.sum(about.weights * change.logits**2) / self.num_groups


class LinearGate(Gate, Informed, Linear):
    """weights = softmax(intercept + coefficients · input), for (n, g) inputs (Dayton and Macready, 1988).

    The values are `intercept` (k,) and `coefficients` (k, g). Those of the first component are 0.
    """

    basis: Any = from_mixture()

    alike = True

    def log_weights(self, params: LinearParams, inputs: Array) -> Array:
        return self.normalize(predictor(params, inputs, self.basis))

    def _basis(self, params: LinearParams) -> Basis:
        free = jnp.ones((1, 1 + params.coefficients.shape[1]), bool)
        return Basis.plain(free, params.intercept.dtype) if self.basis is None else self.basis

    def sums(self, params: LinearParams, inputs: Array, q: Array) -> Stats:
        return softmax_sums(jnp.exp(self.log_weights(params, inputs)), self._basis(params).features(inputs), q)

    def information(self, about: LinearParams, stats: Stats) -> Information:
        return softmax_information(stats, stats["count"].sum(), self._basis(about))

    def maximize(self, about: LinearParams, stats: Stats) -> LinearParams:
        return self.information(about, stats).advance(about)

    def centred(self, inputs: Array, weighting: Weighting) -> "LinearGate":
        if self.basis is not None:
            return self
        return self.replace(basis=Basis.of(inputs, weighting, jnp.ones((1, 1 + inputs.shape[1]), bool)))

    def width(self, inputs: Array, m: int) -> int:
        return 2 * m * (inputs.shape[1] + 2)

    def observe(self, inputs: Tree, dtype: Any) -> Array:
        return as_matrix(inputs, dtype, "LinearGate")

    def blank(self, inputs: Array, m: int, dtype: Any, key: Array) -> LinearParams:
        return LinearParams(jnp.zeros(m, dtype), jnp.zeros((m, inputs.shape[1]), dtype))

    def params(self, values: Any, m: int) -> LinearParams:
        return LinearParams.of(values, m, "LinearGate")

    def constrain(self, params: LinearParams) -> LinearParams:
        return jax.tree.map(lambda leaf: leaf - leaf[:1], params)

    def num_params(self, params: LinearParams) -> Array | int:
        m = len(params.intercept) if self.included is None else self.included.sum()
        return (m - 1) * (1 + params.coefficients.shape[1])

    def take(self, params: LinearParams, index: Array) -> LinearParams:
        return self.constrain(jax.tree.map(lambda leaf: leaf[index], params))


class CustomGate(Gate, Informed):
    """weights = softmax(logits(theta, input)), as in a mixture of experts (Jacobs, Jordan, Nowlan and Hinton, 1991).

    Attributes:
        logits: From theta and one row of `Data.gate`, a (k,) array.
        init: From a key and all rows of `Data.gate`, a theta: any pytree of unconstrained floats, or a module.
        log_density: Given as `prior`. From theta, the log density of its prior.
    """

    logits: Callable[[Tree, Tree], Array] = static()
    init: Callable[[Array, Tree], Tree] = static()
    log_density: Callable[[Tree], Array] | None = static(default=None)

    def __init__(
        self,
        logits: Callable[[Tree, Tree], Array],
        init: Callable[[Array, Tree], Tree],
        *,
        prior: Callable[[Tree], Array] | None = None,
        log_density: Callable[[Tree], Array] | None = None,  # the field's own name, which `dataclasses.replace` passes
    ) -> None:
        if not (callable(logits) and callable(init) and (prior is None or callable(prior))):
            raise ValueError("CustomGate takes functions: logits(theta, row), init(key, inputs) and prior(theta).")
        self._set(logits=logits, init=init, log_density=prior or log_density, included=None, prior=None, fixed=None)

    def _logits(self, params: Tree, row: Tree) -> Array:
        return call_user("CustomGate's logits", self.logits, params, row)

    def _of_row(self, params: Tree, row: Tree) -> Array:
        return self.normalize(jnp.asarray(self._logits(params, row), float_type(params)))

    def theta(self, key: Array, inputs: Tree) -> Tree:
        """What `init` returns, with nothing but floats for leaves."""
        return as_value_tree(call_user("CustomGate's init", self.init, key, inputs), "What CustomGate's init returns")

    def log_weights(self, params: Tree, inputs: Tree) -> Array:
        logits = jax.vmap(self._logits, (None, -1), -1)(params, inputs)
        return self.normalize(jnp.asarray(logits, float_type(params)))

    def sums(self, params: Tree, inputs: Tree, q: Array) -> Stats:
        params = varying_like(params, q)
        log_weights, pull_back = jax.vjp(lambda params: self.log_weights(params, inputs), params)

        def scores_of(part: tuple[Tree, Array, Array]) -> tuple[Tree, Array, Array]:
            """For each pair of a component and a row. The squares are weighted by the gate, as in Fisher's scoring."""
            scores = jax.vmap(jax.jacrev(self._of_row), (None, -1), -1)(lax.stop_gradient(params), part[0])
            pairs = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -2), scores)
            return pairs, part[1].reshape(1, -1), (part[1].sum(0, keepdims=True) * jnp.exp(part[2])).reshape(1, -1)

        return score_sums(pull_back(q)[0], q.sum()[None], (inputs, q, log_weights), scores_of)

    def information(self, about: Tree, stats: Stats) -> Information:
        prior = None if self.log_density is None else self.log_prior
        return score_information(about, stats, stats["count"].sum()[None], prior)

    def maximize(self, about: Tree, stats: Stats) -> Tree:
        return self.information(about, stats).advance(about)

    def log_prior(self, params: Tree) -> Any:
        if self.log_density is None:
            return 0.0
        name = "CustomGate's prior"
        return as_scalar(name, call_user(name, self.log_density, params), float_type(params))

    def width(self, inputs: Tree, m: int) -> int:
        theta = jax.eval_shape(lambda inputs: self.theta(jax.random.key(0), inputs), inputs)
        return m * (2 + sum(leaf.size for leaf in jax.tree.leaves(theta)))

    def observe(self, inputs: Tree, dtype: Any) -> Tree:
        return as_rows(inputs, dtype)

    def blank(self, inputs: Tree, m: int, dtype: Any, key: Array) -> Tree:
        theta = cast(self.theta(key, inputs), dtype)
        logits = jax.eval_shape(self._logits, theta, jax.tree.map(lambda leaf: leaf[0], inputs))
        if (shape := getattr(logits, "shape", f"a {type(logits).__name__}")) != (m,):
            raise ValueError(f"CustomGate's logits must return shape ({m},) for one row, but returned {shape}.")
        return theta

    def params(self, values: Any, m: int) -> Tree:
        return as_value_tree(values)

    def values(self, params: Tree) -> Any:
        return params
