"""Newton's method for m probabilities that are the softmax of linear predictors: a gate's, or a response's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.numerics.design import Basis, carried_back, steadied
from jaxem.numerics.linalg import matvec
from jaxem.numerics.metric import Information
from jaxem.numerics.pytree import Stats


def log_softmax(logits: Array) -> Array:
    """Of (..., m, t) logits, along their classes."""
    # JAX's hides its own shift from derivatives, so for a sure row the second ones cancel to rounding.
    largest = jnp.where(logits == logits.max(-2, keepdims=True), logits, 0).sum(-2, keepdims=True)
    return jax.nn.log_softmax(logits - largest, -2)


def softmax_sums(probs: Array, design: Array, q: Array) -> Stats:
    """The score and the information in a tile.

    Args:
        probs, q: (m, t) the probabilities, and the weight that each row gives each class.
        design: (m or 1, f, t) the features of a `Basis`.
    """
    rows = q.sum(0, keepdims=True)
    residual, spread = q - rows * probs, (probs[:, None] * design).reshape(-1, q.shape[1])
    # The blocks on the diagonal are summed apart, because p − p² would cancel.
    own, cross = steadied(rows * probs * (1 - probs), residual)[:, None] * design, (rows * spread) @ spread.T
    if len(design) == 1:  # one matrix product serves all classes
        return {"score": residual @ design[0].T, "own": own @ design[0].T, "cross": cross}
    return {"score": matvec(design, residual), "own": own @ design.mT, "cross": cross}


def softmax_information(stats: Stats, count: Array, basis: Basis) -> Information:
    """One block for the intercepts (m,) and the coefficients (m, p). Those of the first class do not move."""
    m, f = stats["score"].shape
    table = np.arange(m * f).reshape(m, f)
    order, same = np.r_[table[:, 0], table[:, 1:].ravel()], jnp.eye(m, dtype=bool)[:, None, :, None]

    def joined(own: Array, others: Any = 0) -> Array:
        """(1, m f, m f) in the order of the leaves, from the (m or 1, f, f) blocks on the diagonal."""
        return jnp.where(same, own[:, :, None], others).reshape(1, m * f, m * f)[:, order][:, :, order]

    def flat(entries: Array) -> Array:
        return jnp.broadcast_to(entries, (m, f)).reshape(1, -1)[:, order]

    total, (forth, back, shear, open_) = joined(stats["own"], -stats["cross"].reshape(m, f, m, f)), basis.maps()
    free = (order >= f)[None] & flat(basis.free)
    on_basis = Information.of(total, flat(stats["score"]), count[None], free)
    return carried_back(on_basis, joined(forth), joined(back), joined(shear), free & flat(open_))
