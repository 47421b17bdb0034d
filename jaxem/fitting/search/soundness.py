"""Telling sound maxima from spurious ones. Weight 3 is the row three times here too."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.core.assign import arg_max, softmax
from jaxem.core.control import compiled
from jaxem.core.family import spreads
from jaxem.core.latent import ComponentModel
from jaxem.core.pytree import Node, Tree, epsilon
from jaxem.core.rows import Rows
from jaxem.fitting.driver import common_floors
from jaxem.fitting.result import Flaw
from jaxem.fitting.search import settings
from jaxem.fitting.survey import Survey


class Review(Node):
    """How a fit explains the units of a sample.

    Attributes:
        log_likelihood: Their weighted total.
        owner: (u,) each unit's most probable component.
        misfit: (u,) by how many nats each is explained worse than is usual in that component.
        overlap: (k, k) the number of observations of each component that might as well belong to each other one.
        flaws: (k,) each component's `Flaw`.
        optimism: (k,) by how much each component flatters F, if the fit was made on this sample.
    """

    log_likelihood: Array
    owner: Array
    misfit: Array
    overlap: Array
    flaws: Array
    optimism: Array


@compiled()
def review(model: ComponentModel, sample: Rows, params: Tree, floored: Array, survey: Survey, sizes: Any) -> Review:
    """Judge a fit.

    Args:
        floored: (k,) in how many directions each component rests on a floor.
        sizes: If the units are a sample: (k,) the observations in each component of a fit to all rows, or NaN for a
            fit to the sample, in which a unit is one observation whatever it stands for. Else None.
    """
    log_likelihood, logits = model.assess(params, sample.replace(few=True))
    units, active = model.units(sample), model.active
    shares, q = units.weights / units.weights.sum(), softmax(logits)[0]
    owner, held = arg_max(logits), jnp.where(q > 0, logits, 0)
    overlap = (q * shares[None]) @ q.T
    share = overlap.sum(1)
    within = 1 / jnp.maximum(share, 1e-30)
    typical = ((q * held) @ shares) * within
    surprise = typical[:, None] - logits
    misfit = typical[owner] - logits.max(0)

    n, size, optimism = survey.observations, share * survey.observations, jnp.zeros_like(share)
    if sizes is not None:
        counted = q @ jnp.sign(shares)
        size, n = jnp.where(jnp.isnan(sizes), counted, sizes), jnp.where(jnp.isnan(sizes[0]), counted.sum(), n)
        # Half a nat for each parameter, times the weight of the units behind it. Without this, splitting a common
        # cluster along the sample's noise would beat finding a rare one.
        optimism = jnp.where(active, 0.5 * survey.component_params * (q @ shares**2) * within, 0)

    least, k = model.family.min_rows(units.x), active.sum(dtype=share.dtype)
    empty = size < 1e-3
    unusual, found = floored > common_floors(floored, active & ~empty), spreads(model, params)
    beyond, background = unusual & (floored > survey.supported), (0, len(floored) - model.k)
    for spread in found:
        # One column's resolution does not excuse a collapse in another, which has none.
        widest = jnp.where((active & ~empty)[: model.k, None], spread.marginal, 0).max(0, keepdims=True)
        beyond |= unusual & jnp.pad(jnp.any(spread.conditional < settings.THIN * widest, 1), background)
    for spread in found:
        # What an offset has rounded away is no fault of the fit. If it wins, it says the floats are too coarse.
        offset = spread.is_coarse & ~spread.is_tied & (spread.spacing > 32 * epsilon(shares) * spread.marginal)
        beyond &= ~jnp.pad(offset.any(1), background)
    spike = beyond | ((floored >= survey.columns) & (survey.columns > 0) & (k > 1))
    handful = size < jnp.minimum(least, n / (2 * k)) - 0.5

    # A few rows that happen to lie close together make a narrow component, which gains little for all that.
    log_density = typical - jnp.log(jnp.maximum(share, 1e-30))
    purity = jnp.clip(jnp.diagonal(overlap) * within, 1e-3, 1 - 1e-6)
    evidence = size * (-jnp.log1p(-purity) / purity - 1)
    spike |= (
        (log_density - share @ log_density > jnp.log(float(settings.NARROW)))
        & (size < jnp.minimum(min(3 * least, settings.NARROW_ROWS), n / (4 * k)))
        & (evidence < settings.NARROW_EVIDENCE * survey.component_params * jnp.log(n))
    )

    # A component stands apart if its rows would surprise every other one more than the most extreme row of a sample
    # of this size does. Outliers are common, so the fewer and flatter its rows, the farther off they must lie.
    bar = 2 + jnp.log(n) + jnp.sqrt(2 * jnp.log(n) * (jnp.minimum(misfit**2, 1e30) @ shares))
    bar *= jnp.maximum(1, least / 2 / size) * jnp.where(spike, 3, jnp.ones_like(size))
    to_others = jnp.min(jnp.where((q > 0.5) | (empty | (share == 0))[:, None], jnp.inf, surprise), 0)
    apart = ((q * jnp.clip(to_others[None], 0, 1.25 * bar[:, None])) @ shares) * within > bar

    flaws = jnp.where(empty | (spike & ~apart), Flaw.SPIKE.value, jnp.where(handful & ~apart, Flaw.HANDFUL.value, 0))
    flaws = jnp.where(active, flaws, 0).astype(jnp.int32)
    return Review(
        log_likelihood, owner, model.in_context(sample, misfit), overlap * survey.observations, flaws, optimism
    )
