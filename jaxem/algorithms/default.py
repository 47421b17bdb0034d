"""Which algorithm a fit runs."""

import jax

from jaxem.algorithms.em import EM
from jaxem.algorithms.monte_carlo import MonteCarlo
from jaxem.algorithms.quasi_newton import QuasiNewton
from jaxem.algorithms.squarem import Squarem
from jaxem.data.arrays import Data
from jaxem.protocols.algorithm import Algorithm
from jaxem.protocols.model import Model

_MANY_ROWS = 2**16  # `python -m benchmarks.algorithms` compares the two algorithms
_MOST_PARAMS = 2**20  # L-BFGS keeps 36 copies of the parameters


def default_algorithm(model: Model) -> Algorithm:
    if model.draws or not model.has_likelihood:
        return EM()  # an extrapolation would magnify the noise, or could not be checked
    # Without a closed form, L-BFGS on the likelihood itself is faster than an inner optimisation after each E-step.
    return QuasiNewton() if model.iterative or model.is_slow else Squarem()


def default_for_data(model: Model, data: Data) -> Algorithm:
    """`QuasiNewton` needs fewer passes than `Squarem` and more compilation, which only many rows repay."""
    algorithm, leaves = default_algorithm(model), jax.tree.leaves(data.x)
    if not (model.rowwise and leaves and leaves[0].ndim) or model.is_variational or len(leaves[0]) < _MANY_ROWS:
        return algorithm
    columns = sum(leaf.size for leaf in leaves) // len(leaves[0])
    return QuasiNewton() if model.num_components * columns**2 <= _MOST_PARAMS else algorithm


def with_draws(model: Model, algorithm: Algorithm) -> Algorithm:
    """The algorithm, with fresh keys for the model's E-step if that draws."""
    return MonteCarlo(algorithm) if model.draws else algorithm
