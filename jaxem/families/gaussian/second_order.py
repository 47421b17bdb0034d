"""The scores and the observed information of normal components, also with missing cells or noise.

Let the observed part of a row have the offset r from its mean, and the covariance T. Taken back to the whitened frame
of a component, T⁻¹ r becomes z and T⁻¹ becomes M. For a complete row z is the whitened offset, and M is I.
In that frame, move the mean by a and the covariance by B. The log density then changes by

    zᵀa + ½ tr B (z zᵀ − M)  −  ½ (a + B z)ᵀ M (a + B z) + ¼ tr (M B)²

to second order, so the solve that the E-step makes for each row is never differentiated.
"""

import abc
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families.gaussian.missing import Conditioned
from jaxem.families.gaussian.params import GaussianParams
from jaxem.families.gaussian.structures import NormalParams
from jaxem.numerics.linalg import matmul
from jaxem.protocols.family import SecondOrder


class NormalSecondOrder(SecondOrder):
    """The coordinates are a, and then the weight of e_i e_jᵀ + e_j e_iᵀ in B for each of the `pairs`."""

    about: GaussianParams

    @abc.abstractmethod
    def whitened(self, view: Any) -> tuple[Array, Array]:
        """z as (k, d, t), and the `pairs` of M as (k, pairs, t). An axis along which M is constant has length 1."""

    @property
    def pairs(self) -> tuple[np.ndarray, ...]:
        """The rows and the columns of the entries of M and B that need not be 0."""
        d = self.about.mean.shape[1]
        return np.diag_indices(d) if self.about.slopes is None else np.tril_indices(d)

    def coordinates(self, params: NormalParams) -> Array:
        about, params, (i, j) = self.about, params.plain, self.pairs
        if about.slopes is None:
            covariance = (params.scale / about.scale) ** 2
        else:
            factor = matmul(about.whitening, params.cholesky)
            covariance = matmul(factor, factor.mT)[:, i, j]
        return jnp.concatenate([about.whiten(params.mean - about.mean), jnp.where(i == j, 0.5, 1) * covariance], 1)

    def derivatives(self, view: Any, q: Array) -> tuple[Array, Array]:
        (z, precision), (i, j) = self.whitened(view), self.pairs
        # The square of a far row's offset could overflow. Without the barrier XLA would mask z anew for each product.
        z = lax.optimization_barrier(jnp.where(q[:, None] > 0, z, 0))
        squares = z[:, i] * z[:, j]
        moments = q[:, None] * jnp.concatenate([jnp.ones_like(z[:, :1]), z, squares - precision / 2], 1)
        sums = precision * moments.sum(-1)[:, None] if precision.shape[-1] == 1 else precision @ moments.mT
        return jnp.concatenate([z, squares - precision], 1), self._information(sums)

    def _information(self, sums: Array) -> Array:
        """(k, p, p) from Σ q M ⊗ (1, z, z zᵀ − M / 2), which is (k, pairs, 1 + p)."""
        (i, j), d = self.pairs, self.about.mean.shape[1]
        place = np.full((d, d), len(i))  # of each entry among the pairs; the others read a padding of zeros
        place[i, j] = place[j, i] = np.arange(len(i))
        sums = jnp.pad(sums, ((0, 0), (0, 1), (0, 1)))
        first, second = sums[..., 1 : d + 1], sums[..., d + 1 :]
        mixed = first[:, place[:, i], j[None]] + first[:, place[:, j], i[None]]
        orders = (i, j), (j, i)
        both = sum(second[:, place[np.ix_(a, c)], place[np.ix_(b, e)]] for a, b in orders for c, e in orders)
        return jnp.block([[sums[:, place, 0], mixed], [mixed.mT, jnp.asarray(both)]])


class ExactSecondOrder(NormalSecondOrder):
    """For cells that are either known exactly or missing."""

    def whitened(self, view: Array | Conditioned) -> tuple[Array, Array]:
        i, j = self.pairs
        identity = jnp.asarray(i == j, self.about.mean.dtype)[None, :, None]
        if not isinstance(view, Conditioned):
            return view, identity
        return view.z, identity - (view.hidden[None] if view.spread is None else view.spread[:, i, j])
