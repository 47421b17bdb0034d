"""Which algorithm a fit runs when the user names none."""

from jaxem.algorithms.base import Algorithm
from jaxem.algorithms.squarem import Squarem
from jaxem.core.model import Model


def default_algorithm(model: Model) -> Algorithm:
    return Squarem()
