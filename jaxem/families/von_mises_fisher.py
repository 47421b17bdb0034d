"""Directions: points on the unit sphere."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families import draws
from jaxem.families.columnwise.base import LEAST, NON_NEGATIVE
from jaxem.families.columnwise.cells import is_harmless
from jaxem.numerics.checks import Faults, as_floats, check_names
from jaxem.numerics.control import is_concrete
from jaxem.numerics.pytree import Params, Stats, cast, epsilon, float_type
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate, Family, Kernel, LinearKernel, Values

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(56)
_REACH = 12  # standard deviations on each side of the mode


def unit(vectors: Array, axis: int = -1) -> Array:
    """Scaled to length 1. A zero vector becomes the first axis."""
    squares = jnp.sum(vectors**2, axis, keepdims=True)
    first = lax.broadcasted_iota(jnp.int32, vectors.shape, axis % vectors.ndim) == 0
    return jnp.where(squares == 0, first.astype(vectors.dtype), vectors / jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def gap_moments(kappa: Array, d: int) -> tuple[Array, Array, Array]:
    """The log density at the mean direction, and the gap's mean and variance.

    They are integrals of exp(−κ (1 − cos θ)) · sin^(d − 2) θ, taken by quadrature around its mode. Unlike ratios
    of Bessel functions, this neither cancels for large κ nor overflows for large d.
    """
    power, still = d - 2, jnp.maximum(lax.stop_gradient(kappa), 1e-6)[..., None]
    half = (power + jnp.hypot(power, 2 * still)) / 2
    mode = jnp.arctan2(jnp.sqrt(power / half), still / half)
    reach = _REACH * lax.rsqrt(still * (still / half) + half)
    low, high = jnp.maximum(mode - reach, 0), jnp.minimum(mode + reach, math.pi)
    angles = low + (high - low) * ((_NODES + 1) / 2).astype(kappa.dtype)
    gaps = 2 * jnp.sin(angles / 2) ** 2
    logs = jnp.log((high - low) * (_WEIGHTS / 2).astype(kappa.dtype)) + power * jnp.log(jnp.sin(angles))
    logs -= kappa[..., None] * gaps
    shares = jax.nn.softmax(logs)
    mean = jnp.sum(shares * gaps, -1)
    log_equator = math.log(2) + (d - 1) / 2 * math.log(math.pi) - math.lgamma((d - 1) / 2)
    return -jax.nn.logsumexp(logs, -1) - log_equator, mean, jnp.sum(shares * (gaps - mean[..., None]) ** 2, -1)


def draw_gaps(key: Array, kappa: Array, d: int) -> Array:
    """One gap for each κ, by the rejection sampler of Wood (1994), rewritten in gaps so that it does not cancel."""
    b = (d - 1) / (2 * kappa + jnp.hypot(2 * kappa, d - 1))
    peak = 2 * b / (1 + b)

    def propose(state: tuple[Array, Array]) -> tuple[Array, Array]:
        key, first, second = jax.random.split(state[0], 3)
        logs = draws.log_gamma_ratio(first, jnp.full((2, *kappa.shape), (d - 1) / 2, kappa.dtype))
        z = jax.nn.sigmoid(logs[0] - logs[1])
        gaps = 2 * b * z / (1 - z + b * z)
        log_odds = kappa * (peak - gaps) + (d - 1) * jnp.log((1 + (1 - peak) * gaps / peak) / (2 - peak))
        rejected = log_odds < -jax.random.exponential(second, kappa.shape, kappa.dtype)
        return key, jnp.where((state[1] < 0) & ~rejected, gaps, state[1])

    return lax.while_loop(lambda state: jnp.any(state[1] < 0), propose, (key, -jnp.ones_like(kappa)))[1]


class VonMisesFisherParams(Params):
    """Attributes:
    axis: (k, d) the direction, at any length.
    """

    axis: Array
    log_concentration: Array

    value_names = ("direction", "concentration")

    @property
    def direction(self) -> Array:
        """(k, d) unit vectors."""
        return unit(self.axis)

    @property
    def concentration(self) -> Array:
        """(k,)."""
        return jnp.exp(self.log_concentration)

    @property
    def gap_moments(self) -> tuple[Array, Array, Array]:
        return gap_moments(self.concentration, self.axis.shape[-1])


class VonMisesFisher(Family):
    """Unit vectors with p(x) ∝ exp(concentration · direction · x) on the sphere (Banerjee et al., 2005).

    The values are `direction` (k, d) and `concentration` (k,). With `missing`, a row is seen or NaN as a whole.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_options(VonMisesFisherParams.value_names)
        _check_values(self.fixed or {})

    def kernel(self, params: VonMisesFisherParams) -> Kernel:
        return ChordKernel(params, params.gap_moments[0])

    def fast_kernel(
        self, params: VonMisesFisherParams, log_weights: Array, precise: bool
    ) -> tuple[Kernel, Array] | None:
        if self.missing:
            return None
        kappa, d = params.concentration[:, None], params.axis.shape[1]
        coefficients = jnp.concatenate([params.gap_moments[0][:, None] - kappa, kappa * params.direction], 1)
        size = jnp.where(jnp.isneginf(log_weights), 0, lax.stop_gradient(params.concentration))
        return CosineKernel(coefficients, params), is_harmless(size, d, precise)

    def maximize(self, about: VonMisesFisherParams, stats: Stats) -> Estimate:
        (k, d), eps = about.axis.shape, epsilon(about.axis)
        live = stats["seen"] > 1e-30 * stats["count"].sum()
        weight = jnp.where(live, stats["seen"], 1)
        offset, old_gap = stats["offset"] / weight[:, None], jnp.where(live, stats["gap"] / weight, 0.5)
        direction = self.constrain(about.replace(axis=about.direction + offset), k).direction
        turn = direction - about.direction
        floor = lax.stop_gradient(jnp.maximum(16 * eps * old_gap, (256 * eps) ** 2))
        gap = jnp.maximum(old_gap + jnp.sum(turn * (turn / 2 - offset), 1), floor)

        def newton(_: int, kappa: Array) -> Array:
            mean, variance = gap_moments(kappa, d)[1:]
            return jnp.maximum(kappa + (mean - gap) / variance, LEAST)

        length = jnp.maximum(1 - gap, LEAST)
        start = lax.stop_gradient(length * (d - length**2) / (gap * (1 + length)))
        # The statistics cannot resolve a density that is very much narrower than the anchor's.
        reach = lax.stop_gradient(jnp.maximum(about.concentration, d) * eps**-0.4)
        kappa = jnp.minimum(lax.fori_loop(0, 4, newton, start), reach)
        params = VonMisesFisherParams(
            jnp.where(live[:, None], direction, about.axis), jnp.where(live, jnp.log(kappa), about.log_concentration)
        )
        live &= self.is_free("concentration", (k,))
        return Estimate(
            params, live & (gap <= floor), jnp.any(live & ((old_gap > 16 * gap) | (kappa > 16 * about.concentration)))
        )

    def observe(self, x: Any, dtype: Any) -> Array:
        x = super().observe(x, dtype)
        if x.shape[1] < 2:
            raise ValueError(
                "VonMisesFisher needs unit vectors of 2 or more columns. Pass an angle as its cosine and sine."
            )
        return x

    def faults(self, x: Array) -> Faults:
        holes = jnp.isnan(x)
        return super().faults(x) | {
            "is not a unit vector. Divide each row by its length": jnp.abs(jnp.sum(x**2, 1) - 1) > 0.02,
            "is partly NaN, but a direction can only be missing as a whole": holes.any(1) & ~holes.all(1),
        }

    def marginals(self, params: VonMisesFisherParams, given: None) -> Marginals:
        """The moments. A coordinate's cdf has no closed form."""
        direction, (_, gap, along) = params.direction, params.gap_moments
        d, outer = direction.shape[1], direction[:, :, None] * direction[:, None]
        across = (gap * (2 - gap) - along) / (d - 1)
        covariance = along[:, None, None] * outer + across[:, None, None] * (jnp.eye(d, dtype=gap.dtype) - outer)
        variance = along[:, None] * direction**2 + across[:, None] * (1 - direction**2)
        return Marginals((1 - gap[:, None]) * direction, variance, covariance=covariance)

    def sample(self, params: VonMisesFisherParams, z: Array, key: Array, given: None) -> Array:
        first, second = jax.random.split(key)
        direction = params.direction[z]
        gap = draw_gaps(first, params.concentration[z], direction.shape[1])[:, None]
        across = jax.random.normal(second, direction.shape, direction.dtype)
        across = unit(across - direction * jnp.sum(across * direction, 1, keepdims=True))
        return unit((1 - gap) * direction + jnp.sqrt(gap * (2 - gap)) * across)

    def impute(self, params: VonMisesFisherParams, x: Array, q: Array) -> Array:
        return jnp.where(jnp.isnan(x), (q * (1 - params.gap_moments[1])) @ params.direction, x)

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> VonMisesFisherParams:
        return VonMisesFisherParams(jnp.tile(unit(weights @ jnp.nan_to_num(x)), (k, 1)), jnp.zeros(k, x.dtype))

    def params(self, values: Values, k: int) -> VonMisesFisherParams:
        check_names(values, VonMisesFisherParams.value_names, "VonMisesFisher")
        arrays = {name: as_floats(value) for name, value in values.items()}
        direction, kappa = cast((arrays["direction"], arrays["concentration"]), float_type(arrays))
        if direction.ndim != 2 or len(direction) != k or kappa.shape != (k,):
            raise ValueError(
                f"direction must have shape (k, d) and concentration (k,) with k = {k}, "
                f"but they have {direction.shape} and {kappa.shape}."
            )
        _check_values(arrays)
        return VonMisesFisherParams(direction, NON_NEGATIVE.to_leaf(kappa))

    def constrain(self, params: VonMisesFisherParams, k: int) -> VonMisesFisherParams:
        """The free entries of a direction are scaled to the length that the fixed ones leave."""
        if not self.fixed:
            return params
        held, kappa = self.held("direction", params.axis), self.held("concentration", params.log_concentration)
        free, held = jnp.isnan(held), jnp.nan_to_num(held)
        rest = jnp.sqrt(jnp.maximum(1 - jnp.sum(held**2, 1, keepdims=True), LEAST**2))
        axis = jnp.where(free, rest * unit(jnp.where(free, params.axis, 0)), held)
        log_kappa = jnp.where(jnp.isnan(kappa), params.log_concentration, NON_NEGATIVE.to_leaf(kappa))
        return VonMisesFisherParams(axis, log_kappa)

    def num_params(self, params: VonMisesFisherParams) -> Array:
        turns = jnp.maximum(self.is_free("direction", params.axis.shape).sum(1) - 1, 0)
        return jnp.sum(turns + self.is_free("concentration", turns.shape))

    def units(self, params: VonMisesFisherParams) -> VonMisesFisherParams:
        kappa, (_, mean, variance) = params.concentration, params.gap_moments
        turn = jnp.sqrt(jnp.sum(params.axis**2, 1) / (kappa * (1 - mean) + 0.01))
        return VonMisesFisherParams(
            jnp.broadcast_to(turn[:, None], params.axis.shape), lax.rsqrt(kappa * variance * kappa + 0.01)
        )


