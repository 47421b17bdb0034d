"""The covariances of a given structure that are likeliest for each component's own scatter matrix.

With scatter S = F · Fᵀ and weights w, they minimise Σ w · [log |Σ| + tr(Σ⁻¹ S)] (Celeux and Govaert, 1995).
Two exact steps alternate, so that sum never rises: the variances along given axes, and the axes for given
variances. All work is on the factors F, which keep thin clusters.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.gaussian.structures import ShapedParams, Structure
from jaxem.numerics.control import when
from jaxem.numerics.linalg import invert_unit_lower, matmul, reflectors_of, rotation, triangular, unit_lower
from jaxem.numerics.pytree import epsilon

T = TypeVar("T")

_RESOLUTION = 16  # in roundings: an axis thinner than this, beside the longest, is lost in the error of a rotation


def settle(sweep: Callable[[T], tuple[T, Array]], state: T, dtype: Any) -> T:
    """Repeat `sweep`, which also returns the squared size of its change, until that is lost in rounding.

    It also ends once the changes stop shrinking, as at a collapsed component: the next M-step goes on from there.
    Reverse derivatives need a fixed count, and two levels of skipping make an early end cheap.
    """
    eps = epsilon(dtype)
    patience = 2 if eps > 1e-10 else 12

    def once(carry: tuple[T, Array, Array]) -> tuple[T, Array, Array]:
        state, least, tries = carry
        state, change = sweep(state)
        change = lax.stop_gradient(change).astype(dtype)
        tries = jnp.where(change > eps, jnp.where(change < 0.9 * least, patience, tries - 1), 0)
        return state, jnp.minimum(least, change), tries

    def repeated(step: Callable[[Any], Any], carry: Any) -> Any:
        return lax.fori_loop(0, 12, lambda _, carry: when(carry[2] > 0, step, carry), carry)

    return repeated(functools.partial(repeated, once), (state, jnp.array(jnp.inf, dtype), jnp.int32(patience)))[0]


def project(
    structure: Structure, about: ShapedParams, scatter: GaussianParams, weights: Array, floor: Array | None = None
) -> tuple[ShapedParams, Array]:
    """The best parameters from `about` on, and (k, d) which of their variances rest on a floor.

    `floor` is the log of the least eigenvalue. It is left to `bound_eigenvalues` if the axes are not orthogonal.
    """
    log_variance = jnp.broadcast_to(2 * about.log_scale, about.mean.shape)
    axes, floored = scatter.slopes, jnp.zeros(log_variance.shape, bool)
    if about.rotated:
        least = lax.stop_gradient(scatter.variance.max(1, keepdims=True)) * (_RESOLUTION * epsilon(weights)) ** 2
        basis = rotation(about.axes)
        basis, log_variance = _alternate(_rotate, structure, basis.mT, scatter, log_variance, weights, floor, least)
        axes, floored = reflectors_of(basis.mT), log_variance < jnp.log(2 * least)
    elif structure.orientation == "E":
        basis = invert_unit_lower(unit_lower(about.axes))
        basis, log_variance = _alternate(_shear, structure, basis, scatter, log_variance, weights)
        axes, floor = jnp.tril(invert_unit_lower(basis), -1), None
    else:
        floor = floor if axes is None else None

        def sweep(old: Array) -> tuple[Array, Array]:
            new = _variances(structure, 2 * scatter.log_scale, old, weights, floor)
            return new, jnp.max((new - old) ** 2)

        log_variance = settle(sweep, log_variance, weights.dtype) if structure.shape == "E" else sweep(log_variance)[0]
    floored = floored if floor is None else floored | _rests(log_variance, floor)
    return about.with_covariances(log_variance / 2, axes), floored


def bound_eigenvalues(
    structure: Structure, scatter: GaussianParams, weights: Array, floor: Array
) -> tuple[Array, Array, Array]:
    """`(slopes, log_scale, floored)` of the best covariances with no eigenvalue under exp(`floor`).

    For the structures that store slopes. Their problem has one minimum, so it needs no anchor.
    """
    k, d = scatter.mean.shape
    identity = jnp.broadcast_to(jnp.eye(d, dtype=weights.dtype), (structure.owners(k)[2], d, d))
    start = jnp.log(scatter.variance)
    basis, log_variance = _alternate(_rotate, structure, identity, scatter, start, weights, floor)
    slopes, pivots = triangular(basis.mT * jnp.exp(log_variance / 2)[:, None])
    return slopes, 0.5 * jnp.log(pivots), _rests(log_variance, floor)


def _rests(log_variance: Array, floor: Array) -> Array:
    return log_variance <= floor + 64 * epsilon(floor) * (1 + jnp.abs(floor))


def _alternate(
    turn: Callable[[Array, Array, Array, Array], tuple[Array, Array, Array]],
    structure: Structure,
    basis: Array,
    scatter: GaussianParams,
    log_variance: Array,
    weights: Array,
    floor: Array | None = None,
    least: Array | float = 0.0,
) -> tuple[Array, Array]:
    """The best `basis`, whose rows read the coordinates along the axes, and the log variances along them."""

    def variances(factor: Array, old: Array) -> Array:
        return _variances(structure, jnp.log(jnp.maximum(jnp.sum(factor**2, -1), least)), old, weights, floor)

    def sweep(state: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array, Array], Array]:
        basis, factor, slope = turn(*state, weights)
        new = variances(factor, state[2])
        return (basis, factor, new), jnp.maximum(slope, jnp.max((new - state[2]) ** 2))

    factor = matmul(basis, scatter.cholesky)
    basis, _, log_variance = settle(sweep, (basis, factor, variances(factor, log_variance)), weights.dtype)
    return basis, log_variance


def _variances(structure: Structure, log_scatter: Array, old: Array, weights: Array, floor: Array | None) -> Array:
    """(k, d) the best log variances, for the scatter along fixed axes. Varying volumes of one shape take a step."""
    k, d = log_scatter.shape
    if structure.shape == "V" and structure.volume == "E":
        return _equal_volumes(log_scatter, weights, floor)
    if structure.shape == "V":
        return log_scatter if floor is None else jnp.maximum(log_scatter, floor)
    volume = old.mean(1, keepdims=True) if structure.volume == "V" else jnp.zeros((k, 1), old.dtype)
    shape = logsumexp(log_scatter - volume, 0, weights[:, None])
    if floor is not None:
        shape = jnp.maximum(shape, floor - jnp.min(jnp.where(weights[:, None] > 0, volume, jnp.inf)))
    if structure.volume == "V":
        volume = logsumexp(log_scatter - shape, 1, keepdims=True) - float(np.log(d))
        volume = volume if floor is None else jnp.maximum(volume, floor - shape.min())
    return volume + shape


def _equal_volumes(log_scatter: Array, weights: Array, floor: Array | None) -> Array:
    """Each component's scatter is scaled, and clipped at the floor, to a volume at which Σ w / scaling = 1."""
    own = log_scatter.mean(1)
    volume = logsumexp(own, b=weights)
    if floor is None:
        return log_scatter + (volume - own)[:, None]
    # The axes off the floor are the longest few. Of all such sets, the true one needs the least scaling.
    d, longer = log_scatter.shape[1], log_scatter[:, None] >= log_scatter[:, :, None]
    size = longer.sum(-1).astype(own.dtype)
    offset = floor - jnp.sum(jnp.where(longer, log_scatter[:, None], 0), -1) / size

    def scaling(room: Array) -> tuple[Array, Array]:
        """The log scalings for a log volume this far above the floor, and their derivatives."""
        options = offset + room * d / size
        best = options.min(1, keepdims=True)
        return best[:, 0], jnp.max(jnp.where(options == best, d / size, 0), 1)

    def newton(_: Array, room: Array) -> Array:
        log_scaling, slope = scaling(room)
        excess = logsumexp(-log_scaling, b=weights)
        pull = jnp.exp(jnp.where(weights > 0, -log_scaling - excess, 0))
        return jnp.maximum(room + excess / jnp.sum(weights * pull * slope), 0)

    room = lax.fori_loop(0, 8, newton, jnp.maximum(volume - floor, 0))
    return jnp.maximum(log_scatter + scaling(room)[0][:, None], floor)


