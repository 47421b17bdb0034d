"""Autoregressions in HMMs and mixtures, against statsmodels and NumPy."""

import itertools

import jax
import numpy as np
import pytest
from laws import assert_close
from numpy.testing import assert_allclose
from scipy import special, stats
from statsmodels.tsa.api import VAR
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

import jaxem
from jaxem import HMM, Autoregression, Data, Mixture
from jaxem.analysis.selection import on_the_same_steps

TRANSITION = np.array([[0.97, 0.03], [0.06, 0.94]])
VALUES = {
    "intercept": np.array([[0.5, 0.0], [-1.0, 1.0]]),
    "coefficients": np.array(
        [[[[0.8, 0.4], [-0.4, 0.6]], [[-0.1, 0.0], [0.1, 0.2]]], [[[0.5, -0.4], [0.4, 0.8]], [[0.2, 0.1], [0.0, -0.3]]]]
    ),
    "covariance": np.array([[[1.0, 0.5], [0.5, 0.8]], [[3.0, -0.6], [-0.6, 0.5]]]),
}
MODEL = HMM(Autoregression(2), 2)


def truth(model=MODEL):
    return model.params(initial=[0.3, 0.7], transition=TRANSITION, components=VALUES)


def simulate(rng, z, first=None):
    """(n, t, 2) series through (n, t) states, after the (2, 2) `first` steps."""
    x = np.zeros((len(z), 2 + z.shape[1], 2)) + (0 if first is None else first[[0] + [1] * (z.shape[1] + 1)])
    for t, state in enumerate(z.T):
        noise = np.einsum("nij,nj->ni", np.linalg.cholesky(VALUES["covariance"])[state], rng.normal(size=(len(z), 2)))
        lags = np.einsum("nlij,nlj->ni", VALUES["coefficients"][state], x[:, [t + 1, t]])
        x[:, t + 2] = VALUES["intercept"][state] + lags + noise
    return x[:, 2:]


def states(rng, n, t, before=(0.5, 0.5)):
    z = [rng.random(n) < before[1]]
    for _ in range(t):
        z.append(rng.random(n) < TRANSITION[z[-1].astype(int), 1])
    return np.array(z[1:], int).T


def log_densities(x):
    """(t, 2) of one series, with zeros for the steps that lack a lag."""
    means = VALUES["intercept"] + np.einsum("klij,ltj->tki", VALUES["coefficients"], np.stack([x[1:-1], x[:-2]]))
    each = [stats.multivariate_normal(cov=VALUES["covariance"][j]).logpdf(x[2:] - means[:, j]) for j in range(2)]
    return np.nan_to_num(np.r_[np.zeros((2, 2)), np.column_stack(each)])


def test_the_likelihood_of_ragged_series_with_a_gap_is_a_sum_over_paths(rng, x64):
    model, series = HMM(Autoregression(2, missing=True), 2), [rng.normal(size=(t, 2)) for t in (9, 3, 6)]
    series[0][4] = np.nan
    packed = [*series, np.ones((5000, 2))]  # so unequal that they are laid end to end
    for x, found in zip(series, np.asarray(jaxem.log_prob(model, truth(model), packed))[:3], strict=True):
        z = np.array(list(itertools.product((0, 1), repeat=len(x))))
        chain = np.log([0.3, 0.7])[z[:, 0]] + np.log(TRANSITION)[z[:, :-1], z[:, 1:]].sum(1)
        assert_allclose(found, special.logsumexp(chain + log_densities(x)[np.arange(len(x)), z].sum(1)))


def test_the_likelihood_is_that_of_statsmodels_markov_regression(rng, x64):
    x, stationary = np.cumsum(rng.normal(size=30)), np.array([2, 1]) / 3
    theirs = MarkovRegression(x[2:], 2, exog=np.c_[x[1:-1], x[:-2]], switching_variance=True)
    values = {"intercept": [[0.5], [-1.0]], "coefficients": np.reshape([0.9, -0.1, 0.4, 0.3], (2, 2, 1, 1))}
    values["covariance"] = [[[1.0]], [[2.0]]]
    params = MODEL.params(initial=stationary, transition=TRANSITION, components=values)
    expected = theirs.loglike(np.array([0.97, 0.06, 0.5, -1.0, 0.9, 0.4, -0.1, 0.3, 1.0, 2.0]))
    assert_allclose(jaxem.log_prob(MODEL, params, x)[0], expected)


