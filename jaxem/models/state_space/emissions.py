"""What a block's observations say about the state, and what the state says about their missing cells.

Matrices have their rows and columns on the first two axes. Time and the sequences follow, where vector units want
them, and have length 1 if the matrix is the same throughout.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxem.models.state_space.layout import Block
from jaxem.models.state_space.params import StateSpaceParams
from jaxem.numerics.linalg import diagonal, diagonal_matrix, invert_unit_lower, ldl
from jaxem.numerics.pytree import Node, epsilon

_LARGE = 12  # columns, beyond which a matrix product beats a fused sum
_DEPENDENT = 64  # times ε: a column that is this close to the span of the others lies in it


def product(a: Array, b: Array) -> Array:
    """(r, k, ...) from (r, c, ...) and (c, k, ...) matrices."""
    if len(b) > _LARGE:
        return jnp.einsum("ij...,jk...->ik...", a, b)
    return (a[:, :, None] * b[None]).sum(1)


def apply(a: Array, v: Array) -> Array:
    """(r, ...) from (r, c, ...) matrices and (c, ...) vectors."""
    return product(a, v[:, None])[:, 0]


def transposed(a: Array) -> Array:
    return a.swapaxes(0, 1)


def affine(weights: Array, inputs: Array) -> Array:
    """What the inputs and the offset add to an equation with these weights."""
    offset = weights[:, -1, None, None]
    return offset + jnp.tensordot(weights[:, -1 - len(inputs) : -1], inputs, 1) if len(inputs) else offset


def orthogonalize(rows: Array, count: int, least: Array | None = None) -> tuple[Array, Array]:
    """Modified Gram-Schmidt on the first `count` of (r, c, ...) rows.

    Returns the (r, count, ...) coordinates of all rows in the basis that results, and what is left of the later rows.
    A row whose squared length has fallen to its `least` gives no direction.
    """

    def project(rows: Array, index: Array) -> tuple[Array, Array]:
        def own(array: Array) -> Array:
            return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)

        row = own(rows)
        dots = jnp.sum(rows * row, 1)
        spans = own(dots) > (jnp.finfo(rows.dtype).tiny / epsilon(rows) if least is None else own(least))
        length = jnp.where(spans, own(dots), 1)
        dots = jnp.where(spans, dots, 0)
        return rows - (dots / length)[:, None] * row, dots * lax.rsqrt(length)

    rest, coordinates = lax.scan(project, rows, jnp.arange(count, dtype=jnp.int32), unroll=count <= 2)
    return transposed(coordinates), rest[count:]


class Collapsed(Node):
    """Observations as `y = loading · z + white noise`, in no more dimensions than the state has.

    See Jungbacker and Koopman (2015). `log_density` is that of the part which says nothing of the state.
    """

    y: Array
    loading: Array
    log_density: Array


class Complete:
    """Observations without missing cells. Every step is whitened and collapsed by one matrix."""

    def __init__(self, params: StateSpaceParams, is_diagonal: bool) -> None:
        self.params, self.reader = params, params.observation.whitening(is_diagonal)
        self.loading = self.reader @ params.emission
        if len(self.reader) > params.sizes.dim:
            self.loading, inside, outside = _collapse(self.loading, self.reader)
            self.reader = jnp.concatenate([inside, outside])

    def collapsed(self, block: Block) -> Collapsed:
        white, size = jnp.tensordot(self.reader, _residuals(self.params, block), 1), len(self.loading)
        log_density = -0.5 * jnp.sum(white[size:] ** 2, 0) - self.log_normalizer(block)
        return Collapsed(white[:size], self.loading[..., None, None], log_density)

    def log_normalizer(self, block: Block) -> Array:
        return self.params.observation.log_normalizer

    def noise(self, block: Block, state: Array) -> Array:
        """(d, steps, n) the mean of the emission noise, given the observations and this state."""
        return _residuals(self.params, block) - jnp.tensordot(self.params.emission, state, 1)

    def noise_covariance(self, block: Block, covariance: Array, weights: Array) -> tuple[Array, Array]:
        """The summed covariances of the noise with itself and with a state, whose own are weighted already."""
        cross = -self.params.emission @ covariance.sum((2, 3))
        return -cross @ self.params.emission.T, cross


class Incomplete:
    """Observations with missing cells. Each step has a whitening of its own, which is 0 for those cells."""

    def __init__(self, params: StateSpaceParams, is_diagonal: bool) -> None:
        self.params, self.is_diagonal = params, is_diagonal
        self.covariance, self.emission = params.emission_covariance, params.emission[..., None, None]

    def _whitening(self, block: Block) -> tuple[Array, Array]:
        """(d, d, steps, n) matrices, or just their diagonals; and the (d, steps, n) logs of the noise's scales."""
        seen = ~jnp.isnan(block.x)
        if self.is_diagonal:
            log_scale = self.params.observation.log_scale[:, None, None]
            return jnp.where(seen, jnp.exp(-log_scale), 0), log_scale
        seen, variances = jnp.moveaxis(seen, 0, -1), diagonal(self.covariance)
        lower, pivots = ldl(
            jnp.where(seen[..., None] & seen[..., None, :], self.covariance, diagonal_matrix(variances))
        )
        pivots = jnp.maximum(pivots, jnp.exp(2 * self.params.observation.log_scale))  # as it is but for rounding
        whitening = jnp.where(seen, lax.rsqrt(pivots), 0)[..., None] * invert_unit_lower(lower)
        return jnp.moveaxis(whitening, (2, 3), (0, 1)), 0.5 * jnp.log(jnp.moveaxis(pivots, -1, 0))

    def _whiten(self, block: Block, columns: Array) -> Array:
        whitening = self._whitening(block)[0]
        return whitening[:, None] * columns if self.is_diagonal else product(whitening, columns)

    def _completed(self, block: Block, columns: Array) -> Array:
        """(d, c, steps, n) columns of noise, with the missing cells regressed on the others."""
        seen = ~jnp.isnan(block.x)[:, None]
        columns = jnp.where(seen, columns, 0)
        if self.is_diagonal:
            return columns
        solved = product(transposed(self._whitening(block)[0]), self._whiten(block, columns))
        return jnp.where(seen, columns, jnp.tensordot(self.covariance, solved, 1))

    def collapsed(self, block: Block) -> Collapsed:
        loading, white = (
            self._whiten(block, self.emission),
            self._whiten(block, _residuals(self.params, block)[:, None]),
        )
        log_density = -self.log_normalizer(block)
        if len(white) > self.params.sizes.dim:
            loading, white, outside = _collapse(loading, white)
            log_density -= 0.5 * jnp.sum(outside**2, (0, 1))
        return Collapsed(white[:, 0], loading, log_density)

    def log_normalizer(self, block: Block) -> Array:
        return jnp.where(jnp.isnan(block.x), 0, self._whitening(block)[1] + 0.5 * math.log(2 * math.pi)).sum(0)

    def noise(self, block: Block, state: Array) -> Array:
        residuals = _residuals(self.params, block) - jnp.tensordot(self.params.emission, state, 1)
        return self._completed(block, residuals[:, None])[:, 0]

    def noise_covariance(self, block: Block, covariance: Array, weights: Array) -> tuple[Array, Array]:
        loading = self._completed(block, self.emission)
        cross, unseen = -product(loading, covariance), jnp.where(jnp.isnan(block.x), weights, 0)
        if self.is_diagonal:
            hidden = self.covariance * unseen.sum((1, 2))
        else:  # given the cells that are seen, those of one step have the covariance R − R · (Mᵀ M) · R
            shared = jnp.einsum("ijtn,jk->kitn", self._whitening(block)[0], self.covariance)
            absent = jnp.isnan(block.x)
            hidden = self.covariance * jnp.einsum("itn,jtn->ij", unseen, absent.astype(unseen.dtype))
            hidden -= jnp.einsum("iktn,jktn->ij", shared * unseen[:, None], jnp.where(absent[:, None], shared, 0))
        return hidden - jnp.einsum("iktn,jktn->ij", cross, loading), cross.sum((2, 3))


def _residuals(params: StateSpaceParams, block: Block) -> Array:
    """The observations less their offset and the effect of the inputs. A missing cell counts as 0."""
    return jnp.where(jnp.isnan(block.x), 0, block.x) - affine(params.observation.weights, block.inputs)


def _collapse(loading: Array, columns: Array) -> tuple[Array, Array, Array]:
    """A (d, m, ...) loading and (d, c, ...) columns in a basis of the loading's span, and the rest of the columns."""
    dim, least = loading.shape[1], (_DEPENDENT * epsilon(loading)) ** 2 * jnp.sum(loading**2, 0)
    coordinates, rest = orthogonalize(transposed(jnp.concatenate([loading, columns], 1)), dim, lax.stop_gradient(least))
    return transposed(coordinates[:dim]), transposed(coordinates[dim:]), transposed(rest)
