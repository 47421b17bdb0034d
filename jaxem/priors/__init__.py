"""Conjugate priors. With one, a fit maximises the posterior density and F gains -log p(θ) / total weight."""

from jaxem.priors.normal import NormalInverseWishart
from jaxem.priors.scalar import Beta, Dirichlet, DirichletProcess, Gamma, NormalInverseGamma

__all__ = ["Beta", "Dirichlet", "DirichletProcess", "Gamma", "NormalInverseGamma", "NormalInverseWishart"]
