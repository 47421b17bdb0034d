"""Emissions that depend on the earlier steps, and their forecast."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.models.distributions import MixtureDistribution, Normal, Shape
from jaxem.numerics.dynamics import Dynamics
from jaxem.numerics.linalg import diagonal
from jaxem.numerics.pytree import Node, Tree, nodes_where
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Family, Recurrent


def refuse_nested(family: Family) -> None:
    """Raise `ValueError` for such emissions within another family, which would not hand them the earlier steps."""
    if not family.history and nodes_where(lambda node: isinstance(node, Recurrent), family):
        raise ValueError("In an HMM, an Autoregression must be the family itself, and not a part of another.")


class Outlook(Node):
    """All that the future of n series depends on. For each of them, the arrays are as `Dynamics.project` takes them."""

    dynamics: Dynamics
    past: Array
    states: Array
    transitions: Array

    def simulate(self, key: Array, shape: Shape) -> Array:
        """(*shape, n, steps, d) paths."""
        (n, steps), (first, later, noise) = self.transitions.shape[:2], jax.random.split(key, 3)

        def move(z: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            z = jax.random.categorical(step[0], jnp.log(step[1])[jnp.broadcast_to(jnp.arange(n), z.shape), z])
            return z, z

        last = jax.random.categorical(first, jnp.log(self.states), shape=(*shape, n))
        z = lax.scan(move, last, (jax.random.split(later, steps), self.transitions.swapaxes(0, 1)))[1]
        past = jnp.broadcast_to(self.past, (*shape, *self.past.shape)).reshape(last.size, -1)
        return self.dynamics.simulate(past, z.reshape(steps, -1).T, noise).reshape(*shape, n, steps, -1)


class SwitchingForecast(MixtureDistribution):
    """The coming steps of series that follow switching dynamics.

    Means and covariances are exact, and draws are exact paths, in which each step feeds the next. Densities and
    quantiles are those of the mixtures of normals that `Dynamics.project` makes. Their means and covariances are what
    each step is `given`, and the `components` are an `Outlook`.
    """

    @classmethod
    def of(cls, family: Recurrent, params: Tree, last: Tree, log_states: Array, log_transitions: Array) -> Self:
        """From the last steps and their (n, k) states, and the (n or 1, steps, k, k) moves into the coming steps."""
        transitions = jnp.broadcast_to(jnp.exp(log_transitions), (len(log_states), *log_transitions.shape[1:]))
        outlook = Outlook(family.dynamics(params.components), family.next_past(last), jnp.exp(log_states), transitions)
        weights, *normals = jax.vmap(outlook.dynamics.project)(outlook.past, outlook.states, outlook.transitions)
        log_weights = jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1)), -jnp.inf)
        return cls(family, outlook, log_weights, tuple(normals), names=tuple(params.column_names.items()))

    def _shown(self) -> dict[str, Tree]:
        return {"batch_shape": self.batch_shape, "event_shape": self.event_shape}

    def _marginals(self, given: Tree) -> Marginals:
        return Marginals.normal(given[0], diagonal(given[1]), given[1])

    def _log_prob(self, x: Array) -> Array:
        means, covariances = self.given
        each = Normal(means, covariances).log_prob(x[..., None, :])
        return jax.nn.logsumexp(each + jnp.broadcast_to(jax.nn.log_softmax(self.log_weights), each.shape), -1)

    def _sample(self, key: Array, shape: Shape) -> Tree:
        return super()._sample(key, shape) if self._mapped else self.components.simulate(key, shape)
