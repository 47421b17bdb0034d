"""Any latent-variable model whose formulas the user has."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.data import Data
from jaxem.core.family import Faults
from jaxem.core.model import Model, Update
from jaxem.core.pytree import Node, Tree, cast, epsilon, same_structure, static
from jaxem.core.tiling import Use
from jaxem.core.values import cast_floats


class Whole(Node):
    """Data that are not known to have rows. They count as one observation, so F is minus the log-likelihood."""

    x: Tree
    total: Array
    valid: Array

    @property
    def observations(self) -> Array:
        return self.total

    @property
    def dtype(self) -> Any:
        return self.total.dtype


class CustomModel(Model):
    """EM (Dempster, Laird and Rubin, 1977) from a user's own steps, on any pytrees.

    It gets the loop, acceleration, restarts, statuses and derivatives of `fit`. The parameters may be constrained:
    an extrapolation whose likelihood is not finite falls back to the plain step.

    Args:
        e_step: `(params, x) -> q`.
        m_step: `(params, x, q) -> params`.
        log_likelihood: `(params, x) ->` the total, a scalar.
        init: `(key, x) -> params`. Without it, `fit` needs parameters as `init=`.
    """

    expect: Callable[[Tree, Tree], Tree] = static()
    improve: Callable[[Tree, Tree, Tree], Tree] = static()
    score: Callable[[Tree, Tree], Array] = static()
    init: Callable[[Array, Tree], Tree] | None = static()

    def __init__(
        self,
        e_step: Callable[[Tree, Tree], Tree],
        m_step: Callable[[Tree, Tree, Tree], Tree],
        log_likelihood: Callable[[Tree, Tree], Array],
        init: Callable[[Array, Tree], Tree] | None = None,
    ) -> None:
        if not all(map(callable, (e_step, m_step, log_likelihood))) or not (init is None or callable(init)):
            raise ValueError(
                "CustomModel takes functions: e_step(params, x), m_step(params, x, q), log_likelihood(params, x) "
                "and, if it is to make its own starts, init(key, x)."
            )
        self._set(expect=e_step, improve=m_step, score=log_likelihood, init=init)

    @property
    def num_components(self) -> int:
        return 0

    def prepare(self, data: Data, dtype: Any, axis_name: Any = None, *, use: Use = Use.MANY) -> Whole:
        if extras := [name for name, field in vars(data).items() if name != "x" and field is not None]:
            raise ValueError(f"A CustomModel's functions see only x. Put {' and '.join(extras)} into it, as a pytree.")
        if axis_name is not None:
            raise ValueError("A CustomModel has no rows to shard. Call jax.lax.psum in its own functions instead.")
        return Whole(cast_floats(data.x, dtype), jnp.ones((), dtype), jnp.array(True))

    def faults(self, data: Data, dtype: Any) -> Faults:
        """None: NaN and infinity may mean something to the user, such as a missing or a censored value."""
        return {}

    def posterior(self, params: Tree, rows: Whole) -> Tree:
        return self.expect(params, rows.x)

    def maximize_given(self, params: Tree, rows: Whole, q: Tree) -> Tree:
        """The user's M-step, checked."""
        new = self.improve(params, rows.x, q)
        before, after = ([jnp.shape(leaf) for leaf in jax.tree.leaves(tree)] for tree in (params, new))
        if not same_structure(params, new) or before != after:
            raise ValueError(
                f"m_step must return parameters like those it was given: {jax.tree.map(jnp.shape, params)}, "
                f"not {jax.tree.map(jnp.shape, new)}."
            )
        return cast(new, rows.dtype)

    def log_likelihood(self, params: Tree, rows: Whole) -> Array:
        total = jnp.asarray(self.score(params, rows.x), rows.dtype)
        if total.shape != ():
            raise ValueError(f"log_likelihood must return the total, a scalar, but returned shape {total.shape}.")
        return total

    def update(self, params: Tree, rows: Whole) -> Update:
        total, none = self.log_likelihood(params, rows), jnp.zeros(0, rows.dtype)
        terms = max((leaf.size for leaf in jax.tree.leaves(rows.x)), default=1)
        return Update(
            params=self.maximize_given(params, rows, self.posterior(params, rows)),
            energy=jnp.where(jnp.isfinite(total), -total, jnp.nan),
            noise=2 * epsilon(total) * (jnp.abs(total) + terms),
            shares=none,
            floored=none.astype(jnp.int32),
            rough=jnp.array(False),
        )

    def ruler(self, about: Tree, rows: Whole) -> Callable[[Tree, Array], Array]:
        """Relative changes. Their worth in nats is unknown, so it is overstated, lest a run stop too soon."""

        def relative(leaf: Array, change: Array) -> Array:
            size = jnp.abs(leaf) + 1e-3 * jnp.max(jnp.abs(leaf), initial=0)
            return jnp.sum(jnp.square(change / jnp.where(size > 0, size, 1))) / epsilon(leaf)

        return lambda change, shares: jnp.asarray(sum(jax.tree.leaves(jax.tree.map(relative, about, change))))

    def start(self, rows: Whole, key: Array) -> Tree:
        if self.init is None:
            raise ValueError("This CustomModel has no init function. Give it one, or pass parameters to fit as init=.")
        return cast(self.init(key, rows.x), rows.dtype)
