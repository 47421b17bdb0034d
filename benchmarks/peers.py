"""Gaussian mixture EM in each library, from one start, for a given number of iterations.

Each function takes `(x, start)` and returns `run(iterations)`, which returns the fitted `Start`.
Input checks are off where a library allows it, and conversions of the data are made beforehand.
"""

import functools
import warnings
from typing import NamedTuple

import gmmx
import jax
import jax.numpy as jnp
import numpy as np
import torch
from pomegranate.distributions import Normal
from pomegranate.gmm import GeneralMixtureModel
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from torchgmm.bayes.gmm.lightning_module import GaussianMixtureLightningModule
from torchgmm.bayes.gmm.model import GaussianMixtureModel, GaussianMixtureModelConfig

import jaxem

warnings.filterwarnings("ignore", category=ConvergenceWarning)
DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"

# gmmx factors each covariance twice a step. That is slower, and on two cores the two LAPACK calls can deadlock.
_factor = functools.cached_property(gmmx.gmm.FullCovariances.precisions_cholesky.fget)
_factor.__set_name__(gmmx.gmm.FullCovariances, "precisions_cholesky")
gmmx.gmm.FullCovariances.precisions_cholesky = _factor


class Start(NamedTuple):
    """`covariances` are (k, d, d) for full ones, or (k, d) for diagonal ones."""

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    @property
    def structure(self):
        return "full" if self.covariances.ndim == 3 else "diag"

    @property
    def precisions(self):
        return np.linalg.inv(self.covariances) if self.structure == "full" else 1 / self.covariances

    def for_jaxem(self):
        """`(model, params)`."""
        model, d = jaxem.Mixture(jaxem.Gaussian(self.structure), len(self.weights)), self.means.shape[1]
        covariances = np.asarray(self.covariances)
        if self.structure == "diag":
            covariances = covariances[:, None] * np.eye(d, dtype=covariances.dtype)
        components = {"mean": np.asarray(self.means), "covariance": (covariances + covariances.swapaxes(1, 2)) / 2}
        return model, model.params(weights=np.asarray(self.weights), components=components)


def problem(n, d, k, structure, dtype=np.float32, spread=2.0, seed=0):
    """`(x, start)`: unit clusters whose centres lie `spread` from the origin in each column, and a start near them."""
    rng = np.random.default_rng(seed)
    centres = spread * rng.normal(size=(k, d))
    x = (centres[rng.integers(k, size=n)] + rng.normal(size=(n, d))).astype(dtype)
    covariances = np.tile(np.eye(d), (k, 1, 1)) if structure == "full" else np.ones((k, d))
    parts = np.full(k, 1 / k), centres + 0.3 * rng.normal(size=(k, d)), covariances
    return x, Start(*(part.astype(dtype) for part in parts))


def with_jaxem(x, start):
    (model, params), x = start.for_jaxem(), jnp.asarray(x)

    def run(iterations):
        return jaxem.fit(model, x, init=params, algorithm=jaxem.EM(), tol=0, max_steps=iterations).params

    return run


def with_scikit_learn(x, start):
    class FromStart(GaussianMixture):
        def _initialize_parameters(self, X, random_state, **kwargs):
            self._initialize(X, None, **kwargs)  # with all three inits given, no clustering is needed

    def run(iterations):
        fitted = FromStart(
            len(start.weights),
            covariance_type=start.structure,
            tol=0,
            max_iter=iterations,
            weights_init=start.weights / start.weights.sum(),
            means_init=start.means,
            precisions_init=start.precisions,
        ).fit(x)
        return Start(fitted.weights_, fitted.means_, fitted.covariances_)

    return run


def gmmx_model(start):
    return gmmx.GaussianMixtureModelJax.from_squeezed(
        means=start.means, covariances=start.covariances, weights=start.weights, covariance_type=start.structure
    )


def gmmx_step(x, gmm):
    fitter = gmmx.EMFitter()
    return fitter.m_step(x, gmm, fitter.e_step(x, gmm)[1])


def with_gmmx(x, start):
    """Its own steps in a compiled loop. Its `fit` would compile for each count. It takes float32 only."""
    x, gmm = jnp.asarray(x), gmmx_model(start)
    loop = jax.jit(lambda x, gmm, count: jax.lax.fori_loop(0, count, lambda _, gmm: gmmx_step(x, gmm), gmm))

    def run(iterations):
        fitted = loop(x, gmm, iterations)
        return Start(fitted.weights_numpy, fitted.means_numpy, fitted.covariances.values_numpy)

    return run


def with_pomegranate(x, start):
    x = torch.from_numpy(x).to(DEVICE)

    def run(iterations):
        parts = [
            Normal(torch.tensor(mean), torch.tensor(covariance), covariance_type=start.structure, check_data=False)
            for mean, covariance in zip(start.means, start.covariances, strict=True)
        ]
        weights = torch.tensor(start.weights)
        model = GeneralMixtureModel(parts, priors=weights, max_iter=iterations, tol=-np.inf, check_data=False)
        model.to(DEVICE).fit(x)
        return _from_torch(model.priors, torch.stack([p.means for p in parts]), torch.stack([p.covs for p in parts]))

    return run


def with_torchgmm(x, start):
    """Its own training step, without the cost of Lightning's trainer and data loader around it."""
    x, (k, d) = torch.from_numpy(x).to(DEVICE), start.means.shape
    factor = np.linalg.cholesky(start.precisions) if start.structure == "full" else np.sqrt(start.precisions)

    def run(iterations):
        model = GaussianMixtureModel(GaussianMixtureModelConfig(k, d, start.structure)).to(x.dtype)
        state = {"component_probs": start.weights, "means": start.means, "precisions_cholesky": factor}
        model.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
        module = GaussianMixtureLightningModule(model, convergence_tolerance=0).to(DEVICE)
        module.log = lambda *args, **kwargs: None
        for aggregator in (module.prior_aggregator, module.mean_aggregator, module.covar_aggregator):
            aggregator.set_dtype(x.dtype)
        for _ in range(iterations):
            module.on_train_epoch_start()
            module.nonparametric_training_step(x, 0)
            module.nonparametric_training_epoch_end()
        return _from_torch(model.component_probs, model.means, model.covariances)

    return run


def _from_torch(*tensors):
    return Start(*(tensor.detach().cpu().numpy() for tensor in tensors))


PEERS = {
    "scikit-learn": with_scikit_learn,
    "gmmx": with_gmmx,
    "pomegranate": with_pomegranate,
    "torchgmm": with_torchgmm,
}
