"""Linear systems that are known only through products."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxem.numerics.control import any_lane, varying_axes
from jaxem.numerics.pytree import Node, Tree, epsilon

_MEMORY = 48
_MOST_PRODUCTS = 500


class _Solve(Node):
    """Attributes:
    directions, images: (m, p) the last directions, and their products with the matrix, which are orthonormal.
    following: The direction to try next.
    """

    solution: Array
    residual: Array
    directions: Array
    images: Array
    following: Array
    active: Array


def linear_solve(product: Callable[[Array], Array], target: Array, wanted: Array, axis_name: Any) -> Array:
    """The x with `product(x) = target`, differentiable in both modes. NaN if there is none, or if not `wanted`."""
    if axis_name is None:
        method = functools.partial(_gmres, wanted=wanted)
        return lax.custom_linear_solve(product, target, method, method)

    # `custom_linear_solve` types all its operands as varying between the shards if one is. So those that are
    # the same on all are cast before it and cast back inside it.
    def vary(leaf: Array) -> Array:
        return leaf if varying_axes(leaf) else lax.pcast(leaf, axis_name, to="varying")

    def common(leaf: Array) -> Array:
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            return lax.pmean(leaf, axis_name)
        return lax.pmax(leaf.astype(int), axis_name).astype(leaf.dtype)

    exposed = expose(product, target)
    operands, flag = jax.tree.map(vary, (exposed, wanted))

    def shared_product(vector: Array) -> Array:
        restored = jax.tree.map(lambda old, new: new if old is new else common(new), exposed, operands)
        return vary(common(restored(common(vector))))

    def shared_method(product: Callable[[Array], Array], target: Array) -> Array:
        return vary(_gmres(lambda vector: common(product(vary(vector))), common(target), common(flag)))

    return common(lax.custom_linear_solve(shared_product, vary(target), shared_method, shared_method))


def expose(function: Callable[[Tree], Tree], argument: Tree) -> Partial:
    """The same function, as a pytree whose leaves are all the arrays that it closes over."""
    closed, shape = jax.make_jaxpr(function, return_shape=True)(argument)
    jaxpr, structure = closed.jaxpr, jax.tree.structure(shape)

    def evaluate(constants: list[Array], argument: Tree) -> Tree:
        return jax.tree.unflatten(structure, jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(argument)))

    return Partial(evaluate, list(closed.consts))


def _gmres(product: Callable[[Array], Array], target: Array, wanted: Array) -> Array:
    """The solution, for a matrix whose norm is about 1.

    This is GMRES in the form that updates x as it goes (Jiránek and Rozložník, 2010), so the product is compiled
    once and the memory is bounded. A target of zeros gives zeros in any case.
    """
    eps, memory = epsilon(target), min(len(target), _MEMORY)
    size = jnp.abs(target).max()
    unit = target / jnp.where(size > 0, size, 1)
    whole = jnp.linalg.norm(unit)

    def extend(carry: tuple[Array, _Solve]) -> tuple[Array, _Solve]:
        count, last = carry
        direction = last.following / jnp.linalg.norm(last.following)
        image = product(direction)
        for _ in range(2):  # one sweep of Gram-Schmidt leaves too much in float32
            overlap = last.images @ image
            direction, image = direction - overlap @ last.directions, image - overlap @ last.images
        length = jnp.linalg.norm(image)
        regular = last.active & (length > 8 * eps * jnp.linalg.norm(direction))
        direction, image = (jnp.where(regular, vector / length, 0) for vector in (direction, image))
        along = image @ last.residual
        residual = last.residual - along * image
        left, slot = jnp.linalg.norm(residual), jnp.arange(memory)[:, None] == count % memory
        return count + 1, _Solve(
            solution=last.solution + along * direction,
            residual=residual,
            directions=jnp.where(slot, direction[None], last.directions),
            images=jnp.where(slot, image[None], last.images),
            following=jnp.where(left < 0.9 * jnp.linalg.norm(last.residual), residual, image),
            active=regular & (left > eps**0.6 * whole),
        )

    nothing = jnp.zeros((memory, 1), unit.dtype) * jnp.zeros_like(unit)[None]
    first = _Solve(jnp.zeros_like(unit), unit, nothing, nothing, unit, wanted & (size > 0))
    _, end = lax.while_loop(
        lambda carry: (carry[0] < _MOST_PRODUCTS) & any_lane(carry[1].active), extend, (jnp.int32(0), first)
    )
    return jnp.where(jnp.linalg.norm(end.residual) <= 0.02 * whole, size * end.solution, jnp.nan)
