"""Families with extra zeros, against the laws, statsmodels and closed forms."""

import jax
import numpy as np
import pytest
from laws import (
    Case,
    assert_close,
    name,
    the_density_is_scipys,
    the_fast_kernel_agrees_with_the_careful_one,
    the_m_step_is_stationary,
    values_round_trip_and_are_counted,
)
from numpy.testing import assert_allclose
from scipy import stats

import jaxem
from jaxem import Mixture, ZeroInflated

INFLATION = [[0.1, 0.5], [0.4, 0.2]]


def inflated(log_density, discrete=True):
    def of_rows(values, x):
        cells, share = jax.tree.leaves(x)[0], values["inflation"]
        own = np.log1p(-share) + log_density(values, x)
        zero = np.logaddexp(np.log(share), own) if discrete else np.log(share)
        return np.where(cells == 0, zero, own).sum(1)

    return of_rows


POISSON = Case(
    "poisson",
    ZeroInflated(jaxem.Poisson()),
    {"inflation": INFLATION, "rate": [[1.0, 30.0], [6.0, 2.0]]},
    inflated(lambda v, x: stats.poisson.logpmf(x, v["rate"])),
    8,
)
BINOMIAL = Case(
    "binomial",
    ZeroInflated(jaxem.Binomial()),
    {"inflation": INFLATION, "probs": [[0.2, 0.6], [0.7, 0.3]]},
    inflated(lambda v, x: stats.binom.logpmf(*x, v["probs"])),
    8,
    given=lambda rng, n: rng.integers(0, 20, (n, 2)),
    m_steps=30,
)
LOG_NORMAL = Case(
    "log_normal",
    ZeroInflated(jaxem.LogNormal()),
    {"inflation": INFLATION, "mu": [[0.0, 3.0], [3.0, 1.0]], "sigma": [[1.0, 0.3], [0.5, 0.8]]},
    inflated(lambda v, x: stats.lognorm.logpdf(x, v["sigma"], scale=np.exp(v["mu"])), discrete=False),
    12,
)


@pytest.mark.parametrize(
    ("case", "law"),
    [
        (POISSON, the_density_is_scipys),
        (POISSON, the_m_step_is_stationary),
        (POISSON, values_round_trip_and_are_counted),
        (POISSON, the_fast_kernel_agrees_with_the_careful_one),
        (BINOMIAL, the_density_is_scipys),
        (BINOMIAL, the_m_step_is_stationary),
        (LOG_NORMAL, the_density_is_scipys),
        (LOG_NORMAL, the_m_step_is_stationary),
    ],
    ids=name,
)
def test_law(case, law, x64):
    law(case)


def test_one_step_reaches_the_maximum_also_at_no_inflation(rng):
    x = np.column_stack([rng.poisson(0.7, 500) * (rng.random(500) < 0.6), rng.binomial(4, 0.5, 500), np.zeros(500)])
    model = Mixture(ZeroInflated(jaxem.Poisson()), 1)
    start = model.params(weights=[1.0], components={"inflation": [[0.0, 0.9, 0.5]], "rate": [[20.0] * 3]})
    best = jaxem.maximize(model, start, jaxem.statistics(model, start, x)).components
    inflation, rate = np.float64(best.inflation[0]), np.float64(best.rate[0])
    assert_allclose((1 - inflation) * rate, x.mean(0), atol=1e-5)
    assert_allclose(inflation[0] + (1 - inflation[0]) * np.exp(-rate[0]), np.mean(x[:, 0] == 0), 1e-5)
    assert_allclose(inflation[1:], [0, 1], atol=1e-9)


def test_negative_binomial_matches_statsmodels(rng, tmp_path):
    from statsmodels.discrete.count_model import ZeroInflatedNegativeBinomialP

    x = rng.negative_binomial(2, 0.25, 1000) * (rng.random(1000) < 0.7)
    theirs = ZeroInflatedNegativeBinomialP(x, np.ones(1000)).fit([-1, 2, 0.5], maxiter=200, disp=False)
    model = Mixture(ZeroInflated(jaxem.NegativeBinomial()), 1)
    start = model.params(weights=[1.0], components={"inflation": [[0.5]], "mean": [[1.0]], "dispersion": [[1.0]]})
    result = jaxem.fit(model, x, init=start, algorithm=jaxem.EM())
    assert result.converged and result.log_likelihood == pytest.approx(theirs.llf, abs=0.02)
    jaxem.save(tmp_path / "fit", model, result.params)
    assert_close(jaxem.values(*jaxem.load(tmp_path / "fit")), jaxem.values(model, result.params), 1e-6)


def test_options_go_to_either_family():
    family = ZeroInflated(jaxem.Poisson(fixed={"rate": 2.0}, missing=True), fixed={"inflation": [0.25, np.nan]})
    model = Mixture(family, 1)
    params = model.params(weights=[1.0], components={"inflation": [[0.5, 0.5]], "rate": [[1.0, 1.0]]})
    assert_allclose(jaxem.impute(model, params, np.full((1, 2), np.nan)), [[1.5, 1.0]], 1e-6)
    assert jaxem.num_params(model, params) == 1
    log_prob = jaxem.log_prob(model, params, [[np.nan, 0], [1, np.nan]])
    assert_allclose(np.exp(log_prob), [0.5 + 0.5 * np.exp(-2), 0.75 * 2 * np.exp(-2)], 1e-5)
    for call, words in [
        (lambda: ZeroInflated(jaxem.Gaussian()), "counts or positive numbers"),
        (lambda: ZeroInflated(jaxem.Bernoulli()), "counts or positive numbers"),
        (lambda: ZeroInflated(family.inner, fixed={"rate": 1.0}), "rate is given twice"),
        (lambda: ZeroInflated(jaxem.Poisson(), fixed={"inflation": 2.0}), "from 0 to 1"),
        (lambda: jaxem.log_prob(model, params, [[0, 1], [0.5, 0]]), "Row 1 holds a value that is not a count"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
