"""The EM algorithm as pure JAX functions."""

import importlib
from typing import Any

from jaxem import priors
from jaxem.algorithms.annealed import Annealed
from jaxem.algorithms.base import Algorithm, State
from jaxem.algorithms.em import EM
from jaxem.algorithms.gradient import Gradient
from jaxem.algorithms.hard import Hard
from jaxem.algorithms.incremental import Incremental
from jaxem.algorithms.online import Online
from jaxem.algorithms.quasi_newton import QuasiNewton
from jaxem.algorithms.sparse import Sparse
from jaxem.algorithms.squarem import Squarem
from jaxem.algorithms.stochastic import Stochastic
from jaxem.analysis.alignment import align
from jaxem.analysis.bootstrap import bootstrap, likelihood_ratio_test
from jaxem.analysis.conditioning import condition, impute, marginal
from jaxem.analysis.criteria import aic, bic, icl
from jaxem.analysis.errors import standard_errors
from jaxem.analysis.selection import select
from jaxem.analysis.summary import summary
from jaxem.core.data import Data, pad
from jaxem.core.family import Estimate, Family
from jaxem.core.kernel import Kernel
from jaxem.core.model import Model, Statistics, Update
from jaxem.core.pytree import Params
from jaxem.families.bernoulli import Bernoulli
from jaxem.families.beta import Beta
from jaxem.families.binomial import Binomial
from jaxem.families.categorical import Categorical
from jaxem.families.custom import CustomFamily
from jaxem.families.exponential import Exponential
from jaxem.families.factor_analyzer import FactorAnalyzer
from jaxem.families.gamma import Gamma
from jaxem.families.gaussian import Gaussian
from jaxem.families.glm import LogisticRegression, PoissonRegression
from jaxem.families.linear_regression import LinearRegression
from jaxem.families.log_normal import LogNormal
from jaxem.families.multinomial import Multinomial
from jaxem.families.negative_binomial import NegativeBinomial
from jaxem.families.noisy_gaussian import NoisyGaussian
from jaxem.families.poisson import Poisson
from jaxem.families.product import Product
from jaxem.families.student_t import StudentT
from jaxem.families.uniform import Uniform
from jaxem.families.von_mises_fisher import VonMisesFisher
from jaxem.fitting.fit import fit, init
from jaxem.fitting.result import FitWarning, Flaw, Result, Status
from jaxem.fitting.stream import fit_stream
from jaxem.frames import encode, family_for
from jaxem.models.custom import CustomModel
from jaxem.models.gates import CustomGate, GroupGate, LinearGate
from jaxem.models.hmm import HMM
from jaxem.models.mixture import Mixture
from jaxem.partial import partial_m_step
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
from jaxem.storage import load, save


def __getattr__(name: str) -> Any:
    if name in ("plot", "sklearn"):  # they need extras, so they load on first use
        return importlib.import_module(f"jaxem.{name}")
    raise AttributeError(f"module 'jaxem' has no attribute {name!r}")


__all__ = [
    "EM",
    "HMM",
    "Algorithm",
    "Annealed",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "CustomFamily",
    "CustomGate",
    "CustomModel",
    "Data",
    "Estimate",
    "Exponential",
    "FactorAnalyzer",
    "Family",
    "FitWarning",
    "Flaw",
    "Gamma",
    "Gaussian",
    "Gradient",
    "GroupGate",
    "Hard",
    "Incremental",
    "Kernel",
    "LinearGate",
    "LinearRegression",
    "LogNormal",
    "LogisticRegression",
    "Mixture",
    "Model",
    "Multinomial",
    "NegativeBinomial",
    "NoisyGaussian",
    "Online",
    "Params",
    "Poisson",
    "PoissonRegression",
    "Product",
    "QuasiNewton",
    "Result",
    "Sparse",
    "Squarem",
    "State",
    "Statistics",
    "Status",
    "Stochastic",
    "StudentT",
    "Uniform",
    "Update",
    "VonMisesFisher",
    "aic",
    "align",
    "bic",
    "bootstrap",
    "condition",
    "e_step",
    "encode",
    "family_for",
    "fit",
    "fit_stream",
    "free_energy",
    "free_energy_terms",
    "icl",
    "impute",
    "init",
    "kl_gap",
    "likelihood_ratio_test",
    "load",
    "log_prob",
    "m_step",
    "marginal",
    "maximize",
    "num_params",
    "pad",
    "partial_m_step",
    "predict",
    "prepare",
    "priors",
    "sample",
    "save",
    "select",
    "standard_errors",
    "statistics",
    "summary",
    "values",
]
