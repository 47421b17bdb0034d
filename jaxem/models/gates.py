"""Mixing weights that depend on the row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.core.chart import Information, Informed, flatten_blocks, score_information, score_sums, usable_score
from jaxem.core.family import Faults, as_matrix, check_names
from jaxem.core.gate import Gate, from_mixture
from jaxem.core.kernel import Stats
from jaxem.core.linear import LinearParams, features, predictor, shear_of, steadied
from jaxem.core.options import positive_integer
from jaxem.core.pytree import Tree, cast, static
from jaxem.core.values import as_rows, as_value_tree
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


class LinearGate(Gate, Informed):
    """weights = softmax(intercept + coefficients · input), for (n, g) inputs (Dayton and Macready, 1988).

    The values are `intercept` (k,) and `coefficients` (k, g). Those of the first component are 0.
    """

    centre: Any = from_mixture()

    def log_weights(self, params: LinearParams, inputs: Array) -> Array:
        return self.normalize(predictor(params, inputs, self.centre))

    def sums(self, params: LinearParams, inputs: Array, q: Array) -> Stats:
        weights, rows, design = jnp.exp(self.log_weights(params, inputs)), q.sum(0), features(inputs, self.centre)
        residual = q - rows * weights
        spread = (weights[:, None] * design).reshape(-1, len(rows))
        # The blocks on the diagonal are summed apart, because p − p² would cancel.
        own = steadied(rows * weights * (1 - weights), residual)[:, None] * design
        return {"score": residual @ design.T, "own": own @ design.T, "cross": (rows * spread) @ spread.T}

    def information(self, about: LinearParams, stats: Stats) -> Information:
        m, f = stats["score"].shape
        same = jnp.eye(m, dtype=bool)[:, None, :, None]
        total = jnp.where(same, stats["own"][:, :, None], -stats["cross"].reshape(m, f, m, f)).reshape(m * f, m * f)
        order = _leaf_order(m, f)
        shear = None
        if self.centre is not None:
            shear = jnp.kron(jnp.eye(m, dtype=total.dtype), shear_of(self.centre))[order][:, order]
        return Information.of(total[order][:, order][None], stats["count"].sum()[None], order >= f, shear=shear)

    def maximize(self, about: LinearParams, stats: Stats) -> LinearParams:
        score = stats["score"].reshape(1, -1)[:, _leaf_order(*stats["score"].shape)]
        return self.information(about, stats).newton(about, score)

    def centred(self, mean: Array) -> "LinearGate":
        return self.replace(centre=mean)

    def width(self, inputs: Array, m: int) -> int:
        return 2 * m * (inputs.shape[1] + 2)

    def observe(self, inputs: Tree, dtype: Any) -> Array:
        return as_matrix(inputs, dtype, "LinearGate")

    def blank(self, inputs: Array, m: int, dtype: Any, key: Array) -> LinearParams:
        return LinearParams(jnp.zeros(m, dtype), jnp.zeros((m, inputs.shape[1]), dtype))

    def params(self, values: Any, m: int) -> LinearParams:
        return LinearParams.of(values, m, "LinearGate")

    def constrain(self, params: LinearParams) -> LinearParams:
        return jax.tree.map(lambda leaf: leaf - leaf[0], params)

    def num_params(self, params: LinearParams) -> int:
        return params.intercept[1:].size + params.coefficients[1:].size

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
        init: From a key and all rows of `Data.gate`, a theta: any pytree of unconstrained floats.
    """

    logits: Callable[[Tree, Tree], Array] = static()
    init: Callable[[Array, Tree], Tree] = static()

    def __post_init__(self) -> None:
        if not (callable(self.logits) and callable(self.init)):
            raise ValueError("CustomGate takes two functions: logits(theta, row) and init(key, inputs).")

    def _of_row(self, params: Tree, row: Tree) -> Array:
        return self.normalize(self.logits(params, row).astype(jax.tree.leaves(params)[0].dtype))

    def log_weights(self, params: Tree, inputs: Tree) -> Array:
        return jax.vmap(self._of_row, (None, -1), -1)(params, inputs)

    def sums(self, params: Tree, inputs: Tree, q: Array) -> Stats:
        def scores(row: Tree) -> Array:
            return flatten_blocks(jax.jacrev(self._of_row)(params, row), len(q)).T

        weights = q.sum(0) * jnp.exp(self.log_weights(params, inputs))
        pairs = jax.vmap(scores, -1, -1)(inputs).reshape(1, -1, q.size)
        return score_sums(pairs, q.reshape(1, -1), weights.reshape(1, -1))

    def information(self, about: Tree, stats: Stats) -> Information:
        return score_information(about, stats, stats["count"].sum()[None])

    def maximize(self, about: Tree, stats: Stats) -> Tree:
        return self.information(about, stats).newton(about, usable_score(stats, stats["count"].sum()[None]))

    def width(self, inputs: Tree, m: int) -> int:
        theta = jax.eval_shape(lambda inputs: self.init(jax.random.key(0), inputs), inputs)
        return m * (2 + sum(leaf.size for leaf in jax.tree.leaves(theta)))

    def observe(self, inputs: Tree, dtype: Any) -> Tree:
        return as_rows(inputs, dtype)

    def blank(self, inputs: Tree, m: int, dtype: Any, key: Array) -> Tree:
        theta = cast(self.init(key, inputs), dtype)
        shape = jnp.shape(jax.eval_shape(self.logits, theta, jax.tree.map(lambda leaf: leaf[0], inputs)))
        if shape != (m,):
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
