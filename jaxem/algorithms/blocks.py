"""What the algorithms that visit the rows block by block share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.data.rows import Rows
from jaxem.protocols.model import Model


def deal(model: Model, rows: Rows, count: int, epoch: Array | int = 0) -> Rows:
    """The rows as `count` blocks on a leading axis, dealt differently for each `epoch`.

    Each run of `count` neighbours gives one row to every block, starting from a pseudo-random block.
    So every block resembles the whole, also if the rows are sorted or periodic, and nothing needs sorting.
    """
    size = -(-rows.size // count)
    first = jax.random.randint(jax.random.fold_in(jax.random.key(0), epoch), (size,), 0, count)
    index = count * jnp.arange(size) + (jnp.arange(count)[:, None] + first) % count
    blocks = jax.tree.map(lambda leaf: leaf[jnp.minimum(index, rows.size - 1)], rows.data())
    blocks = blocks.replace(weights=jnp.where(index < rows.size, blocks.weights, 0))
    return jax.vmap(lambda block: model.prepare(block, rows.dtype, rows.axis_name).part_of(rows))(blocks)


def require_statistics(algorithm: Any, model: Model) -> None:
    """Raise `ValueError` unless the model's M-step needs nothing but summed statistics."""
    name = type(algorithm).__name__
    if not model.has_rows:
        raise ValueError(
            f"{name} adds up the statistics of rows, and this {type(model).__name__} has none. Use Squarem() or EM(), "
            "or write the model with CustomModel.per_row."
        )
    if not model.exact:
        raise ValueError(
            f"{name} makes its M-steps from statistics alone, but this model's M-step is iterative and must reread "
            "the data. Use Squarem(), EM() or Gradient()."
        )
