"""Telling sound maxima from spurious ones. Weight 3 is the row three times here too."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxem.data.rows import Rows
from jaxem.fitting.driver import common_floors
from jaxem.fitting.result import Flaw
from jaxem.fitting.search import settings
from jaxem.fitting.survey import Survey
from jaxem.numerics.control import compiled
from jaxem.numerics.pytree import Node, Tree, epsilon
from jaxem.numerics.simplex import arg_max, softmax
from jaxem.protocols.components import ComponentModel
from jaxem.protocols.family import spreads


class Review(Node):
    """How a fit explains the observations of a sample.

    Attributes:
        log_likelihood: Their weighted total.
        owner: (u,) each observation's most probable component.
        misfit: (u,) by how many nats each is explained worse than is usual in that component.
        overlap: (k, k) the number of observations of each component that might as well belong to each other one.
        flaws: (k,) each component's `Flaw`.
        optimism: (k,) by how much each component flatters F, if the fit was made on this sample.
        used: (k,) the components that should hold observations.
    """

    log_likelihood: Array
    owner: Array
    misfit: Array
    overlap: Array
    flaws: Array
    optimism: Array
    used: Array


@compiled()
def review(model: ComponentModel, sample: Rows, params: Tree, floored: Array, survey: Survey, sizes: Any) -> Review:
    """Judge a fit.

    Args:
        floored: (k,) in how many directions each component rests on a floor.
        sizes: For a sample: (k,) the size of each component of a fit to all rows, or NaN for a fit to the sample,
            in which each draw counts once whatever its weight. Else None.
    """
    log_likelihood, logits = model.starts.assess(params, sample.replace(small=True))
    observations, active = model.observations(sample), model.used(params)
    shares, q = observations.weights / observations.weights.sum(), softmax(logits)[0]
    owner, held = arg_max(logits), jnp.where(q > 0, logits, 0)
    overlap = (q * shares[None]) @ q.T
    share = overlap.sum(1)
    within = 1 / jnp.maximum(share, 1e-30)
    typical = ((q * held) @ shares) * within
    surprise = typical[:, None] - logits
    misfit = typical[owner] - logits.max(0)

    n, size, optimism = survey.effective_size, share * survey.effective_size, jnp.zeros_like(share)
    if sizes is not None:
        counted = q @ jnp.sign(shares)
        size, n = jnp.where(jnp.isnan(sizes), counted, sizes), jnp.where(jnp.isnan(sizes[0]), counted.sum(), n)
        # A fit scores its own sample too highly, by about half a nat for each parameter times the weight of one draw.
        # Uncorrected, a needless split of a common cluster would score better than finding a rare cluster.
        optimism = jnp.where(active, 0.5 * survey.component_params * (q @ shares**2) * within, 0)

    least, k = model.family.min_rows(observations.x), active.sum(dtype=share.dtype)
    empty = size < 1e-3
    unusual, found = floored > common_floors(floored, active & ~empty), spreads(model, params)
    beyond, background = unusual & (floored > survey.supported), (0, len(floored) - model.num_fitted)
    for spread in found:
        # A component may rest on the floor of a rounded column. It is still a spike if it is also far narrower than the
        # others in a continuous column.
        widest = jnp.where((active & ~empty)[: model.num_fitted, None], spread.marginal, 0).max(0, keepdims=True)
        beyond |= unusual & jnp.pad(jnp.any(spread.conditional < settings.THIN * widest, 1), background)
    for spread in found:
        # If a large offset has rounded a column's spread away, the fit is not at fault. It is not marked as a spike, so
        # that `precision` can report the rounding.
        offset = spread.is_coarse & ~spread.is_tied & (spread.spacing > 32 * epsilon(shares) * spread.marginal)
        beyond &= ~jnp.pad(offset.any(1), background)
    spike = beyond | ((floored >= survey.columns) & (survey.columns > 0) & (k > 1))
    handful = size < jnp.minimum(least, n / (2 * k)) - 0.5

    # A few rows that lie close together by chance make a narrow component. Unlike a real cluster, it adds little to the
    # log-likelihood.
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
    # The evidence bound charges a component for its parameters, and so ranks spurious fits by itself.
    flaws = jnp.where(active & (not model.is_variational), flaws, 0).astype(jnp.int32)
    misfit = model.starts.in_context(sample, misfit)
    return Review(log_likelihood, owner, misfit, overlap * survey.effective_size, flaws, optimism, active)
