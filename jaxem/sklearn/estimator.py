"""scikit-learn's arguments and attributes around `jaxem.fit`: what both estimators share, and `GaussianMixture`."""

import abc
import functools
import numbers
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

import jaxem
from jaxem.fitting.fit import fit_quietly
from jaxem.numerics.pytree import Tree
from jaxem.protocols.family import Values
from jaxem.sklearn import factors

_STRUCTURES = ("full", "tied", "diag", "spherical")
_STARTS = {
    None: None,
    "kmeans": "kmeans",
    "k-means++": "kmeans++",
    "random": "random_partition",
    "random_from_data": "random_rows",
}
_FLOATS = [np.float64, np.float32]
_HISTORY = 1000
_NATS = 0.001  # the rise in the total log-likelihood under which a warm start has converged by default


class BaseMixture(DensityMixin, BaseEstimator, abc.ABC):
    """What the two estimators share. Subclasses take the arguments, and say which model to fit."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the mixture. A row of weight 3 counts three times; `y` is ignored."""
        self._check_arguments()
        warm = self.warm_start and hasattr(self, "converged_")
        X = validate_data(self, X, dtype=_FLOATS, ensure_min_samples=2, reset=not warm)
        if len(X) < self.n_components:
            raise ValueError(f"Expected n_samples >= n_components, but {len(X)} < {self.n_components}.")
        weights = _row_weights(sample_weight, len(X))
        before = getattr(self, "lower_bound_", -np.inf) if warm else -np.inf
        with jax.enable_x64(X.dtype == np.float64):
            result = self._solve(X, weights, warm)
            self._keep(result, weights.sum(), before)
        self._report(result)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """`fit`, then `predict` on the same rows."""
        return self.fit(X, y, sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """(n,) the most probable component of each row."""
        return self._for_rows(jaxem.predict, X).astype(np.intp)

    def predict_proba(self, X: Any) -> np.ndarray:
        """(n, k) posterior probabilities of the components."""
        return self._for_rows(jaxem.e_step, X)

    def score_samples(self, X: Any) -> np.ndarray:
        """(n,) log-likelihood of each row."""
        return self._for_rows(jaxem.log_prob, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The weighted mean log-likelihood."""
        log_likelihood, n = self._total(X, sample_weight)
        return log_likelihood / n

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Draws and their components, grouped by component."""
        check_is_fitted(self)
        check_scalar(n_samples, "n_samples", numbers.Integral, min_val=1)
        random, weights = check_random_state(self.random_state), np.asarray(self.weights_, float)
        counts = random.multinomial(n_samples, weights / weights.sum())
        covariances = self._stacked(self.covariances_)
        covariances = np.broadcast_to(covariances, (len(counts), *covariances.shape[1:]))
        draws = [factors.draw(random, *component) for component in zip(self.means_, covariances, counts, strict=True)]
        return np.concatenate(draws), np.repeat(np.arange(len(counts)), counts)

    # Fitting.

    def _check_arguments(self) -> None:
        if self.covariance_type not in _STRUCTURES:
            raise ValueError(f"covariance_type must be one of {_STRUCTURES}, not {self.covariance_type!r}.")
        if self.init_params not in list(_STARTS):
            raise ValueError(f"init_params must be one of {tuple(_STARTS)}, not {self.init_params!r}.")
        whole = {"n_components": 1, "max_iter": 0, "n_init": 1, "verbose": 0, "verbose_interval": 1}
        for name, least in (whole | {"tol": 0, "reg_covar": 0}).items():
            value, kind = getattr(self, name), numbers.Integral if name in whole else numbers.Real
            if value is None and name in ("tol", "max_iter", "n_init"):
                continue
            if not (isinstance(value, kind) and least <= float(value) < np.inf):
                what = "an integer" if name in whole else "a number"
                raise ValueError(f"{name} must be {what} of at least {least}, not {value!r}.")

    @abc.abstractmethod
    def _model_for(self, X: np.ndarray, weights: np.ndarray) -> Any:
        """The model to fit to these rows."""

    def _model(self, k: int) -> jaxem.Mixture:
        return jaxem.Mixture(jaxem.Gaussian(self.covariance_type, min_variance=float(self.reg_covar) or None), k)

    @abc.abstractmethod
    def _fitted(self, dtype: Any) -> tuple[Any, Tree]:
        """The model and the parameters that the attributes hold."""

    def _bounds(self, means: Any, total: float) -> Any:
        """`lower_bound_` for these values of −F."""
        return means

    def _unit(self, total: float) -> float:
        """The weight of the rows that `lower_bound_` and `tol` refer to."""
        return 1.0

    def _solve(self, X: np.ndarray, weights: np.ndarray, warm: bool) -> jaxem.Result:
        model, total = self._model_for(X, weights), float(weights.sum())
        key = jax.random.key(check_random_state(self.random_state).randint(2**31 - 1))
        options: dict[str, Any] = {"max_steps": self.max_iter, "history": _HISTORY}
        options["tol"] = self.tol and self.tol / self._unit(total)
        options["algorithm"] = jaxem.EM() if self.tol == 0 else None
        # `_report` warns, in scikit-learn's terms.
        run = functools.partial(fit_quietly, model, jaxem.Data(X, weights), **options)
        if not warm:
            return self._search(run, key, X, weights)
        if len(self.means_) != self.n_components:
            raise ValueError(f"warm_start needs the n_components of the last fit, {len(self.means_)}.")
        return run(init=self._fitted(X.dtype)[1])

    def _search(self, run: Callable[..., jaxem.Result], key: Any, X: np.ndarray, weights: np.ndarray) -> jaxem.Result:
        return run(key=key, init=_STARTS[self.init_params], restarts=self.n_init)

    def _keep(self, result: jaxem.Result, total: float, before: float) -> None:
        """Set the attributes. `before` is the lower bound of the fit that a warm start went on from."""
        if not np.isfinite(result.log_likelihood):
            raise ValueError("The likelihood is not finite. Check the starting values and the scale of the data.")
        values = jax.tree.map(np.array, factors.as_values(result.params))
        self.weights_, self.means_, cholesky = values["weights"], values["mean"], values["cholesky"].astype(float)
        factor = 1 / cholesky if self._is_diagonal else np.triu(np.linalg.inv(cholesky.mT))
        self.covariances_, self.precisions_, self.precisions_cholesky_ = (
            self._compact(matrices).astype(self.means_.dtype)
            for matrices in (factors.squared(cholesky), factors.squared(factor), factor)
        )
        self.n_iter_, total = int(result.num_steps), float(total)
        self.lower_bound_ = float(self._bounds(float(result.log_likelihood) / total, total))
        # A step or two are too few to estimate the rise that is left, so warm starts also stop on the rise they made.
        rounding = float(np.finfo(self.means_.dtype).eps) * abs(self.lower_bound_)
        tol = max(_NATS / total * self._unit(total), rounding) if self.tol is None else self.tol
        settled = result.status == jaxem.Status.MAX_STEPS and self.n_iter_ and abs(self.lower_bound_ - before) < tol
        self.converged_ = bool(result.converged or settled)
        self.lower_bounds_ = self._bounds(-np.asarray(result.history, float)[: self.n_iter_], total).tolist()

    def _report(self, result: jaxem.Result) -> None:
        if self.verbose >= 2:
            for step in range(self.verbose_interval, len(self.lower_bounds_) + 1, self.verbose_interval):
                print(f"  Iteration {step}\t lower bound {self.lower_bounds_[step - 1]:.5f}")
        outcome = "converged" if self.converged_ else "did not converge"
        if self.verbose:
            print(f"The best run {outcome} in {self.n_iter_} iterations, with lower bound {self.lower_bound_:.5f}.")
        if not self.converged_ and self.max_iter != 0:
            warnings.warn(f"The best run {outcome}. Raise max_iter or tol.", ConvergenceWarning, stacklevel=3)
        if not self.reg_covar and (collapsed := np.flatnonzero(result.collapsed).tolist()):
            warnings.warn(
                f"Components {collapsed} collapsed onto tied values or too few rows. "
                "Use fewer components, drop constant or copied columns, or set reg_covar.",
                jaxem.FitWarning,
                stacklevel=3,
            )

    # Using the fit. It lives in the public attributes alone, so users may set them, and pickles hold only NumPy.

    def _fitted_values(self, dtype: Any) -> Values:
        cholesky = factors.covariance_factor(self._stacked(self.precisions_cholesky_))
        values = {"weights": self.weights_, "mean": self.means_, "cholesky": cholesky}
        return {name: np.asarray(value, dtype) for name, value in values.items()}

    def _for_rows(self, function: Callable[..., Any], X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, dtype=_FLOATS, reset=False)
        if X.shape[1] != self.means_.shape[1]:
            raise ValueError(f"X has {X.shape[1]} features, but means_ has {self.means_.shape[1]}.")
        with jax.enable_x64(np.result_type(X, self.means_) == np.float64):
            return np.array(function(*self._fitted(self.means_.dtype), X))

    def _total(self, X: Any, sample_weight: Any) -> tuple[float, float]:
        """The weighted total log-likelihood, and the total weight."""
        scores = self.score_samples(X)
        weights = _row_weights(sample_weight, len(scores))
        return float(weights @ np.where(weights > 0, scores, 0)), float(weights.sum())

    @property
    def _is_diagonal(self) -> bool:
        return self.covariance_type in ("diag", "spherical")

    def _stacked(self, compact: Any) -> np.ndarray:
        """From scikit-learn's shape for the structure, (k or 1, d, d) matrices or (k, d or 1) diagonals."""
        compact = np.asarray(compact, float)
        return compact.reshape(len(compact), -1) if self._is_diagonal else compact.reshape(-1, *compact.shape[-2:])

    def _compact(self, stacked: np.ndarray) -> np.ndarray:
        """The inverse of `_stacked`."""
        return {"tied": stacked[0], "spherical": stacked[:, 0]}.get(self.covariance_type, stacked)


class GaussianMixture(BaseMixture):
    """A Gaussian mixture with the arguments, attributes and methods of `sklearn.mixture.GaussianMixture`.

    It adds `sample_weight`, as frequencies, and `to_jaxem`. Results are NumPy arrays of the input's float type.

    Args:
        n_components: The number of components.
        covariance_type: "full", "tied", "diag" or "spherical".
        tol: The rise in the mean log-likelihood that may be left. None leaves about 0.01 nat in all.
            0 runs exactly `max_iter` steps of plain EM.
        reg_covar: A floor under the variances. With 0 the floor follows the data's resolution.
        max_iter: The most accelerated steps of one run. None is the default of `jaxem.fit`.
        n_init: The number of starts. None searches as `jaxem.fit` sees fit.
        init_params: "kmeans", "k-means++", "random" or "random_from_data". None mixes them.
        weights_init, means_init, precisions_init: Starting values, in the shapes of the attributes.
        random_state: A seed or a `RandomState`, for the starts and for `sample`.
        warm_start: Start from the last fit. It has also converged if it changes `lower_bound_` by less than `tol`.
        verbose: After the fit, print its outcome; from 2, also every `verbose_interval`-th step.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float = 0.0,
        max_iter: int | None = None,
        n_init: int | None = None,
        init_params: str | None = None,
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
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
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """−2 log L + 2 p. Lower is better."""
        return -2 * self._total(X, sample_weight)[0] + 2 * self._n_parameters()

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """−2 log L + p log n, where n is the total weight. Lower is better."""
        log_likelihood, n = self._total(X, sample_weight)
        return -2 * log_likelihood + self._n_parameters() * float(np.log(n))

    def to_jaxem(self) -> tuple[jaxem.Mixture, Tree]:
        """The fit as `(model, params)`, for the rest of jaxem. Without x64 the parameters are float32."""
        check_is_fitted(self)
        return self._fitted(self.means_.dtype)

    def _model_for(self, X: np.ndarray, weights: np.ndarray) -> jaxem.Mixture:
        return self._model(self.n_components)

    def _fitted(self, dtype: Any) -> tuple[jaxem.Mixture, Tree]:
        model = self._model(len(self.means_))
        return model, factors.as_params(model, self._fitted_values(dtype))

    def _search(self, run: Callable[..., jaxem.Result], key: Any, X: np.ndarray, weights: np.ndarray) -> jaxem.Result:
        model, given = self._model(self.n_components), self._given_values(X.shape[1])

        def run_from(values: Values) -> jaxem.Result:
            return run(init=factors.as_params(model, jax.tree.map(lambda value: np.asarray(value, X.dtype), values)))

        if not given:
            return super()._search(run, key, X, weights)
        if "mean" in given:
            return run_from(self._around(given["mean"], X, weights) | given)
        keys, method = jax.random.split(key, self.n_init or 1), _STARTS[self.init_params] or "kmeans"
        starts = (jaxem.init(model, jaxem.Data(X, weights), key=own, method=method) for own in keys)
        results = [run_from(factors.as_values(start) | given) for start in starts]
        return min(results, key=lambda result: (int(result.collapsed.sum()), -float(result.log_likelihood)))

    def _given_values(self, d: int) -> Values:
        """The starting values among the arguments, checked."""
        k, given = self.n_components, {}
        if self.weights_init is not None:
            given["weights"] = weights = of_shape(self.weights_init, (k,), "weights_init")
            if weights.min() < 0 or abs(weights.sum() - 1) > 1e-6:
                raise ValueError(f"weights_init must be at least 0 and sum to 1, but is {weights}.")
        if self.means_init is not None:
            given["mean"] = of_shape(self.means_init, (k, d), "means_init")
        if self.precisions_init is not None:
            shapes = {"full": (k, d, d), "tied": (d, d), "diag": (k, d), "spherical": (k,)}
            precisions = of_shape(self.precisions_init, shapes[self.covariance_type], "precisions_init")
            given["cholesky"] = factors.covariance_factor(factors.checked_factor(self._stacked(precisions)))
        return given

    def _around(self, means: np.ndarray, X: np.ndarray, weights: np.ndarray) -> Values:
        """Equal weights, and for all components the spread of the rows about the nearest of these means."""
        nearest = np.argmin([np.sum((X - mean) ** 2, axis=1) for mean in means], axis=0)
        variance = np.average((X - means[nearest]) ** 2, axis=0, weights=weights)
        variance = np.where(variance > 0, variance, 1)
        if self.covariance_type == "spherical":
            variance = variance.mean(keepdims=True)
        spread = np.tile(variance**0.5, (len(means), 1)) if self._is_diagonal else np.diag(variance**0.5)[None]
        return {"weights": np.ones(len(means)), "cholesky": spread}

    def _n_parameters(self) -> int:
        return int(jaxem.num_params(*self.to_jaxem()))


def _row_weights(sample_weight: Any, n: int) -> np.ndarray:
    if sample_weight is None or isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(n, 1 if sample_weight is None else sample_weight)
    weights = of_shape(sample_weight, (n,), "sample_weight")
    if weights.min() < 0 or weights.max() == 0:
        raise ValueError("sample_weight must not be negative, nor all zero.")
    return weights


def of_shape(value: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    array = check_array(value, dtype=np.float64, ensure_2d=False, allow_nd=True, input_name=name)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has shape {array.shape}.")
    return array
