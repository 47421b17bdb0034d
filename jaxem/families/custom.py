"""A family from a user's log density."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.numerics.checks import check_names
from jaxem.numerics.control import varying_like
from jaxem.numerics.metric import Information, Informed, flatten_blocks
from jaxem.numerics.pytree import Stats, Tree, cast, epsilon, float_type, static
from jaxem.numerics.scores import score_information, score_sums
from jaxem.numerics.user_code import Constant, as_rows, as_scalar, as_value_tree, call_user
from jaxem.protocols.family import Estimate, Family, GuardedKernel, Kernel, Values

_View = tuple[Tree, Array, Callable[[Array], Tree]]
"""A tile, its (k, t) log densities, and the function from their weights to the gradient."""


@jax.custom_jvp
def _with_derivatives(value: Array, twin: Array) -> Array:
    """`value` with the derivatives of `twin`, which is therefore computed only if they are taken."""
    return value


_with_derivatives.defjvp(lambda primals, tangents: (_with_derivatives(*primals), tangents[1]))


class CustomKernel(GuardedKernel):
    """Its statistics are the sums of each row's score and of its square."""

    function: Callable[[Tree, Tree], Array] = static()
    params: Tree

    def _of_row(self, theta: Tree, row: Tree) -> Array:
        name = "CustomFamily's log_prob"
        return as_scalar(name, call_user(name, self.function, theta, row), float_type(theta))

    def _of_tile(self, params: Tree, x: Tree) -> Array:
        return jax.vmap(jax.vmap(self._of_row, (None, -1)), (0, None))(params, x)

    def view(self, x: Tree) -> _View:
        """One evaluation serves the E-step and the gradient."""
        params = varying_like(self.params, jax.tree.leaves(x)[0])
        return x, *jax.vjp(lambda params: self._of_tile(params, x), params)

    def log_prob(self, view: _View) -> Array:
        if not self.guarded:
            return view[1]
        x, seen = view[0], lax.stop_gradient(view[1])

        def twin(theta: Tree, finite: Array) -> Array:
            # A row of density 0 would turn the whole gradient into NaN, even with weight 0. Another stands in.
            donor = jnp.argmax(finite)
            rows = jax.tree.map(lambda c: jnp.where(jnp.broadcast_to(finite, c.shape), c, c[..., donor, None]), x)
            theta = jax.tree.map(lambda leaf: jnp.where(finite.any(), leaf, lax.stop_gradient(leaf)), theta)
            return jnp.where(finite, jax.vmap(self._of_row, (None, -1))(theta, rows), 0)

        return _with_derivatives(seen, jax.vmap(twin)(self.params, jnp.isfinite(seen)))

    def sums(self, view: _View, q: Array) -> Stats:
        (x, _, pull_back), params = view, varying_like(lax.stop_gradient(self.params), q)

        def scores_of(part: tuple[Tree, Array]) -> tuple[Tree, Array, Array]:
            of_rows = jax.vmap(jax.grad(self._of_row), (None, -1), -1)
            return jax.vmap(of_rows, (0, None))(params, part[0]), part[1], part[1]

        return score_sums(pull_back(q)[0], q.sum(1), (x, q), scores_of) | {"count": q.sum(1)}

    def rounding_error(self) -> float:
        return 2 * epsilon(float_type(self.params))


