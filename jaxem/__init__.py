"""The EM algorithm as pure JAX functions."""

from jaxem.algorithms.base import Algorithm, State
from jaxem.algorithms.em import EM
from jaxem.algorithms.squarem import Squarem
from jaxem.core.data import Data, pad
from jaxem.core.family import Estimate, Family
from jaxem.core.kernel import Kernel
from jaxem.core.pytree import Params
from jaxem.families.gaussian import Gaussian
from jaxem.fitting.fit import fit, init
from jaxem.fitting.result import FitWarning, Result, Status
from jaxem.models.mixture import Mixture
from jaxem.steps import (
    e_step,
    free_energy,
    free_energy_terms,
    kl_gap,
    log_prob,
    m_step,
    maximize,
    num_params,
    predict,
    prepare,
    sample,
    statistics,
    values,
)
