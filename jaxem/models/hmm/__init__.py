"""Hidden Markov models."""

from jaxem.models.hmm.model import HMM, HMMParams
from jaxem.models.hmm.passes import Paths

__all__ = ["HMM", "HMMParams", "Paths"]
