"""Beta distributions on proportions."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.families import draws
from jaxem.families.columnwise.base import POSITIVE
from jaxem.families.columnwise.cells import Arrays, CoupledFamily
from jaxem.numerics.checks import Faults, any_in_row
from jaxem.numerics.incomplete import beta_tails
from jaxem.numerics.pytree import Params, epsilon
from jaxem.numerics.special import digamma_gap, ratio_deviance, remainder, trigamma_gap
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate


class BetaParams(Params):
    log_alpha: Array
    log_beta: Array

    value_names = ("alpha", "beta")

    @property
    def alpha(self) -> Array:
        """(k, d)."""
        return jnp.exp(self.log_alpha)

    @property
    def beta(self) -> Array:
        """(k, d)."""
        return jnp.exp(self.log_beta)

    @property
    def shapes(self) -> Array:
        """alpha, beta and their sum, stacked."""
        return jnp.stack([self.alpha, self.beta, self.alpha + self.beta])

    @property
    def log_means(self) -> tuple[Array, Array]:
        """Of x and of 1 − x."""
        logit = self.log_alpha - self.log_beta
        return jax.nn.log_sigmoid(logit), jax.nn.log_sigmoid(-logit)

    @property
    def means(self) -> tuple[Array, Array]:
        """Of x and of 1 − x."""
        logit = self.log_alpha - self.log_beta
        return jax.nn.sigmoid(logit), jax.nn.sigmoid(-logit)


class Beta(CoupledFamily):
    """p(x) = x^(alpha − 1) · (1 − x)^(beta − 1) / B(alpha, beta) in each column, with `alpha` and `beta` (k, d)."""

    params_type = BetaParams
    domains: ClassVar = {"alpha": POSITIVE, "beta": POSITIVE}
    support = "strictly between 0 and 1"

    def in_support(self, x: Array) -> Array:
        return (x > 0) & (x < 1)

    def faults(self, x: Array) -> Faults:
        if x.dtype == jnp.float64:
            return super().faults(x)
        cause = (
            f"holds a value that in float32 is not {self.support}, as Beta needs: within 3e-8 of 1 or 1e-38 of 0 it "
            "rounds to that end. If it lay inside, enable x64; or for values near 1, model 1 − x"
        )
        return {cause: any_in_row(jnp.asarray, (x == 0) | (x == 1))} | super().faults(x)

    def features(self, x: Array) -> Arrays:
        return [jnp.log(x), jnp.log1p(-x)]

    def natural(self, params: BetaParams) -> tuple[Array, Arrays]:
        low, high = params.log_means
        return _peak(params) - params.alpha * low - params.beta * high, [params.alpha - 1, params.beta - 1]

    def cell_log_prob(self, params: BetaParams, x: Array) -> Array:
        mean, rest = params.means
        misfit = params.alpha * ratio_deviance(x / mean) + params.beta * ratio_deviance((1 - x) / rest)
        return _peak(params) - misfit - sum(self.features(x))

    def moments(self, params: BetaParams, x: Array) -> Arrays:
        return _log_ratios(params, x[None], 1 - x[None])

    def centre(self, params: BetaParams, weight: Array, sums: Arrays) -> Arrays:
        return [total - weight * log_mean for total, log_mean in zip(sums, params.log_means, strict=True)]

    def solve(self, about: BetaParams, weight: Array, means: Arrays, prior: Any) -> Estimate:
        """Newton's method, from the approximation exp ψ(a) ≈ a − 1/2."""
        eps, logs = epsilon(weight), jnp.stack(means)
        free = jnp.stack([self.is_free(name, about.alpha.shape) for name in self.domains])
        anchor, both = jnp.stack([about.log_alpha, about.log_beta]), free.all(0)

        # The geometric means of x and 1 − x fall short of 1 by about 1 / 2(alpha + beta).
        changes = jnp.stack(about.means) * jnp.expm1(logs)
        gap, log_geometric = -changes.sum(0), logs + jnp.stack(about.log_means)
        smaller = jnp.exp(log_geometric.min(0))
        resolved = 4 * eps * jnp.abs(changes).sum(0) + smaller * eps**0.4 * jnp.exp(-jnp.maximum(anchor.min(0), 0))
        floor = smaller * eps / 4
        widened = jnp.where(both, jnp.maximum(gap, lax.stop_gradient(jnp.maximum(resolved, floor))), gap)
        logs -= (widened - gap)[None]

        def newton(_: int, leaves: Array) -> Array:
            new = BetaParams(*leaves)
            shapes = new.shapes
            digamma, trigamma = digamma_gap(shapes), trigamma_gap(shapes)
            score = logs - jnp.stack(_log_ratios(about, *new.means)) + digamma[:2] - digamma[2:]
            # The Hessian is diag(ψ′(alpha), ψ′(beta)) − ψ′(alpha + beta). Its inverse is by Sherman and Morrison.
            inverse, short = (shapes * (part / (shapes + trigamma)) for part in (shapes, trigamma))
            pivot = short[0] + short[1] - short[2] + jnp.where(free, 0, inverse[:2]).sum(0)
            inverse = jnp.where(free, inverse[:2], 0)
            common = jnp.sum(inverse * score, 0) / jnp.maximum(pivot, eps * short[2])
            step = inverse * (score + common[None]) / shapes[:2]
            return leaves + jnp.where(
                step > 0, jnp.log1p(jnp.maximum(step, 0)), -jnp.log1p(jnp.where(step > 0, 0, -step))
            )

        log_total = jnp.where(
            both, -jnp.log(2 * widened), (anchor - digamma_gap(jnp.exp(anchor)) - log_geometric)[::-1]
        )
        start = lax.stop_gradient(jnp.logaddexp(math.log(0.5), log_geometric + log_total))
        new = BetaParams(*lax.fori_loop(0, 12, newton, jnp.where(free, start, anchor)))
        rough = (widened > gap) | (new.alpha > 16 * about.alpha) | (new.beta > 16 * about.beta)
        return Estimate(new, both & (gap <= floor) & (resolved <= 4 * floor), rough | (jnp.abs(logs).max(0) > 8))

    def measured(self, x: Array) -> Array:
        return x

    def no_narrower(self, params: BetaParams, least: Array) -> tuple[BetaParams, Array]:
        """The variance is mean · (1 − mean) / (alpha + beta + 1). The density is never widened beyond a flat one."""
        (mean, rest), total = params.means, jnp.logaddexp(params.log_alpha, params.log_beta)
        excess = jnp.maximum(total - jnp.log(jnp.maximum(mean * rest / jnp.maximum(least, 1e-18) - 1, 2)), 0)
        excess = jnp.where(self.is_free("alpha", excess.shape) & self.is_free("beta", excess.shape), excess, 0)
        return BetaParams(params.log_alpha - excess, params.log_beta - excess), excess > 0

    def expectation(self, params: BetaParams) -> Array:
        return params.means[0]

    def fisher(self, params: BetaParams) -> tuple[Array, Array, Array, Array]:
        (mean, rest), (first, second, total) = params.means, trigamma_gap(params.shapes)
        return params.alpha * rest, first - total * mean**2, -total * mean * rest, second - total * rest**2

    def marginals(self, params: BetaParams, given: None) -> Marginals:
        (mean, rest), (alpha, beta, total) = params.means, params.shapes
        variance = mean * rest / (total + 1)
        return Marginals.continuous(mean, variance, lambda x: beta_tails(alpha, beta, x, 1 - x)[0], 0.0, 1.0)

    def sample(self, params: BetaParams, z: Array, key: Array, given: None) -> Array:
        first, second = draws.log_gamma_ratio(key, jnp.stack([params.alpha[z], params.beta[z]]))
        x = jax.nn.sigmoid((params.log_alpha - params.log_beta)[z] + (first - second))
        return jnp.clip(x, jnp.finfo(x.dtype).tiny, 1 - jnp.finfo(x.dtype).epsneg)

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> BetaParams:
        return BetaParams(*jnp.zeros((2, k, x.shape[1]), x.dtype))

    def points(self, x: Array) -> Array:
        return jnp.log(x) - jnp.log1p(-x)


def _peak(params: BetaParams) -> Array:
    """The log density of logit x at its mode."""
    first, second, total = remainder(params.shapes)
    return total - first - second + params.log_alpha + params.log_means[1]


def _log_ratios(params: BetaParams, x: Array, complement: Array) -> list[Array]:
    """log(x / mean) and log((1 − x) / (1 − mean)). Their first-order terms share one rounded offset."""
    mean, rest = params.means
    offset = jnp.where(mean < 0.5, x - mean, rest - complement)
    return [offset / mean - ratio_deviance(x / mean), -offset / rest - ratio_deviance(complement / rest)]
