"""scikit-learn's variational estimator, around `jaxem.Variational`.

Two of its conventions differ from jaxem's. Its diagonal and spherical covariances are restricted posteriors under a
full Wishart prior. And each of k components holds 1 / k of a tied covariance's degrees of freedom and scale.
"""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import digamma, gammaln
from sklearn.utils.validation import check_is_fitted

import jaxem
from jaxem.data.tiling import Use
from jaxem.entry import call
from jaxem.numerics.control import compiled
from jaxem.numerics.pytree import Tree
from jaxem.protocols.family import Values
from jaxem.sklearn import factors
from jaxem.sklearn.estimator import BaseMixture, of_shape
from jaxem.variational.conjugate import Posterior

_WEIGHT_PRIORS = {"dirichlet_process": jaxem.priors.DirichletProcess, "dirichlet_distribution": jaxem.priors.Dirichlet}
_RIDGE = 1e-6  # of each variance, for a default prior that would be singular


class BayesianGaussianMixture(BaseMixture):
    """Variational Bayes with the arguments, attributes and methods of `sklearn.mixture.BayesianGaussianMixture`.

    It adds `sample_weight`, as frequencies, and `to_jaxem`. The arguments that are not listed here are those of
    `GaussianMixture`. The priors have scikit-learn's defaults, which are stronger than those of `jaxem.Variational`.

    Args:
        tol: The rise in `lower_bound_`, a total, that may be left. None leaves about 0.01. 0 takes plain steps.
        n_init: The number of plain starts. None searches, and merges the components that are not needed.
        weight_concentration_prior_type: "dirichlet_process" or "dirichlet_distribution".
        weight_concentration_prior: By default 1 / n_components.
        mean_precision_prior: How many rows `mean_prior` is worth. By default 1.
        mean_prior: By default the mean of the data.
        degrees_of_freedom_prior: Over d − 1 for d columns. By default d.
        covariance_prior: In the shape of one component's covariance. By default that of the data.
    """

    def __init__(
        self,
        *,
        n_components: int = 1,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float = 0.0,
        max_iter: int | None = None,
        n_init: int | None = None,
        init_params: str | None = None,
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: Any = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weight_concentration_prior_type = weight_concentration_prior_type
        self.weight_concentration_prior = weight_concentration_prior
        self.mean_precision_prior = mean_precision_prior
        self.mean_prior = mean_prior
        self.degrees_of_freedom_prior = degrees_of_freedom_prior
        self.covariance_prior = covariance_prior
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval

    def score_samples(self, X: Any) -> np.ndarray:
        """(n,) each row's term of the bound, as in scikit-learn. For the posterior predictive, use `to_jaxem`."""
        terms = self._for_rows(
            lambda *args: call(jaxem.Mixture.log_prob, *args, local=True, use=Use.EACH, pads=True), X
        )
        df, d = float(np.mean(self.degrees_of_freedom_)), self.means_.shape[1]
        return terms + (_log_determinant_gap(df, d) - _log_determinant_gap(self._sharers * df, d)) / 2

    def to_jaxem(self) -> tuple[jaxem.Variational, Tree]:
        """The fit as `(model, params)`, for the rest of jaxem. Without x64 the parameters are float32."""
        check_is_fitted(self)
        model, params = self._fitted(self.means_.dtype)
        return jaxem.Variational(model.model), params

    # The priors.

    def _model_for(self, X: np.ndarray, weights: np.ndarray) -> jaxem.Variational:
        if self.weight_concentration_prior_type not in list(_WEIGHT_PRIORS):
            raise ValueError(
                f"weight_concentration_prior_type must be one of {tuple(_WEIGHT_PRIORS)}, "
                f"not {self.weight_concentration_prior_type!r}."
            )
        d, mean = X.shape[1], np.average(X, axis=0, weights=weights)
        self.weight_concentration_prior_ = self._number("weight_concentration_prior", 1 / self.n_components)
        self.mean_precision_prior_ = self._number("mean_precision_prior", 1.0)
        self.degrees_of_freedom_prior_ = self._number("degrees_of_freedom_prior", d, over=d - 1)
        self.mean_prior_ = (
            mean.astype(X.dtype) if self.mean_prior is None else of_shape(self.mean_prior, (d,), "mean_prior")
        )
        if self.covariance_prior is None:
            self.covariance_prior_ = self._covariance_of(X - mean, weights).astype(X.dtype)[()]
        elif self.covariance_type == "spherical":
            self.covariance_prior_ = self._number("covariance_prior", 1.0)
        else:
            shape = (d,) if self._is_diagonal else (d, d)
            self.covariance_prior_ = of_shape(self.covariance_prior, shape, "covariance_prior")
            factors.checked_factor(self.covariance_prior_[None], "covariance_prior")
        return self._variational(self.n_components)

    def _number(self, name: str, default: float, over: float = 0) -> Any:
        value = getattr(self, name)
        if value is not None and not (isinstance(value, numbers.Real) and over < float(value) < np.inf):
            raise ValueError(f"{name} must be a number greater than {over}, not {value!r}.")
        return default if value is None else value

    def _covariance_of(self, centred: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """That of the data in the structure's shape, made regular if it is not."""
        total = weights.sum()
        centred = centred * np.sqrt(weights / (total - 1 if total >= 2 else total))[:, None]
        variance = np.einsum("nd,nd->d", centred, centred)
        constant = variance <= (np.finfo(self.mean_prior_.dtype).eps * self.mean_prior_) ** 2
        variance = np.where(constant, _RIDGE * np.where(self.mean_prior_ == 0, 1, self.mean_prior_**2), variance)
        if self._is_diagonal:
            return np.asarray(variance.mean() if self.covariance_type == "spherical" else variance)
        covariance = centred.T @ centred
        if np.linalg.eigvalsh(covariance / np.sqrt(variance) / np.sqrt(variance)[:, None])[0] > _RIDGE:
            return covariance
        return covariance + np.diag(np.where(constant, 1, _RIDGE) * variance)

    @property
    def _sharers(self) -> int:
        return self.n_components if self.covariance_type == "tied" else 1

    def _variational(self, k: int) -> Any:
        df, scale = (
            self._sharers * np.asarray(value) for value in (self.degrees_of_freedom_prior_, self.covariance_prior_)
        )
        prior = jaxem.priors.NormalInverseWishart(self.mean_prior_, self.mean_precision_prior_, df, scale)
        weights = _WEIGHT_PRIORS[self.weight_concentration_prior_type](self.weight_concentration_prior_)
        plain = self._model(k)
        model: Any = jaxem.Variational(plain.replace(family=plain.family.replace(prior=prior), prior=weights))
        return model.replace(family=model.family.replace(wishart=self._is_diagonal))

    # Between the attributes and the parameters.

    def _keep(self, result: jaxem.Result, total: float, before: float) -> None:
        logits, sizes = jax.device_get((result.params.mixing.logits, result.params.components.log_sizes))
        own, df = np.exp(logits), np.exp(sizes["df"]) / self._sharers
        rest = np.append(np.cumsum(np.maximum(own[:0:-1] - 1, 0))[::-1], 0) + self.weight_concentration_prior_
        self.weight_concentration_ = (own, rest.astype(own.dtype)) if self._has_sticks else own
        self.mean_precision_ = np.exp(sizes["strength"])
        self.degrees_of_freedom_ = df[0] if self.covariance_type == "tied" else df
        super()._keep(result, total, before)

    @property
    def _has_sticks(self) -> bool:
        return self.weight_concentration_prior_type == "dirichlet_process"

    def _fitted(self, dtype: Any) -> tuple[Any, Tree]:
        sizes = {
            "concentration": self.weight_concentration_[0] if self._has_sticks else self.weight_concentration_,
            "df": self._sharers * np.atleast_1d(self.degrees_of_freedom_),
            "strength": self.mean_precision_,
        }
        model, sizes = self._variational(len(self.means_)), {name: np.asarray(v, dtype) for name, v in sizes.items()}
        return model, _as_params(model, self._fitted_values(dtype), sizes)

    def _unit(self, total: float) -> float:
        return total

    def _bounds(self, means: Any, total: float) -> Any:
        """scikit-learn leaves out the normalisers of the priors and of the rows' densities."""
        k, d, shared = self.n_components, len(self.mean_prior_), self._sharers
        alpha, df, scale = self.weight_concentration_prior_, self.degrees_of_freedom_prior_, self.covariance_prior_
        scale = np.asarray(scale, float) / df
        log_determinant = np.linalg.slogdet(scale)[1] if scale.ndim == 2 else np.log(np.broadcast_to(scale, d)).sum()
        after = df + total / k
        left_out = (
            (total * np.log(2 * np.pi) - k * np.log(self.mean_precision_prior_)) * d / 2
            + (-k * np.log(alpha) if self._has_sticks else k * gammaln(alpha) - gammaln(k * alpha))
            + k / shared * (_log_normalizer(shared * df, d) - shared * df / 2 * log_determinant)
            + (shared * _log_normalizer(after, d) - _log_normalizer(shared * after, d))
        )
        return means * total + left_out


def _log_normalizer(df: float, d: int) -> float:
    """Of a Wishart distribution whose mean is the identity, without its powers of π."""
    return float(gammaln((df - np.arange(d)) / 2).sum() - df * d / 2 * np.log(df / 2))


def _log_determinant_gap(df: float, d: int) -> float:
    return float(np.sum(digamma((df - np.arange(d)) / 2) - np.log(df / 2)))


@compiled()
def _as_params(model: Any, values: Values, sizes: Values) -> Tree:
    params, logs = factors.as_params(model.model, values), jax.tree.map(jnp.log, sizes)
    mixing = model.mixer.from_logits(logs.pop("concentration"))
    return model.constrain(params.replace(mixing=mixing, components=Posterior(params.components, logs)))
