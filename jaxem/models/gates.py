"""Mixing weights that depend on the row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.core.chart import Information, Informed
from jaxem.core.family import Faults, as_matrix, check_names
from jaxem.core.gate import Gate, from_mixture
from jaxem.core.kernel import Stats
from jaxem.core.linear import Basis, Linear, LinearParams, Weighting, carried_back, predictor, steadied
from jaxem.core.options import positive_integer
from jaxem.core.pytree import Tree, cast, float_type, static
from jaxem.core.scores import score_information, score_sums, varying_like
from jaxem.core.values import as_rows, as_scalar, as_value_tree, call_user
from jaxem.models.weights import ConstantGate, WeightParams, checked_logits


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

    def log_weights(self, params: LinearParams, inputs: Array) -> Array:
        return self.normalize(predictor(params, inputs))

    def _basis(self, params: LinearParams) -> Basis:
        free = jnp.ones((1, 1 + params.coefficients.shape[1]), bool)
        return Basis.plain(free, params.intercept.dtype) if self.basis is None else self.basis

    def sums(self, params: LinearParams, inputs: Array, q: Array) -> Stats:
        weights, rows = jnp.exp(self.log_weights(params, inputs)), q.sum(0, keepdims=True)
        design, residual = self._basis(params).features(inputs), q - rows * weights
        spread = (weights[:, None] * design).reshape(-1, q.shape[1])
        # The blocks on the diagonal are summed apart, because p − p² would cancel.
        own = steadied(rows * weights * (1 - weights), residual)[:, None] * design
        return {"score": residual @ design[0].T, "own": own @ design[0].T, "cross": (rows * spread) @ spread.T}

    def information(self, about: LinearParams, stats: Stats) -> Information:
        m, f = stats["score"].shape
        order, same = _leaf_order(m, f), jnp.eye(m, dtype=bool)[:, None, :, None]

        def joined(own: Array, others: Any = 0) -> Array:
            """(1, m f, m f) in the order of the leaves, from the (m or 1, f, f) blocks on the diagonal."""
            return jnp.where(same, own[:, :, None], others).reshape(1, m * f, m * f)[:, order][:, :, order]

        total, score = joined(stats["own"], -stats["cross"].reshape(m, f, m, f)), stats["score"].reshape(1, -1)
        free, (forth, back, shear, open_) = (order >= f)[None], self._basis(about).maps()
        on_basis = Information.of(total, score[:, order], stats["count"].sum()[None], free)
        return carried_back(on_basis, joined(forth), joined(back), joined(shear), free & open_[:, order % f])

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


def _leaf_order(m: int, f: int) -> np.ndarray:
    """Where each entry of the leaves, all intercepts first, stands in a flattened (m, f) table."""
    table = np.arange(m * f).reshape(m, f)
    return np.r_[table[:, 0], table[:, 1:].ravel()]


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

    alike = False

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

    def num_params(self, params: Tree) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(params))

    def take(self, params: Tree, index: Array) -> Tree:
        raise ValueError("The components behind a CustomGate cannot be reordered: its parameters are opaque.")
