"""The Kalman filter and smoother, in square-root form.

Given the past, the state is z = a + S·ξ for a standard normal ξ. One step draws on three independent standard normals:
ξ, the emission noise ν and the transition noise ω. Gram-Schmidt turns them into the whitened innovation ε and the next
step's ξ′, and says what is left unknown given those two. No covariance is ever subtracted or inverted, so a diffuse
start and a singular noise are both safe in float32.

These matrices do not depend on the values of the data. Without missing cells all sequences share them, and they are
computed only until they reach their steady state. The means then cost a few small products a step.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxem.data.rows import compensated_add
from jaxem.models.state_space.emissions import Complete, Incomplete, affine, apply, orthogonalize, product, transposed
from jaxem.models.state_space.layout import Block, Tiles, buffers, scan_first, written
from jaxem.models.state_space.params import StateSpaceParams
from jaxem.numerics.control import any_lane, varying_like
from jaxem.numerics.pytree import Node, Tree, epsilon, zeros_like

T = TypeVar("T")

_STEADY = 4  # times ε: a change of the factor S, against the spread of the state, that is only rounding
_FORGOTTEN = 1e-6  # the squared effect of the initial mean on the state, from which it is taken as 0


class Gains(Node):
    """What the filter needs of one step, for the innovation e = y − loading · a.

    Attributes:
        whitening: ε = whitening · e.
        gain: What e adds to the next prediction.
        update: (2m, q) what ε adds to the means of ξ and z.
        sensitivity: Minus the derivative of ε for the initial mean.
        log_determinant: Of the factor of the covariance of e.
    """

    whitening: Array
    gain: Array
    update: Array
    sensitivity: Array
    log_determinant: Array


class Backward(Node):
    """(ξ, z, transition noise) of one step given ε and ξ′: their (3m, m) `slopes` on ξ′, and a factor of the `rest`."""

    slopes: Array
    rest: Array

    @property
    def filtered_covariance(self) -> Array:
        dim = self.slopes.shape[1]
        return _squared(self.slopes[dim : 2 * dim]) + _squared(self.rest[dim : 2 * dim])


class Filtered(Node):
    """One block after the filter: (2m, steps, n) `means` of ξ and z, and its `Backward` unless all tiles share it."""

    means: Array
    backward: Backward | None


class Totals(Node):
    """A tile's (n,) log-likelihoods, and their weighted gradient and information for the initial mean."""

    log_prob: Array
    score: Array
    information: Array


class Smoothed(Node):
    """The posterior of one block. The covariances are times the weights, and summed if the sequences share them.

    Attributes:
        state, noise: (m, steps, n) means of z and of the noise in the transition from it.
        weights, next_weights: (steps, n) those of the sequences that reach the step, and the one after it.
        covariance: Of z.
        joint: (2m, 2m, ...) of z and the noise, with `next_weights`.
    """

    state: Array
    noise: Array
    weights: Array
    next_weights: Array
    covariance: Array
    joint: Array


def _squared(factor: Array) -> Array:
    return product(factor, transposed(factor))


def _over_time(step: Callable[[T, Any], tuple[T, Any]], carry: T, xs: Tree, reverse: bool = False) -> tuple[T, Any]:
    """`lax.scan` along the last axis but one. An input for which that has length 1 serves every step."""
    length = max(leaf.shape[-2] for leaf in jax.tree.leaves(xs))
    leaves, structure = jax.tree.flatten(xs)
    varying = {i: jnp.moveaxis(leaf, -2, 0) for i, leaf in enumerate(leaves) if leaf.shape[-2] == length}

    def visit(carry: T, now: dict[int, Array]) -> tuple[T, Any]:
        return step(
            carry, jax.tree.unflatten(structure, [now.get(i, leaf[..., 0, :]) for i, leaf in enumerate(leaves)])
        )

    carry, outputs = lax.scan(visit, carry, varying, reverse=reverse)
    return carry, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -2), outputs)


def _add(sums: tuple[T, T], terms: T) -> tuple[T, T]:
    """Compensated sums, as their totals and what rounding has lost."""
    pairs = jax.tree.map(compensated_add, *sums, terms)
    return jax.tree.transpose(jax.tree.structure(terms), jax.tree.structure((0, 0)), pairs)


