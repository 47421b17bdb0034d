"""Telling sound maxima from spurious ones."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.latent import ComponentModel, Units


def common_floors(floored: Array, among: Array) -> Array:
    """In how many directions all these components rest on a floor. Those are the data's fault, not the fit's."""
    return jnp.min(jnp.where(among, floored, floored.max()))


def flaws(model: ComponentModel, units: Units, logits: Array, floored: Array) -> Array:
    """(k,) 2 for a component that is empty or a spike, 1 for one with a handful of rows, else 0.

    One that stands apart has no flaw: its rows would surprise every other component more than the most
    extreme row of a sample of this size does.
    """
    active, weights = model.active, units.weights / units.weights.max()
    q = jax.nn.softmax(logits, 0)
    mass = q * weights
    total = mass.sum(1)
    empty = total < 1e-3 * jnp.min(jnp.where(weights > 0, weights, 1))
    within = mass / jnp.where(empty, 1, total)[:, None]
    rows = 1 / jnp.sum(within * weights / jnp.where(empty, 1, total)[:, None], 1)  # Kish's effective size
    n = weights.sum() ** 2 / jnp.sum(weights**2)

    typical = jnp.sum(jnp.where(mass > 0, within * logits, 0), 1)
    surprise = typical[:, None] - logits
    spread = jnp.sqrt(jnp.sum(jnp.where(mass > 0, mass * surprise**2, 0)) / weights.sum())
    to_others = jnp.min(jnp.where((q > 0.5) | empty[:, None], jnp.inf, surprise), 0)
    least = model.family.min_rows(units.x)
    spike = floored > common_floors(floored, active & ~empty)
    # Outliers are common, and a spike gains much from them: the fewer and flatter, the farther off they must lie.
    bar = 2 + jnp.log(n) + spread * jnp.sqrt(2 * jnp.log(n))
    bar *= jnp.maximum(1, least / 2 / rows) * jnp.where(spike, 3, 1)
    apart = jnp.sum(within * jnp.clip(to_others, 0, 1.25 * bar[:, None]), 1) > bar

    handful = rows < jnp.minimum(least, n / (2 * active.sum())) - 0.5
    flaw = jnp.where(empty, 2, jnp.where(apart, 0, jnp.where(spike, 2, handful)))
    return jnp.where(active, flaw, 0).astype(jnp.int32)