class CustomFamily(Family, Informed):
    """Components with any differentiable log density. The values are whatever `init` returns, with a leading k axis.

    Steps are scaled by the spread of the rows' scores, so units do not matter. `prior` is a function from one
    component's theta to its log density. `fixed` takes the keys of a dict theta. With `missing=True`, NaN is passed
    on to `log_prob`.

    Attributes:
        log_prob: From one component's theta and one row, a scalar. A lone 1-D array is one column.
        init: From a key and all rows, a theta: any pytree of unconstrained floats, or a module.
        sampler: Given as `sample`. From a key and a theta, and the row's entry of `given` if there is one, a row.
    """

    log_prob: Callable[[Tree, Tree], Array] = static()
    init: Callable[[Array, Tree], Tree] = static()
    sampler: Callable[..., Tree] | None = static(default=None)

    exact = False

    def __init__(
        self,
        log_prob: Callable[[Tree, Tree], Array],
        init: Callable[[Array, Tree], Tree],
        sample: Callable[..., Tree] | None = None,
        *,
        prior: Callable[[Tree], Array] | None = None,
        fixed: Mapping[str, Any] | None = None,
        missing: bool = False,
        sampler: Callable[..., Tree] | None = None,  # the field's own name, which `dataclasses.replace` passes
    ) -> None:
        if not (callable(log_prob) and callable(init) and (sample is None or callable(sample))):
            raise ValueError("CustomFamily takes functions: log_prob(theta, row), init(key, x) and sample(key, theta).")
        if not isinstance(fixed, Mapping | None):
            raise ValueError(f"fixed must be a dict with some of the keys of theta, not {fixed!r}.")
        if prior is not None and not callable(prior):
            raise ValueError(f"CustomFamily's prior must be a function from theta to its log density, not {prior!r}.")
        prior = prior if isinstance(prior, Constant | None) else Constant(prior)
        fixed = None if fixed is None else as_value_tree(dict(fixed))
        self._set(log_prob=log_prob, init=init, sampler=sample or sampler, prior=prior, fixed=fixed, missing=missing)

    def kernel(self, params: Tree) -> Kernel:
        return CustomKernel(self.log_prob, params)

    def information(self, about: Tree, stats: Stats) -> Information:
        free = flatten_blocks(jax.tree.map(jnp.isnan, self._pins(about)), len(stats["count"]))
        prior = None if self.prior is None else lambda params: self.log_prior(params).sum()
        return score_information(about, stats, stats["count"], prior, free)

    def maximize(self, about: Tree, stats: Stats) -> Estimate:
        return Estimate(self.information(about, stats).advance(about))

    def log_prior(self, params: Tree) -> Any:
        if self.prior is None:
            return 0.0
        name = "CustomFamily's prior"
        return jax.vmap(lambda theta: as_scalar(name, call_user(name, self.prior, theta), float_type(theta)))(params)

    def theta(self, key: Array, x: Tree) -> Tree:
        """What `init` returns, with nothing but floats for leaves."""
        return as_value_tree(call_user("CustomFamily's init", self.init, key, x), "What CustomFamily's init returns")

    def width(self, x: Tree, k: int) -> int:
        theta = jax.eval_shape(lambda x: self.theta(jax.random.key(0), x), x)
        cells = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(x))
        return k * (1 + cells + sum(leaf.size for leaf in jax.tree.leaves(theta)))

    def observe(self, x: Tree, dtype: Any) -> Tree:
        return as_rows(x, dtype)

    def sample(self, params: Tree, z: Array, key: Array, given: Tree) -> Tree:
        if (sampler := self.sampler) is None:
            raise ValueError("To sample from a CustomFamily, give it sample=, a function of a key and a theta.")

        def one(row: tuple[Array, Array, Tree]) -> Tree:
            key, component, known = row
            theta = jax.tree.map(lambda leaf: leaf[component], params)
            return call_user("CustomFamily's sample", sampler, key, theta, *([] if known is None else [known]))

        return lax.map(one, (jax.random.split(key, len(z)), z, given), batch_size=1024)

    def blank(self, x: Tree, weights: Array, k: int, key: Array) -> Tree:
        params = jax.vmap(lambda key: cast(self.theta(key, x), weights.dtype))(jax.random.split(key, k))
        if not jax.tree.leaves(params):
            raise ValueError("CustomFamily's init must return the parameters of one component, but returned none.")
        return params

    def params(self, values: Values, k: int) -> Tree:
        params = as_value_tree(values)
        if any(leaf.shape[:1] != (k,) for leaf in jax.tree.leaves(params)):
            shapes = jax.tree.map(jnp.shape, params)
            raise ValueError(f"Each value of a CustomFamily needs a leading axis of length {k}, but got {shapes}.")
        return params

    def values(self, params: Tree) -> Values:
        return params

    def num_params(self, params: Tree) -> Array:
        return jnp.asarray(sum(jnp.isnan(pin).sum() for pin in jax.tree.leaves(self._pins(params))))

    def constrain(self, params: Tree, k: int) -> Tree:
        if not self.fixed:
            return params
        return jax.tree.map(lambda free, pin: jnp.where(jnp.isnan(pin), free, pin), params, self._pins(params))

    def _pins(self, params: Tree) -> Tree:
        """The fixed values in the shape of the parameters, with NaN for free."""
        pins = jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.nan), params)
        if not self.fixed:
            return pins
        if not isinstance(params, dict):
            raise ValueError("fixed names keys of theta, so CustomFamily's init must return a dict.")
        check_names(self.fixed, params, "fixed in CustomFamily", complete=False)

        def spread(pin: Array, part: Tree) -> Tree:
            return jax.tree.map(lambda leaf: jnp.broadcast_to(pin.astype(leaf.dtype), leaf.shape), part)

        return pins | {name: jax.tree.map(spread, value, params[name]) for name, value in self.fixed.items()}
