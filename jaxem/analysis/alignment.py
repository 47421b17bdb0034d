"""Undoing label switching."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxem.data.names import names_in, with_names
from jaxem.numerics.control import compiled, when
from jaxem.numerics.pytree import Tree, cast, float_type, same_shapes
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.family import Family
from jaxem.steps import check_params, require_components

_PROBES = 32
_FAR = 1e30  # the assignment needs finite costs


def align(model: ComponentModel, params: Tree, reference: Tree) -> tuple[Tree, Array]:
    """`(params, permutation)`, with the components reordered to match those of `reference`.

    New component j is old component `permutation[j]`. The assignment is optimal (Kuhn, 1955) for the sum of
    squared differences of the values, each over the variance that one observation leaves it, so units do not
    matter. Unlike components keep their places, as do all if the match would move a fixed value.
    """
    require_components(model, "align")
    if not same_shapes(params, reference):
        shapes, wanted = ([jnp.shape(leaf) for leaf in jax.tree.leaves(tree)] for tree in (params, reference))
        raise ValueError(
            f"params and reference must come from one model, but their leaves have shapes {shapes} and {wanted}. "
            "To align a batch, use jax.vmap."
        )
    return with_names(_align(model, params, reference), names_in(params))


@compiled()
def _align(model: ComponentModel, params: Tree, reference: Tree) -> tuple[Tree, Array]:
    check_params(model, params)
    params, reference = (model.constrain(cast(p, float_type(params))) for p in (params, reference))
    identity = jnp.arange(model.k, dtype=jnp.int32)
    if model.k == 1 or isinstance(params.components, list):
        return params, identity
    cost = _distances(model, *lax.stop_gradient((params, reference)))

    def assign(_: Array) -> Array:
        places, components = optax.assignment.hungarian_algorithm(cost)
        permutation = identity.at[places].set(components.astype(jnp.int32))
        return jnp.where(_is_allowed(model, model.take(lax.stop_gradient(params), permutation)), permutation, identity)

    permutation = when(jnp.any(cost.min(1) < jnp.diagonal(cost)), assign, identity)
    return model.take(params, permutation), permutation


def _is_allowed(model: ComponentModel, params: Tree) -> Array:
    """Whether the fixed values are where the model wants them."""
    given, wanted = (ravel_pytree(model.values(p))[0] for p in (params, model.constrain(params)))
    return jnp.allclose(given, wanted, rtol=1e-4, atol=0)


def _distances(model: ComponentModel, params: Tree, reference: Tree) -> Array:
    """(k, k) from each component of the reference to each of `params`."""
    (values, errors), (aims, aim_errors) = (_profile(model.family, p.components) for p in (params, reference))
    shares, aim_shares = (jnp.exp(model.log_shares(p))[: model.k] for p in (params, reference))

    def from_one(aim: Array, aim_error: Array, aim_share: Array) -> Array:
        scores = jnp.where(values == aim, 0, (values - aim) / jnp.hypot(errors, aim_error))
        return jnp.sum(scores**2, 1) + 0.1 * (shares - aim_share) ** 2  # the shares only break ties

    cost = jax.vmap(from_one)(aims, aim_errors, aim_shares)
    return jnp.minimum(jnp.nan_to_num(cost, nan=_FAR), _FAR)


def _profile(family: Family, params: Tree) -> tuple[Array, Array]:
    """(k, V) values, and the standard errors that one observation leaves them.

    Unlike the leaves, the values are not redundant, and stay close where a probability nears 0.
    """

    def flat_values(params: Tree) -> Array:
        return jnp.concatenate([v.reshape(len(v), -1) for v in jax.tree.leaves(family.values(params))], 1)

    values, change = jax.linearize(flat_values, params)
    changes = jax.vmap(lambda step: change(family.unstandardize(params, step)))(_probes(params))
    largest = jnp.abs(changes).max(0)
    return values, largest * jnp.sqrt(jnp.mean((changes / jnp.where(largest > 0, largest, 1)) ** 2, 0))


def _probes(params: Tree) -> Tree:
    """Steps of ±1 on a first axis, the same for all components, in place of one step for each coordinate.

    They are the columns of a Hadamard matrix, so the cross terms of nearby coordinates cancel in a mean square.
    """
    leaves, structure = jax.tree.flatten(params)
    sizes = [math.prod(leaf.shape[1:]) for leaf in leaves]
    signs: np.ndarray = np.ones((1, 1))
    while len(signs) < min(sum(sizes), _PROBES):
        signs = np.kron([[1, 1], [1, -1]], signs)
    parts = np.split(signs[:, np.arange(sum(sizes)) % len(signs)], np.cumsum(sizes)[:-1], 1)
    steps = [
        jnp.broadcast_to(part.reshape(len(signs), 1, *leaf.shape[1:]).astype(leaf.dtype), (len(signs), *leaf.shape))
        for part, leaf in zip(parts, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, steps)
