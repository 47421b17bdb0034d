"""The number of free parameters in the components that take part, when others only pad k."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.family import Family
from jaxem.core.pytree import Tree


def num_active_params(family: Family, components: Tree, active: Array | None) -> Array:
    """`family.num_params` for the `active` components: None for all, or a (k,) mask that holds the first.

    The mask may be traced, and no array can be cut to a traced length. So copies of the first component take the
    places of the others, and what a copy adds to the count is taken off again. Shared parameters then count once.
    """
    if active is None:
        return family.num_params(components)
    members: Any = getattr(family, "families", None)
    if isinstance(members, Mapping):  # a product
        return jnp.stack([num_active_params(members[name], components[name], active) for name in members]).sum()
    if members is not None:  # unlike components, which come without their k axis
        parts = jax.tree.map(lambda leaf: leaf[None], components)
        counts = [jnp.asarray(member.num_params(part), int) for member, part in zip(members, parts, strict=True)]
        return jnp.where(active, jnp.stack(counts), 0).sum()

    k, values = len(active), family.values(components)

    def count(index: Array) -> Array:
        def take(name: str, held: Array) -> Array:
            has_k_axis = held.ndim == jax.tree.leaves(values[name])[0].ndim and len(held) == k
            return held[index] if has_k_axis else held

        fixed = family.fixed and {name: take(name, held) for name, held in family.fixed.items()}
        return jnp.asarray(family.replace(fixed=fixed).num_params(family.take(components, index)), int)

    if k == 1:
        return count(jnp.zeros(1, int))
    # Two and three, because a leaf of length 1 is taken for one that the components share.
    copy = count(jnp.zeros(3, int)) - count(jnp.zeros(2, int))
    return count(jnp.where(active, jnp.arange(k), 0)) - jnp.sum(~active) * copy
