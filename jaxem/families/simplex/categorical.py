"""Columns of unordered categories."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.families.columnwise.base import column_numbers, is_count
from jaxem.families.simplex.base import SimplexFamily, SimplexParams
from jaxem.numerics.checks import positive_integer
from jaxem.numerics.pytree import Stats, Tree, static
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Family, Kernel, LinearKernel

_MANY = 48  # categories a column, above which looking a code up beats comparing it with each


class Categorical(SimplexFamily):
    """Columns of codes from 0, as in latent class analysis (Lazarsfeld and Henry, 1968).

    The value is `probs` (k, d, most categories), padded with 0, and the prior is `Dirichlet`.

    Attributes:
        num_categories: One number for all columns, or one for each.
    """

    num_categories: Any = static()

    support = "a code from 0 to num_categories − 1"

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.ndim(self.num_categories) == 0:
            self._set(num_categories=positive_integer(self.num_categories, "num_categories"))
        else:
            sizes = np.asarray(self.num_categories).tolist() or [0]
            self._set(num_categories=tuple(positive_integer(size, "num_categories") for size in sizes))

    def sizes(self, d: int) -> tuple[int, ...]:
        """The number of categories in each of d columns."""
        if isinstance(self.num_categories, int):
            return (self.num_categories,) * d
        if len(self.num_categories) != d:
            raise ValueError(f"num_categories has {len(self.num_categories)} entries, but there are {d} columns.")
        return self.num_categories

    def from_logits(self, logits: Array) -> SimplexParams:
        return SimplexParams(logits, self.sizes(logits.shape[1]))

    def check_shape(self, shape: tuple[int, ...], k: int) -> None:
        most = np.max(self.num_categories)
        if len(shape) != 3 or (shape[0], shape[2]) != (k, most):
            raise ValueError(f"probs must have shape (k, d, most categories) = ({k}, d, {most}), not {shape}.")

    def kernel(self, params: SimplexParams) -> Kernel:
        if params.possible.sum(1).mean() > _MANY:
            return LookupKernel(params.log_probs)
        return IndicatorKernel.of(params)

    def width(self, x: Array, k: int) -> int:
        d = x.shape[1]
        total = sum(self.sizes(d))
        return 2 * k + (k * d if total > _MANY * d else total)

    def in_support(self, x: Array) -> Array:
        return is_count(x) & (x < np.array([self.sizes(x.shape[1])], x.dtype))

    def expectation(self, params: SimplexParams) -> Array:
        return params.probs

    def impute(self, params: SimplexParams, x: Array, q: Array) -> Array:
        """Codes have no mean, so each NaN becomes the most probable one."""
        likeliest = jnp.argmax(jnp.tensordot(q, self.expectation(params), 1), -1)
        return jnp.where(jnp.isnan(x), likeliest.astype(x.dtype), x)

    def marginals(self, params: SimplexParams, given: None) -> Marginals:
        return code_marginals(params.probs, params.possible.sum(1) - 1)

    def sample(self, params: SimplexParams, z: Array, key: Array, given: None) -> Array:
        running = jnp.cumsum(params.probs, -1)
        uniform = jax.random.uniform(key, (len(z), running.shape[1]), running.dtype)

        def draw(row: tuple[Array, Array]) -> Array:
            table = running[row[0]]
            return jnp.sum(table <= row[1][:, None] * table[:, -1:], -1)

        codes = jax.lax.map(draw, (z, uniform), batch_size=max(2**18 // running[0].size, 1))
        return jnp.minimum(codes, params.possible.sum(1)[None] - 1).astype(running.dtype)

    def marginal(self, params: SimplexParams, columns: tuple[Any, ...]) -> tuple[Family, Tree]:
        index = column_numbers(columns, params.logits.shape[1])
        sizes = tuple(self.sizes(params.logits.shape[1])[j] for j in index)

        def pick(array: Array) -> Array:
            return jnp.broadcast_to(array, array.shape[:-2] + params.logits.shape[1:])[..., index, : max(sizes)]

        return jax.tree.map(pick, self).replace(num_categories=sizes), SimplexParams(pick(params.logits), sizes)

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> SimplexParams:
        return self.from_logits(jnp.zeros((k, x.shape[1], np.max(self.num_categories)), x.dtype))

    def points(self, x: Array) -> Array:
        """Indicators. Beyond `_MANY` categories several share one, so that starts stay cheap."""
        columns, codes = _pairs(tuple(min(size, _MANY) for size in self.sizes(x.shape[1])))
        cells = (x % _MANY)[:, columns]
        return jnp.where(jnp.isnan(cells), cells, (cells == codes.astype(x.dtype)[None]).astype(x.dtype))


class IndicatorKernel(LinearKernel):
    """A feature for each category of each column. A missing cell equals no code, so it drops out."""

    sizes: tuple[int, ...] = static()

    @classmethod
    def of(cls, params: SimplexParams) -> "IndicatorKernel":
        sizes = tuple(params.possible.sum(1).tolist())
        return cls(jnp.pad(params.log_probs[:, *_pairs(sizes)], ((0, 0), (1, 0))), sizes)

    def view(self, x: Array) -> Array:
        columns, codes = (np.r_[0, part] for part in _pairs(self.sizes))
        is_constant = jnp.arange(len(codes)) == 0
        return ((x[columns] == codes.astype(x.dtype)[:, None]) | is_constant[:, None]).astype(x.dtype)

    def statistics(self, sums: Array) -> Stats:
        position = np.zeros((len(self.sizes), max(self.sizes)), int)
        position[_pairs(self.sizes)] = np.arange(1, len(sums))
        return {"count": sums[0], "outcomes": jnp.where(position > 0, sums.T[:, position], 0)}


class LookupKernel(Kernel):
    """Gathers and scatters, whose cost does not grow with the number of categories."""

    log_probs: Array

    def view(self, x: Array) -> tuple[Array, Array]:
        """Indices into a component's table, out of its range for a missing cell."""
        return jnp.arange(len(x))[:, None], jnp.nan_to_num(x, nan=self.log_probs.shape[-1]).astype(jnp.int32)

    def log_prob(self, index: tuple[Array, Array]) -> Array:
        return jnp.moveaxis(self.log_probs, 0, -1).at[index].get(mode="fill", fill_value=0).sum(0).T

    def sums(self, index: tuple[Array, Array], q: Array) -> Stats:
        table = jnp.zeros((*self.log_probs.shape[1:], len(q)), q.dtype).at[index].add(q.T, mode="drop")
        return {"count": q.sum(-1), "outcomes": jnp.moveaxis(table, -1, 0)}


def code_marginals(probs: Array, last: Any) -> Marginals:
    """Those of the codes 0 to `last` as numbers, with their probabilities on the last axis."""
    codes = jnp.arange(probs.shape[-1], dtype=probs.dtype)
    mean = jnp.sum(probs * codes, -1)
    variance = jnp.sum(probs * (codes - mean[..., None]) ** 2, -1)
    return Marginals.counts(mean, variance, lambda x: jnp.sum(probs * (codes <= x[..., None]), -1), last)


def _pairs(sizes: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The column and the code of every category."""
    return np.repeat(np.arange(len(sizes)), sizes), np.concatenate([np.arange(size) for size in sizes])