class ChordKernel(Kernel):
    """Works with the gap 1 − direction · x as half the squared chord, which does not cancel.

    The statistics are the weight of the rows that were `seen`, and their sums of `offset` x − direction and `gap`.
    """

    params: VonMisesFisherParams
    peak: Array

    def view(self, x: Array) -> tuple[Array, Array, Array]:
        seen = ~jnp.isnan(x[0])
        offsets = unit(jnp.where(seen, x, 1), 0) - self.params.direction[:, :, None]
        return seen.astype(x.dtype), offsets, 0.5 * jnp.sum(offsets**2, 1)

    def log_prob(self, view: tuple[Array, Array, Array]) -> Array:
        return view[0] * (self.peak[:, None] - self.params.concentration[:, None] * view[2])

    def sums(self, view: tuple[Array, Array, Array], q: Array) -> Stats:
        seen, offsets, gaps = q * view[0], *view[1:]
        offset, gap = jnp.sum(seen[:, None] * offsets, -1), jnp.sum(seen * gaps, -1)
        return {"count": q.sum(-1), "seen": seen.sum(-1), "offset": offset, "gap": gap}

    def rounding_error(self) -> Array:
        eps, kappa = epsilon(self.peak), self.params.concentration
        return eps * (jnp.abs(self.peak) + jnp.sqrt(kappa) + eps * kappa)


class CosineKernel(LinearKernel):
    params: VonMisesFisherParams

    def view(self, x: Array) -> Array:
        return jnp.concatenate([jnp.ones_like(x[:1]), unit(x, 0)])

    def statistics(self, sums: Array) -> Stats:
        count, total, direction = sums[0], sums[1:].T, self.params.direction
        offset, gap = total - count[:, None] * direction, count - jnp.sum(total * direction, 1)
        return {"count": count, "seen": count, "offset": offset, "gap": gap}

    def rounding_error(self) -> Array:
        return epsilon(self.coefficients) * (jnp.abs(self.coefficients[:, 0]) + self.params.concentration)


def _check_values(values: Any) -> None:
    NON_NEGATIVE.check("concentration", values.get("concentration", 1.0))
    if is_concrete(direction := values.get("direction", np.nan)):
        direction = np.atleast_1d(direction)
        squares = np.nansum(direction**2, -1)
        if np.any((squares > 1.02) | ((squares < 0.98) & ~np.isnan(direction).any(-1))):
            raise ValueError(f"direction must hold unit vectors, but their lengths are {np.sqrt(squares)}.")
