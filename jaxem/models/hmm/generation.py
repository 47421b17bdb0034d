"""Running an HMM's chain forwards: new sequences, and the distribution of the steps after the data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.data.arrays import Data
from jaxem.models.distributions import MixtureDistribution
from jaxem.models.hmm.feedback import SwitchingForecast
from jaxem.models.hmm.recursions import look_back
from jaxem.models.hmm.sequences import Length, flatten, for_each_step, length_of, unflatten
from jaxem.numerics.control import runs_now
from jaxem.numerics.pytree import Tree, float_type, same_shapes
from jaxem.protocols.distribution import Distribution


def sample(model: Any, params: Tree, n: int, key: Array, given: Tree) -> tuple[Tree, Array]:
    """n sequences and their states. `given` is their `Length`, or what the gate and the family read at each step."""
    if isinstance(given, Length):
        length, given, inputs = given.steps, None, None
    else:
        given, inputs = (_with_sequences(part, n) for part in _parted(model, given))
        if len(lengths := {leaf.shape[1] for leaf in jax.tree.leaves((given, inputs))}) > 1:
            raise ValueError(f"The parts of given must have one length, but have the lengths {sorted(lengths)}.")
        length = length_of((given, inputs))

    def move(state: Array, step: tuple[Array, Tree]) -> tuple[Array, Array]:
        uniform, inputs = step
        table = jnp.broadcast_to(_table(model, params, inputs), (model.k + 1, model.k, n))
        running = jnp.cumsum(jnp.exp(table[state + 1, :, jnp.arange(n)]), 1)
        state = jnp.sum(running < (1 - uniform[:, None]) * running[:, -1:], 1, dtype=jnp.int32)
        return state, state

    which, what = jax.random.split(key)
    uniform = jax.random.uniform(which, (length, n), float_type(params))
    z = lax.scan(move, jnp.full(n, -1, jnp.int32), (uniform, _by_step(model, params, inputs)))[1].T
    if model.family.history:
        given = jnp.full((1, length), jnp.nan) if given is None else given
        return model.family.sample(params.components, z, what, given), z
    return unflatten(model.family.sample(params.components, z.reshape(-1), what, flatten(given)), n, length), z


def forecast(model: Any, params: Tree, x: Tree, last: Array, steps: int, given: Tree) -> Distribution:
    """From each sequence's last observation, and the (n, k) log probabilities of its last state."""
    given, inputs = for_each_step(_parted(model, given), len(last), steps)
    if model.family.history:
        tables = lax.scan(
            lambda _, inputs: (None, _table(model, params, inputs)), None, _by_step(model, params, inputs), length=steps
        )[1]
        return SwitchingForecast.of(model.family, params, x, last, jnp.moveaxis(tables[:, 1:], 3, 0))

    def advance(states: Array, inputs: Tree) -> tuple[Array, Array]:
        states = jax.nn.log_softmax(look_back(states, _table(model, params, inputs))[1], 0)
        return states, states

    log_weights = jnp.moveaxis(lax.scan(advance, last.T, _by_step(model, params, inputs), length=steps)[1], 2, 0)
    family, components = model.family, params.components
    if hasattr(family, "flat"):
        log_weights = lax.collapse(log_weights[..., None] + family.log_weights(components), 2, 4)
        family, components = family.flat(components)
    return MixtureDistribution(family, components, log_weights, given, names=tuple(params.column_names.items()))


def check_inputs(model: Any, given: Tree) -> None:
    """Raise `ValueError` if the gate's inputs for new steps are concrete, and one is not fit to use."""
    if model.gate is None or not runs_now(inputs := _parted(model, given)[1]):
        return
    for leaf in jax.tree.leaves(inputs):
        for cause, mask in model.gate.faults(np.ravel(leaf)).items():
            if (mask := np.asarray(mask)).any():
                raise ValueError(f"given {cause}, at {list(map(int, np.unravel_index(mask.argmax(), leaf.shape)))}.")


def _parted(model: Any, given: Tree) -> tuple[Tree, Tree]:
    """What the family is given, and the gate's inputs."""
    if model.gate is None:
        return given, None
    given, inputs = (given.x, given.gate) if isinstance(given, Data) else (None, given)
    if inputs is None or any(leaf.ndim == 0 for leaf in jax.tree.leaves(inputs)):
        raise ValueError(
            "With a gate, pass its inputs at each new step as given=; "
            "or given=jaxem.Data(covariates, gate=inputs) if the family needs covariates too."
        )
    return given, inputs


def _with_sequences(given: Tree, n: int) -> Tree:
    """Arrays with the leading axes (n, t). Those for one sequence may lack the first."""
    if n == 1 and all(leaf.ndim == 1 or len(leaf) > 1 for leaf in jax.tree.leaves(given)):
        given = jax.tree.map(lambda leaf: leaf[None], given)
    if any(leaf.ndim < 2 or len(leaf) != n for leaf in jax.tree.leaves(given)):
        shapes = jax.tree.map(jnp.shape, given)
        raise ValueError(f"given must be a length, or have shape (n, t, ...) with n = {n}, not {shapes}.")
    return given


def _by_step(model: Any, params: Tree, inputs: Tree) -> Tree:
    """(t, ..., n) a tile of the gate's inputs for each step, from a user's (n, t, ...) ones."""
    if inputs is None:
        return None
    shape, dtype = jax.tree.leaves(inputs)[0].shape[:2], float_type(params)
    inputs = model.gate.observe(flatten(inputs), dtype)
    blank = jax.eval_shape(lambda: model.mixer.blank(inputs, dtype, jax.random.key(0)))
    if not same_shapes(blank, params.mixing):
        raise ValueError("The gate's inputs in given must have the columns of those that it was fitted to.")
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), unflatten(inputs, *shape))


def _table(model: Any, params: Tree, inputs: Tree) -> Array:
    """(k + 1, k, n or 1) the chain's log probabilities at one step."""
    if inputs is None:
        return model.mixer.log_probs(params.mixing)[..., None]
    return model.mixer.log_weights(params.mixing, inputs)
