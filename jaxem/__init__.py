"""The EM algorithm as pure JAX functions."""

import importlib
from typing import Any

from jaxem import priors
from jaxem.algorithms.annealed import Annealed
from jaxem.algorithms.em import EM
from jaxem.algorithms.gradient import Gradient
from jaxem.algorithms.hard import Hard
from jaxem.algorithms.incremental import Incremental
from jaxem.algorithms.online import Online
from jaxem.algorithms.partial import partial_m_step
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
from jaxem.data.arrays import Data, pad
from jaxem.families.columnwise.bernoulli import Bernoulli
from jaxem.families.columnwise.beta import Beta
from jaxem.families.columnwise.binomial import Binomial
from jaxem.families.columnwise.exponential import Exponential
from jaxem.families.columnwise.gamma import Gamma
from jaxem.families.columnwise.log_normal import LogNormal
from jaxem.families.columnwise.negative_binomial import NegativeBinomial
from jaxem.families.columnwise.poisson import Poisson
from jaxem.families.columnwise.uniform import Uniform
from jaxem.families.columnwise.zero_inflated import ZeroInflated
from jaxem.families.custom import CustomFamily
from jaxem.families.elliptical.factor_analyzer import FactorAnalyzer
from jaxem.families.elliptical.noisy_gaussian import NoisyGaussian
from jaxem.families.elliptical.student_t import StudentT
from jaxem.families.gaussian.family import Gaussian
from jaxem.families.product import Product
from jaxem.families.regression.autoregression import Autoregression
from jaxem.families.regression.glm import LogisticRegression, PoissonRegression
from jaxem.families.regression.linear import LinearRegression
from jaxem.families.simplex.categorical import Categorical
from jaxem.families.simplex.multinomial import Multinomial
from jaxem.families.von_mises_fisher import VonMisesFisher
from jaxem.fitting.fit import fit, init
from jaxem.fitting.result import FitWarning, Flaw, Result, Status
from jaxem.fitting.stream import fit_stream
from jaxem.frames import encode, family_for
from jaxem.models.custom import CustomModel
from jaxem.models.gates import CustomGate, GroupGate, LinearGate
from jaxem.models.hmm import HMM
from jaxem.models.mixture import Mixture
from jaxem.models.state_space import StateSpace
from jaxem.numerics.pytree import Params, static
from jaxem.protocols.algorithm import Algorithm, State
from jaxem.protocols.distribution import Distribution, Marginals
from jaxem.protocols.family import Estimate, Family, Kernel
from jaxem.protocols.gate import Gate
from jaxem.protocols.model import Model, Statistics, Update
from jaxem.steps import (
    distribution,
    e_step,
    filtered,
    forecast,
    free_energy,
    free_energy_terms,
    kl_gap,
    latent_mean,
    log_posterior,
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
from jaxem.variational.model import Variational


def __getattr__(name: str) -> Any:
    if name in ("plot", "sklearn"):  # they need extras, so they load on first use
        return importlib.import_module(f"jaxem.{name}")
    raise AttributeError(f"module 'jaxem' has no attribute {name!r}")


__all__ = [
    "EM",
    "HMM",
    "Algorithm",
    "Annealed",
    "Autoregression",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "CustomFamily",
    "CustomGate",
    "CustomModel",
    "Data",
    "Distribution",
    "Estimate",
    "Exponential",
    "FactorAnalyzer",
    "Family",
    "FitWarning",
    "Flaw",
    "Gamma",
    "Gate",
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
    "Marginals",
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
    "StateSpace",
    "Statistics",
    "Status",
    "Stochastic",
    "StudentT",
    "Uniform",
    "Update",
    "Variational",
    "VonMisesFisher",
    "ZeroInflated",
    "aic",
    "align",
    "bic",
    "bootstrap",
    "condition",
    "distribution",
    "e_step",
    "encode",
    "family_for",
    "filtered",
    "fit",
    "fit_stream",
    "forecast",
    "free_energy",
    "free_energy_terms",
    "icl",
    "impute",
    "init",
    "kl_gap",
    "latent_mean",
    "likelihood_ratio_test",
    "load",
    "log_posterior",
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
    "static",
    "statistics",
    "summary",
    "values",
]