class Kalman:
    """The recursions for one set of parameters. With `shortcuts`, loops stop early and have no derivative."""

    def __init__(self, params: StateSpaceParams, emissions: Complete | Incomplete, tiles: Tiles, shortcuts: bool):
        self.params, self.emissions, self.shortcuts, self.dim = params, emissions, shortcuts, params.sizes.dim
        self.transition, self.noise = params.transition[..., None], params.dynamics.factor[..., None]
        identity = jnp.eye(self.dim, dtype=self.noise.dtype)
        self.first = varying_like((params.first.factor[..., None], identity[..., None]), tiles.weights)
        self.table = self._table(emissions.loading[..., None], tiles) if isinstance(emissions, Complete) else None

    # Covariances.

    def _advance(
        self, carry: tuple[Array, Array], loading: Array
    ) -> tuple[tuple[Array, Array], tuple[Gains, Backward]]:
        """One step of S, and of the derivative of the prediction for the initial mean."""
        (factor, memory), m, q = carry, self.dim, len(loading)
        mapped = product(_stacked([loading, self.transition], 0), jnp.concatenate([factor, memory], 1))
        y, state = jnp.split(mapped, [q])
        parts = [  # each as a function of ξ, ν and ω
            (y[:, :m], 1, 0),
            (state[:, :m], 0, self.noise),
            (0, 1, 0),
            (1, 0, 0),
            (factor, 0, 0),
            (0, 0, self.noise),
        ]

        def block(entry: Any, height: int, width: int) -> Array:
            return entry * jnp.eye(height, width, dtype=factor.dtype)[..., None] if isinstance(entry, int) else entry

        heights = q, m, q, m, m, m
        rows = [_stacked(list(map(block, row, [h] * 3, (m, q, m))), 1) for row, h in zip(parts, heights, strict=True)]
        coordinates, rest = orthogonalize(_stacked(rows, 0), q + m)
        innovation, following, noise, others = jnp.split(coordinates, [q, q + m, 2 * q + m])
        whitening = transposed(noise[:, :q])  # as ν enters y with the identity, its covariance with ε is that inverse
        sensitivity = product(whitening, y[:, m:])
        log_determinant = jnp.log(jnp.where(jnp.eye(q, dtype=bool)[..., None], innovation[:, :q], 1)).sum((0, 1))
        gains = Gains(
            whitening, product(following[:, :q], whitening), others[: 2 * m, :q], sensitivity, log_determinant
        )
        carry = following[:, q:], state[:, m:] - product(following[:, :q], sensitivity)
        return carry, (gains, Backward(others[:, q:], rest[q:]))

    def _table(self, loading: Array, tiles: Tiles) -> tuple[Tree, Any]:
        """The matrices of each step up to the steady state, time first, and the number of those steps."""
        if not self.shortcuts:
            return lax.scan(lambda carry, _: self._advance(carry, loading), self.first, length=tiles.length)[
                1
            ], tiles.length
        advance, longest = jax.jit(self._advance), tiles.lengths.max()

        def step(state: Any) -> Any:
            old, table, time, _ = state
            (factor, memory), matrices = advance(old, loading)
            bound = (_STEADY * epsilon(factor)) ** 2 * jnp.sum(factor**2, 1, keepdims=True)
            steady = jnp.all(((factor - old[0]) ** 2 <= bound) & (jnp.abs(memory * transposed(memory)) < _FORGOTTEN))
            return (factor, memory), written(table, matrices, time), time + 1, any_lane(~steady & (time + 1 < longest))

        table = buffers(jax.eval_shape(advance, self.first, loading)[1], tiles.length)
        start = varying_like((self.first, table, jnp.int32(0), jnp.array(True)), tiles.weights)
        return lax.while_loop(lambda state: state[3], step, start)[1:3]

    def _looked_up(self, part: int, block: Block) -> Any:
        assert self.table is not None
        table, index = self.table[0][part], jnp.minimum(block.time, self.table[1] - 1)
        options: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
        return jax.tree.map(lambda leaf: jnp.moveaxis(leaf.at[index].get(**options), 0, -2), table)

    def backward(self, block: Block, filtered: Filtered) -> Backward:
        return filtered.backward or self._looked_up(1, block)

    def _live_blocks(self, tile: Tiles) -> Array | None:
        return -(-tile.lengths.max() // tile.blocks.time.shape[1]) if self.shortcuts else None

    # Means.

    def filter(self, tile: Tiles) -> tuple[Totals, Filtered]:
        """The forward pass over one tile. The second result has a leading axis of blocks."""
        m, n = self.dim, len(tile.weights)

        def predict(mean: Array, now: Tree) -> tuple[Array, Array]:
            y, drive, loading, gain = now
            return apply(self.transition, mean) + (drive + apply(gain, y - apply(loading, mean))), mean

        def visit(carry: Any, block: Block) -> tuple[Any, Filtered]:
            mean, covariances, sums = carry
            seen, real, backward = self.emissions.collapsed(block), block.time[:, None] < tile.lengths, None
            if self.table is None:
                covariances, (gains, backward) = _over_time(self._advance, covariances, seen.loading)
            else:
                gains = self._looked_up(0, block)
            drive = affine(self.params.dynamics.weights, block.next_inputs)
            mean, predicted = _over_time(predict, mean, (seen.y, drive, seen.loading, gains.gain))
            white = jnp.where(real, apply(gains.whitening, seen.y - apply(seen.loading, predicted)), 0)
            log_prob = jnp.where(real, seen.log_density - gains.log_determinant - 0.5 * jnp.sum(white**2, 0), 0)

            weights, slopes = jnp.where(real, tile.weights, 0), gains.sensitivity
            if self.table is not None:
                slopes = jnp.where(block.time[:, None] < self.table[1], slopes, 0)
            score = jnp.sum(slopes * _pooled(weights * white, slopes)[:, None], (0, 2, 3))
            information = jnp.einsum("qitn,qjtn->ij", slopes * _pooled(weights, slopes), slopes)
            means = apply(gains.update, white) + jnp.pad(predicted, ((m, 0), (0, 0), (0, 0)))
            return (mean, covariances, _add(sums, Totals(log_prob.sum(0), score, information))), Filtered(
                means, backward
            )

        mean = jnp.broadcast_to(self.params.initial_mean[:, None], (m, n))
        covariances = None if self.table else tuple(jnp.broadcast_to(part, (m, m, n)) for part in self.first)
        zeros = Totals(*(jnp.zeros(shape, mean.dtype) for shape in (n, m, (m, m))))
        carry, filtered = scan_first(self._live_blocks(tile), visit, (mean, covariances, (zeros, zeros)), tile.blocks)
        return carry[2][0], filtered

    def smooth(
        self, tile: Tiles, filtered: Filtered, read: Callable[[Block, Smoothed], tuple[Tree, Tree]], zeros: Tree
    ) -> tuple[Tree, Tree, tuple[Array, Array]]:
        """The backward pass. `read` gives, for each block, terms to sum from `zeros` and outputs to stack.

        Returns those sums and outputs, and the mean and the summed covariance of the first state less its prior mean.
        The covariance recursion is linear, so without `outputs` one recursion serves the sum over all sequences.
        """
        m, n = self.dim, len(tile.weights)
        covariance = jnp.zeros((m, m, 1 if self.table and zeros is not None else n), tile.weights.dtype)

        def retrace(later: tuple[Array, Array], now: Tree) -> tuple[Any, Any]:
            mean, constant, slopes = now
            covariance = constant + product(product(slopes, later[1]), transposed(slopes))
            return (mean + apply(slopes, later[0]), covariance), later

        def visit(carry: Any, both: tuple[Block, Filtered]) -> tuple[Any, Tree]:
            (later, sums), (block, filtered) = carry, both
            backward, remaining = self.backward(block, filtered), tile.lengths - block.time[:, None]
            weights, next_weights = (jnp.where(remaining > ahead, tile.weights, 0) for ahead in (0, 1))
            going, ending = (_pooled(w, covariance) for w in (next_weights, jnp.where(remaining == 1, tile.weights, 0)))
            own, slopes = backward.slopes[:m], backward.slopes[m:]
            # After a sequence's last step, ξ′ keeps its prior.
            constant = (going + ending) * _squared(backward.rest[:m]) + ending * _squared(own)
            later, (mean, spread) = _over_time(retrace, later, (filtered.means[:m], constant, own), reverse=True)

            joint = going * _squared(backward.rest[m:]) + product(product(slopes, spread), transposed(slopes))
            shift, state = apply(slopes, mean), joint[:m, :m] + ending * backward.filtered_covariance
            smoothed = Smoothed(filtered.means[m:] + shift[:m], shift[m:], weights, next_weights, state, joint)
            terms, outputs = read(block, smoothed)
            return (later, None if zeros is None else _add(sums, terms)), outputs

        start = (jnp.zeros((m, n), covariance.dtype), covariance), None if zeros is None else zeros_like((zeros, zeros))
        ((mean, covariance), sums), outputs = scan_first(
            self._live_blocks(tile), visit, start, (tile.blocks, filtered), reverse=True
        )
        factor = self.params.first.factor
        return sums and sums[0], outputs, (factor @ mean, factor @ covariance.sum(-1) @ factor.T)


def _stacked(parts: list[Array], axis: int) -> Array:
    """Matrices side by side, of which some may be the same for all sequences."""
    n = max(part.shape[-1] for part in parts)
    return jnp.concatenate([jnp.broadcast_to(part, (*part.shape[:-1], n)) for part in parts], axis)


def _pooled(values: Array, matrices: Array) -> Array:
    """The values summed over the sequences, if those share the matrices."""
    return values.sum(-1, keepdims=True) if matrices.shape[-1] == 1 else values
