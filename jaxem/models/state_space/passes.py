"""Passes over the data: the likelihood, the statistics of an E-step, and each step's distribution of the state."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.data.arrays import Data
from jaxem.models.state_space.emissions import Complete, Incomplete, affine, product, transposed
from jaxem.models.state_space.equation import Equation
from jaxem.models.state_space.kalman import Filtered, Kalman, Smoothed
from jaxem.models.state_space.layout import Block, Tiles, with_shortcuts
from jaxem.models.state_space.params import StateSpaceParams
from jaxem.numerics.control import varying_like
from jaxem.numerics.pytree import Node, static


class GaussianPaths(Node):
    """A q over the states that is a Gaussian Markov chain. All is 0 past the end of a sequence.

    Attributes:
        mean: (n, t, m).
        covariance: (n, t, m, m).
        cross_covariance: (n, t − 1, m, m) of each state, in the rows, with the one before it.
    """

    mean: Array
    covariance: Array
    cross_covariance: Array


class Sums(Node):
    """The statistics of the three equations, and the gradient and the information for the initial mean."""

    equations: tuple[Array, ...]
    score: Array
    information: Array


class Passes(Node):
    """The passes at one set of parameters. Each method takes tiles of sequences, or the sequences as `Data`."""

    params: StateSpaceParams
    missing: bool = static()
    is_diagonal: bool = static()

    @property
    def emissions(self) -> Complete | Incomplete:
        return (Incomplete if self.missing else Complete)(self.params, self.is_diagonal)

    def _kalman(self, tiles: Tiles, shortcuts: bool) -> Kalman:
        here = varying_like(self, tiles.weights)
        return Kalman(here.params, here.emissions, tiles, shortcuts)

    def log_prob(self, tiles: Tiles) -> Array:
        """(tiles, sequences) log-likelihoods."""

        def run(self: Passes, tiles: Tiles, shortcuts: bool) -> Array:
            kalman = self._kalman(tiles, shortcuts)
            return tiles.map(lambda tile: kalman.filter(tile)[0].log_prob)

        return with_shortcuts(run, self, tiles)

    def sums(self, tiles: Tiles, centre: Array) -> tuple[Array, Sums]:
        """The weighted log-likelihood, and the statistics with the state and the inputs less this centre."""

        def run(self: Passes, tiles: Tiles, centre: Array, shortcuts: bool) -> tuple[Array, Sums]:
            kalman, equations = self._kalman(tiles, shortcuts), self.params.equations[1:]
            shapes = tuple(jax.ShapeDtypeStruct((sum(e.weights.shape),) * 2, centre.dtype) for e in equations)

            def read(block: Block, smoothed: Smoothed) -> tuple[Any, None]:
                return _moments(kalman.emissions, block, smoothed, centre), None

            def visit(tile: Tiles) -> tuple[Array, Sums]:
                totals, filtered = kalman.filter(tile)
                later, _, first = kalman.smooth(tile, filtered, read, shapes)
                moments = _first_moments(*first, tile.weights), *later
                return jnp.sum(tile.weights * totals.log_prob), Sums(moments, totals.score, totals.information)

            return jax.tree.map(lambda leaf: leaf.sum(0), tiles.map(visit))

        return with_shortcuts(run, self, tiles, centre)

    def filtered(self, tiles: Tiles, lengths: Array) -> tuple[Array, Array]:
        """The (n, t, m) means and (n, t, m, m) covariances of the state given the past and the present."""

        def run(self: Passes, tiles: Tiles, lengths: Array, shortcuts: bool) -> Any:
            kalman = self._kalman(tiles, shortcuts)

            def read(block: Block, filtered: Filtered) -> tuple[Array, Array]:
                mean = filtered.means[kalman.dim :]
                covariance = kalman.backward(block, filtered).filtered_covariance
                return mean, jnp.broadcast_to(covariance, (len(mean), *mean.shape))

            found = tiles.map(lambda tile: jax.vmap(read)(tile.blocks, kalman.filter(tile)[1]))
            return tuple(tiles.by_step(leaf, lengths) for leaf in found)

        return with_shortcuts(run, self, tiles, lengths)

    def smoothed(self, tiles: Tiles, lengths: Array) -> tuple[GaussianPaths, Array]:
        """The posterior of the states, and the (n, t, d) posterior means of the observations."""

        def run(self: Passes, tiles: Tiles, lengths: Array, shortcuts: bool) -> Any:
            kalman, params, m = self._kalman(tiles, shortcuts), self.params, self.params.sizes.dim

            def read(block: Block, smoothed: Smoothed) -> tuple[None, Any]:
                state, joint = smoothed.state, smoothed.joint
                cross = jnp.tensordot(params.transition, joint[:m, :m], 1) + joint[m:, :m]
                signal = jnp.tensordot(params.emission, state, 1) + affine(params.observation.weights, block.inputs)
                return None, (state, smoothed.covariance, cross, signal + kalman.emissions.noise(block, state))

            def visit(tile: Tiles) -> Any:
                tile = tile.replace(weights=jnp.ones_like(tile.weights))
                return kalman.smooth(tile, kalman.filter(tile)[1], read, None)[1]

            mean, covariance, cross, x = (tiles.by_step(leaf, lengths) for leaf in tiles.map(visit))
            return GaussianPaths(mean, covariance, cross[:, :-1]), x

        return with_shortcuts(run, self, tiles, lengths)

    # For a q that the user gives.

    def sums_given(self, data: Data, q: GaussianPaths, centre: Array) -> tuple[Array, ...]:
        """The statistics of the three equations. Missing cells follow their distribution given the state."""
        block, params = Block.of(data), self.params
        weights, next_weights = (jnp.where(block.time[:, None] + k < data.lengths, data.weights, 0) for k in (0, 1))

        def last(leaf: Array, weights: Array) -> Array:
            leaf = jnp.moveaxis(leaf, (0, 1), (-1, -2))
            leaf = jnp.pad(leaf, [(0, 0)] * (leaf.ndim - 2) + [(0, len(weights) - leaf.shape[-2]), (0, 0)])
            return jnp.where(weights > 0, leaf, 0)

        state, covariance, transition = last(q.mean, weights), last(q.covariance, weights), params.transition
        noise = last(q.mean[:, 1:], next_weights) - jnp.tensordot(transition, state, 1)
        noise -= affine(params.dynamics.weights, block.next_inputs)
        lagged = last(q.cross_covariance, next_weights)
        cross = lagged - jnp.tensordot(transition, covariance, 1)
        spread = last(q.covariance[:, 1:], next_weights) - jnp.tensordot(transition, transposed(lagged), 1)
        spread -= product(cross, transition.T[..., None, None])
        joint = jnp.concatenate([jnp.concatenate(row, 1) for row in [(covariance, transposed(cross)), (cross, spread)]])
        smoothed = Smoothed(state, noise, weights, next_weights, weights * covariance, next_weights * joint)
        first = state[:, 0] - params.initial_mean[:, None], smoothed.covariance[:, :, 0].sum(-1)
        return _first_moments(*first, data.weights), *_moments(self.emissions, block, smoothed, centre)

    def free_energy(self, data: Data, q: GaussianPaths, centre: Array) -> Array:
        """The weighted total of E[log q(z) − log p(x, z)], for the cells of x that are not missing."""
        block, (first, dynamics, _) = Block.of(data), self.params.equations
        sums, weights = self.sums_given(data, q, centre), jnp.where(block.time[:, None] < data.lengths, data.weights, 0)
        energy = sum(map(Equation.misfit, self.params.equations, sums))
        energy += sums[0][-1, -1] * first.log_normalizer + sums[1][-1, -1] * dynamics.log_normalizer
        # Each missing cell has added its expected square of 1 to the misfit.
        energy += jnp.sum(weights * (self.emissions.log_normalizer(block) - 0.5 * jnp.isnan(block.x).sum(0)))

        # The entropy is that of the first state, and of each later one given the one before.
        def entropies(covariance: Array, weights: Array, equation: Equation) -> Array:
            identity, m = jnp.eye(covariance.shape[-1], dtype=covariance.dtype), len(equation.lower)
            covariance = jnp.where(weights[..., None, None] > 0, covariance, identity)
            log_scale = Equation.of(identity, covariance, floor=jnp.asarray(jnp.finfo(identity.dtype).tiny)).log_scale[
                ..., -m:
            ]
            return jnp.sum(weights * jnp.where(equation.is_noisy, log_scale + _ENTROPY, 0).sum(-1))

        pairs = jnp.block([[q.covariance[:, :-1], q.cross_covariance.mT], [q.cross_covariance, q.covariance[:, 1:]]])
        return energy - entropies(q.covariance[:, 0], data.weights, first) - entropies(pairs, weights[1:].T, dynamics)


_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)  # of a standard normal


def _second_moments(parts: list[Array], weights: Array, covariance: Array) -> Array:
    """The weighted sum of v · vᵀ for v = (parts, 1), of which the first entries have this summed covariance."""
    means = jnp.concatenate([*parts, jnp.ones_like(weights)[None]]).reshape(-1, weights.size)
    return (means * weights.ravel()) @ means.T + jnp.pad(covariance, (0, len(means) - len(covariance)))


def _first_moments(residual: Array, covariance: Array, weights: Array) -> Array:
    return _second_moments([residual], weights, covariance)


def _moments(emissions: Complete | Incomplete, block: Block, q: Smoothed, centre: Array) -> tuple[Array, Array]:
    """One block's statistics for the transition and for the emission."""
    m, centre = len(q.state), centre[:, None, None]
    state, joint = q.state - centre[:m], jnp.roll(q.joint.sum((2, 3)), (m, m), (0, 1))
    spread, cross = emissions.noise_covariance(block, q.covariance, q.weights)
    covariance = jnp.block([[spread, cross], [cross.T, q.covariance.sum((2, 3))]])
    return (
        _second_moments([q.noise, state, block.next_inputs - centre[m:]], q.next_weights, joint),
        _second_moments([emissions.noise(block, q.state), state, block.inputs - centre[m:]], q.weights, covariance),
    )