def test_one_state_is_statsmodels_var_in_any_units(rng):
    x = np.float32((simulate(rng, np.zeros((1, 400), int))[0] + [0, 1000]) * [1e-4, 1e3])
    model, theirs = HMM(Autoregression(2), 1), VAR((x - x.mean(0, dtype=float)) / [1e-4, 1e3]).fit(2)
    values = {name: value[:1] for name, value in VALUES.items()}
    start = model.params(initial=[1.0], transition=[[1.0]], components=values)
    result, units = jaxem.fit(model, x, init=start, algorithm=jaxem.EM()), np.array([1e-4, 1e3])
    assert_allclose(result.params.components.coefficients[0] / units[:, None] * units, theirs.coefs, atol=1e-3)
    log_likelihood = theirs.llf - 398 * np.log(units).sum()
    assert_allclose(jaxem.bic(model, result.params, x), 13 * np.log(398) - 2 * log_likelihood, atol=0.1)


def test_the_search_finds_the_regimes_and_the_fit_can_be_stored(rng, key, tmp_path):
    z = states(rng, 1, 1000)
    x = (simulate(rng, z)[0] + 500) * [1e-3, 1e3]
    result = jaxem.fit(MODEL, x, key=key)
    same = np.mean(jaxem.predict(MODEL, result.params, x) == z)
    assert result.converged and max(same, 1 - same) > 0.95
    jaxem.save(tmp_path / "fit.npz", MODEL, result.params)
    assert_allclose(jaxem.log_prob(*jaxem.load(tmp_path / "fit.npz"), x)[0], result.log_likelihood, atol=0.1)


def test_forecasts_feed_back(rng, key):
    x, steps = simulate(rng, states(rng, 2, 12)), 20
    data = Data(x, lengths=np.array([12, 7]))
    future, last = jaxem.forecast(MODEL, truth(), data, steps), np.float64(jaxem.filtered(MODEL, truth(), data)[1, 6])

    # E[x · 1{state}] follows a linear recursion.
    shares, moments, means = last, last[:, None, None] * x[1, [6, 5]], []
    for _ in range(steps):
        shares, moments = shares @ TRANSITION, np.einsum("ij,ild->jld", TRANSITION, moments)
        new = shares[:, None] * VALUES["intercept"] + np.einsum("klij,klj->ki", VALUES["coefficients"], moments)
        moments = np.stack([new, moments[:, 0]], 1)
        means.append(new.sum(0))
    assert_allclose(future.mean[1], means, atol=1e-4)

    paths = simulate(rng, states(rng, 40_000, steps, last), x[1, 5:7])
    assert_allclose(future.variance[1], paths.var(0), rtol=0.05)
    for p in 0.025, 0.5, 0.9:
        assert_allclose(np.mean(paths < np.asarray(future.quantile(p))[1], 0), p, atol=0.012)
    draws = np.asarray(future.sample(key, 20_000))[:, 1, :, 0]
    assert_allclose(np.corrcoef(draws.T), np.corrcoef(paths[:, :, 0].T), atol=0.04)
    first = special.logsumexp(log_densities(np.r_[x[1, 5:7], [[1.0, 1.0]]])[2], b=last @ TRANSITION)
    assert_allclose(future.log_prob(np.ones(2))[1, 0], first, rtol=1e-4)


def test_draws_keep_the_first_steps_and_follow_the_dynamics(rng, key):
    given = rng.normal(size=(50, 60, 2))
    x, z = map(np.asarray, jaxem.sample(MODEL, truth(), 50, key=key, given=given))
    assert_allclose(x[:, :2], given[:, :2], rtol=1e-6)
    own = np.array([log_densities(series)[np.arange(60), path] for series, path in zip(x, z, strict=True)])
    entropies = np.array([stats.multivariate_normal(cov=matrix).entropy() for matrix in VALUES["covariance"]])
    assert abs(np.mean(own[:, 2:] + entropies[z[:, 2:]])) < 0.07


