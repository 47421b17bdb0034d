"""Which algorithm a fit runs."""

from jaxem.algorithms.base import Algorithm
from jaxem.algorithms.em import EM
from jaxem.algorithms.monte_carlo import MonteCarlo
from jaxem.algorithms.squarem import Squarem
from jaxem.core.model import Model


def default_algorithm(model: Model) -> Algorithm:
    if isinstance(model, Model) and (model.draws or not model.has_likelihood):
        return EM()  # an extrapolation would magnify the noise, or could not be checked
    return Squarem()


def with_draws(model: Model, algorithm: Algorithm) -> Algorithm:
    """The algorithm, with fresh keys for the model's E-step if that draws."""
    return MonteCarlo(algorithm) if model.draws else algorithm
