"""Derivatives of a converged fit.

At a fixed point θ = T(θ, x) of the EM map, (I − ∂T/∂θ) dθ = ∂T/∂x dx. The system is solved in coordinates in
which one unit is about what one row can detect, so that its conditioning does not depend on the data's units.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jaxem.fitting.result import Result
from jaxem.numerics.control import in_own_settings
from jaxem.numerics.krylov import expose, linear_solve
from jaxem.numerics.pytree import Node, Tree, static
from jaxem.protocols.algorithm import Algorithm
from jaxem.protocols.family import Family
from jaxem.protocols.model import Model, Prepared


class _Problem(Node):
    """Functions of the parameters. All that they depend on besides is among the leaves.

    Attributes:
        step: The algorithm's fixed-point map if `exact`; else it only writes in the fixed values.
        objective: The mean log posterior density.
        family: What standardises the components, if there is one.
        exact: Whether the M-step is a formula. A guarded search stands still at the optimum, so it has no useful
            derivative, and a step along the gradient of `objective` takes its place.
    """

    step: Partial
    objective: Partial
    log_likelihood: Partial
    family: Family | None
    exact: bool = static()
    axis_name: Any = static()


def with_implicit_derivative(
    model: Model, rows: Prepared, start: Tree, algorithm: Algorithm, result: Result, closures: bool
) -> Result:
    """The same result, with derivatives. Nothing is traced for them until they are taken.

    `closures` says that a user's function closes over traced values. Only tracing it now can reach those.
    """
    family = getattr(model, "family", None) if model.num_components else None
    step = Partial(_step, algorithm, model, rows) if model.exact else Partial(_constrain, model)
    parts = [step, Partial(_objective, algorithm, model, rows), Partial(_log_likelihood, model, rows)]
    if closures:
        parts, family = [expose(part, result.params) for part in parts], None
    problem = _Problem(parts[0], parts[1], parts[2], family, model.exact, rows.axis_name)
    params, log_likelihood = _optimum(problem, start, result.params, result.log_likelihood, result.converged)
    return result.replace(params=params, log_likelihood=log_likelihood)


def _step(algorithm: Algorithm, model: Model, rows: Prepared, params: Tree) -> Tree:
    return algorithm.fixed_point(model, model.constrain(params), rows)


def _constrain(model: Model, params: Tree) -> Tree:
    return model.constrain(params)


def _objective(algorithm: Algorithm, model: Model, rows: Prepared, params: Tree) -> Array:
    return algorithm.objective(model, model.constrain(params), rows)


def _log_likelihood(model: Model, rows: Prepared, params: Tree) -> Array:
    return model.reported(model.log_likelihood(params, rows), model.log_prior(model.constrain(params)))


@jax.custom_jvp
def _optimum(problem: _Problem, start: Tree, params: Tree, total: Array, converged: Array) -> tuple[Tree, Array]:
    return params, total


@functools.partial(_optimum.defjvp, symbolic_zeros=True)
@in_own_settings
def _optimum_jvp(primals: Any, tangents: Any) -> tuple[tuple[Tree, Array], tuple[Tree, Array]]:
    problem, converged = primals[0], primals[-1]
    params, total = _optimum(*primals)  # through this rule again, for higher derivatives
    encode, decode = _coordinates(*lax.stop_gradient((problem, params)))

    def step(problem: _Problem, params: Tree) -> Tree:
        if problem.exact:
            return problem.step(params)
        slope = jax.grad(lambda s: problem.objective(jax.tree.map(jnp.add, params, decode(s))))
        return problem.step(jax.tree.map(jnp.add, params, decode(slope(jnp.zeros_like(encode(params))))))

    push = _jvp(lambda problem: step(problem, params), problem, tangents[0])
    pull = jax.linearize(lambda params: step(problem, params), params)[1]
    change = decode(linear_solve(lambda s: s - encode(pull(decode(s))), encode(push), converged, problem.axis_name))
    if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents[1])):
        # Only a run that has converged has forgotten its start.
        memory = jnp.where(converged, 0, jnp.nan).astype(total.dtype)
        moved = _jvp(lambda start: start, primals[1], tangents[1])
        change = jax.tree.map(lambda leaf, start: leaf + memory * start, change, moved)
    gain = _jvp(lambda both: both[0].log_likelihood(both[1]), (problem, params), (tangents[0], change))
    return (params, total), (change, gain)


def _jvp(function: Callable[[Tree], Tree], primal: Tree, tangent: Tree) -> Tree:
    """The change in `function`, from only those leaves that do change."""
    leaves, structure = jax.tree.flatten(primal)
    moving = {i: leaf for i, leaf in enumerate(jax.tree.leaves(tangent)) if not isinstance(leaf, SymbolicZero)}

    def of_moving(values: dict[int, Array]) -> Tree:
        return function(jax.tree.unflatten(structure, [values.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))[1]


def _coordinates(problem: _Problem, about: Tree) -> tuple[Callable[[Tree], Array], Callable[[Array], Tree]]:
    """The linear maps from a change of the parameters to a standardised vector, and back."""
    family, (flat, unravel) = problem.family, ravel_pytree(about)

    def encode(change: Tree) -> Array:
        if family is not None:
            change = change.replace(components=family.standardize(about.components, change.components))
        return ravel_pytree(change)[0]

    def decode(vector: Array) -> Tree:
        step = unravel(vector)
        if family is None:
            return step
        return step.replace(components=family.unstandardize(about.components, step.components))

    if family is not None and problem.exact:
        return encode, decode
    slope = jax.grad(lambda vector: problem.objective(jax.tree.map(jnp.add, about, decode(vector))))
    guess = jnp.where(flat == 0, 1, jnp.abs(flat)) if family is None else jnp.ones_like(flat)
    units = _balance(jax.linearize(slope, jnp.zeros_like(flat))[1], guess)
    return lambda change: encode(change) / units, lambda vector: decode(vector * units)


def _balance(curvature: Callable[[Array], Array], guess: Array) -> Array:
    """Units in which each row of a symmetric matrix has a norm of about 1, from its products with random vectors."""

    def refine(units: Array, probes: Array) -> tuple[Array, None]:
        norms = jnp.abs(lax.map(lambda probe: units * curvature(units * probe), probes)).mean(0)
        return jnp.where(norms > 0, units * lax.rsqrt(norms), units), None

    return lax.scan(refine, guess, jax.random.normal(jax.random.key(0), (3, 2, len(guess)), guess.dtype))[0]