@pytest.mark.parametrize("covariance", ["full", "tied"])
def test_a_mixture_of_whole_series_of_unequal_length(covariance, rng, x64):
    x, lengths = simulate(rng, np.tile(np.arange(8)[:, None] % 2, 30)), rng.integers(10, 31, 8)
    series, model = [row[:t] for row, t in zip(x, lengths, strict=True)], Mixture(Autoregression(2, covariance), 2)
    params = model.params(
        weights=[0.5, 0.5], components=VALUES | ({} if covariance == "full" else {"covariance": np.eye(2)})
    )
    if covariance == "full":
        expected = [special.logsumexp(log_densities(row).sum(0), b=0.5) for row in series]
        assert_allclose(jaxem.log_prob(model, params, series), expected)

    found = jaxem.m_step(model, params, Data(x, lengths=lengths), np.eye(2)[np.arange(8) % 2]).components
    residuals = []
    for j in range(2):
        design = np.vstack([np.c_[np.ones(len(row) - 2), row[1:-1], row[:-2]] for row in series[j::2]])
        response = np.vstack([row[2:] for row in series[j::2]])
        line = np.linalg.lstsq(design, response)[0]
        assert_allclose(np.c_[found.intercept[j], *found.coefficients[j]], line.T, atol=1e-9)
        residuals.append(response - design @ line)
    own = np.vstack(residuals) if covariance == "tied" else residuals[1]
    assert_allclose(found.covariance[1], own.T @ own / len(own), atol=1e-9)


def test_different_orders_are_compared_on_the_same_steps(rng, x64):
    x, model = rng.normal(size=(3, 9, 2)), on_the_same_steps([Mixture(Autoregression(p), 2) for p in (2, 4)])[0]
    expected = [special.logsumexp(log_densities(row)[4:].sum(0), b=0.5) for row in x]
    assert_allclose(jaxem.log_prob(model, model.params(weights=[1, 1], components=VALUES), x), expected)


def test_the_fast_kernel_agrees_with_the_careful_one(rng, x64):
    family = Autoregression(2)

    @jax.jit
    def run(params, tile, q):
        def outcome(kernel):
            view = kernel.view(tile)
            return kernel.log_prob(view), kernel.statistics(kernel.sums(view, q))

        unframed = family.fast_kernel(params, np.zeros(2), True)[1]
        params = family.maximize(params, outcome(family.kernel(params))[1]).params
        fast, accurate = family.fast_kernel(params, np.zeros(2), True)
        return accurate & ~unframed, outcome(fast), outcome(family.kernel(params))

    tile = np.moveaxis(simulate(rng, states(rng, 6, 20)) + 100, 0, -1)
    accurate, fast, careful = run(truth().components, tile, rng.random((2, 6)))
    assert accurate
    assert_close(fast, careful, 1e-8)


def test_bad_input_is_named(rng, key):
    x = rng.normal(size=(12, 2))
    for call, message in [
        (lambda: Autoregression(0), "order must be"),
        (lambda: Autoregression(2, hold_back=1), "at least 2"),
        (lambda: HMM(jaxem.Product({"a": Autoregression(1)}), 2), "itself"),
        (lambda: Mixture([Autoregression(1), Autoregression(2)]), "hold_back"),
        (lambda: jaxem.select([MODEL, HMM(jaxem.Gaussian(), 2)], x, key=key), "cannot compare"),
        (lambda: jaxem.log_prob(MODEL, truth(), x[:2]), "nothing to model"),
        (lambda: jaxem.log_prob(MODEL, truth(), np.where(np.arange(12)[:, None] == 5, np.nan, x)), "step 5, holds NaN"),
        (lambda: jax.eval_shape(lambda: jaxem.fit(Mixture(Autoregression(1), 2), x[:, 0], key=key)), "in an HMM"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
