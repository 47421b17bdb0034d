"""Which algorithm a fit runs when the user names none."""

from jaxem.algorithms.base import Algorithm
from jaxem.algorithms.quasi_newton import QuasiNewton
from jaxem.algorithms.squarem import Squarem
from jaxem.core.iterative import is_iterative
from jaxem.core.model import Model


def default_algorithm(model: Model) -> Algorithm:
    """Where the M-step is a search, one search on the likelihood itself beats a search after each E-step."""
    return QuasiNewton() if is_iterative(model) else Squarem()