def _shear(basis: Array, factor: Array, log_variance: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Decorrelate the pooled scatter, with each component's volume taken out."""
    k, d = log_variance.shape
    root = jnp.where(weights > 0, jnp.sqrt(jnp.where(weights > 0, weights, 1)), 0) * jnp.exp(-log_variance.mean(1) / 2)
    lower, pivots = triangular((factor * root[:, None, None]).swapaxes(0, 1).reshape(d, k * d))
    inverse, slope = invert_unit_lower(lower), jnp.tril(lower, -1) * jnp.sqrt(pivots) / jnp.sqrt(pivots)[:, None]
    return matmul(inverse, basis), matmul(inverse, factor), jnp.max(slope**2)


def _rotate(basis: Array, factor: Array, log_variance: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Turn every pair of axes by its best angle, many pairs at once (Jacobi; Flury and Gautschi, 1986)."""
    d, eps, shared = log_variance.shape[1], epsilon(weights), len(basis) < len(factor)
    precision = jnp.exp(-log_variance)

    def pool(terms: Array) -> Array:
        return jnp.sum(weights[:, None] * terms, 0, keepdims=True) if shared else terms

    def turn(carry: tuple[Array, Array], partner: Array) -> tuple[tuple[Array, Array], Array]:
        basis, factor = carry
        side, other = jnp.sign(partner - jnp.arange(d, dtype=partner.dtype)).astype(factor.dtype), factor[:, partner]
        length, other_length = jnp.sum(factor**2, -1), jnp.sum(other**2, -1)
        gap = side * (precision[:, partner] - precision)
        gap = jnp.where(gap == 0, eps * precision, gap)  # any angle will do for now, but principal axes leave a saddle
        size = pool(jnp.abs(gap) * jnp.sqrt(length) * jnp.sqrt(other_length))
        sine = pool(gap * jnp.sum(factor * other, -1)) * side**2 / size
        cosine = pool(gap * side * (length - other_length)) / (2 * size)
        round_ = jnp.abs(sine) + jnp.abs(cosine) <= 8 * eps
        angle = (side / 2 * jnp.arctan2(jnp.where(round_, 0, sine), jnp.where(round_, 1, cosine)))[..., None]
        keep, take = jnp.cos(angle), jnp.sin(angle)
        return (keep * basis + take * basis[:, partner], keep * factor + take * other), jnp.max(sine**2)

    (basis, factor), slopes = lax.scan(turn, (basis, factor), jnp.asarray(_tournament(d)))
    return basis, factor, slopes.max()


def _tournament(d: int) -> np.ndarray:
    """(rounds, d) partners such that every two axes meet once. One that sits a round out is its own partner."""
    rounds = d - 1 + d % 2
    partner = (np.arange(rounds)[:, None] - np.arange(rounds)) % rounds
    if d % 2 == 0:
        idle = partner == np.arange(rounds)
        partner = np.column_stack([np.where(idle, rounds, partner), idle.argmax(1)])
    return partner.astype(np.int32)
