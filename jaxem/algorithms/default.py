"""Which algorithm a fit runs."""

from jaxem.algorithms.em import EM
from jaxem.algorithms.monte_carlo import MonteCarlo
from jaxem.algorithms.quasi_newton import QuasiNewton
from jaxem.algorithms.squarem import Squarem
from jaxem.protocols.algorithm import Algorithm
from jaxem.protocols.model import Model


def default_algorithm(model: Model) -> Algorithm:
    if model.draws or not model.has_likelihood:
        return EM()  # an extrapolation would magnify the noise, or could not be checked
    # Without a closed form, L-BFGS on the likelihood itself is faster than an inner optimisation after each E-step.
    return QuasiNewton() if model.iterative or model.is_slow else Squarem()


def with_draws(model: Model, algorithm: Algorithm) -> Algorithm:
    """The algorithm, with fresh keys for the model's E-step if that draws."""
    return MonteCarlo(algorithm) if model.draws else algorithm
