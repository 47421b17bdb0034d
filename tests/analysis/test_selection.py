import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxem


def mixtures(sizes, covariance="full"):
    return [jaxem.Mixture(jaxem.Gaussian(covariance), k) for k in sizes]


def test_the_criteria_follow_their_formulas(faithful, rng):
    model, weights = jaxem.Mixture(jaxem.Gaussian(), 2), rng.integers(0, 3, 272)
    mean, covariance = np.array([[2.5, 60], [4, 78]]), np.diag([0.6, 90])
    params = model.params(weights=[0.4, 0.6], components={"mean": mean, "covariance": covariance})
    joint = np.array([[0.4], [0.6]]) * [stats.multivariate_normal(m, covariance).pdf(faithful) for m in mean]
    data, penalty = jaxem.Data(faithful, weights), 11 * np.log(weights.sum())
    assert_allclose(jaxem.aic(model, params, data), 22 - 2 * weights @ np.log(joint.sum(0)), rtol=1e-6)
    assert_allclose(jaxem.bic(model, params, data), penalty - 2 * weights @ np.log(joint.sum(0)), rtol=1e-6)
    assert_allclose(jaxem.icl(model, params, data), penalty - 2 * weights @ np.log(joint.max(0)), rtol=1e-6)


def test_one_compilation_serves_every_k(faithful, key, capsys, compilations):
    jaxem.select(mixtures([4, 3]), faithful, key=key)
    models = mixtures([3, 1, 300, 2, 4])
    with compilations() as names:
        jaxem.select(mixtures([1, 2, 3, 4]), faithful[5:], key=key)
    assert names == []
    chosen = jaxem.select(models, faithful, key=key, progress=True)
    assert "5/5" in capsys.readouterr().err
    assert chosen.model is models[3] and chosen.result is chosen.results[3]
    assert_allclose(chosen.result.log_likelihood, -1130.264, atol=0.01)  # as mclust finds
    single = stats.multivariate_normal(faithful.mean(0), np.cov(faithful.T, ddof=0)).logpdf(faithful).sum()
    assert_allclose(chosen.results[1].log_likelihood, single, atol=0.01)
    assert chosen.result.params.weights.shape == chosen.result.collapsed.shape == (2,)
    for name in ("aic", "bic", "icl"):
        assert_allclose(chosen.table[3][name], getattr(jaxem, name)(chosen.model, chosen.result.params, faithful), 1e-6)

    assert chosen.results[2] is None and "too few" in chosen.table[2]["note"]
    for frame in (chosen.table.to_frame(), pd.DataFrame(chosen.table), pl.DataFrame(chosen.table)):
        assert list(frame["rank"]) == [2, 4, 5, 1, 3] and list(frame["num_params"]) == [17, 5, 0, 11, 23]
    assert "-1130.26" in repr(chosen).splitlines()[2] and chosen._repr_html_().count("<tr>") == 6

    by_aic = jaxem.select(models, faithful, key=key, criterion="AIC")
    assert by_aic.index == np.nanargmin([row["aic"] for row in by_aic.table]) != chosen.index


def test_a_spike_ranks_behind_however_likely(key, rng):
    x = rng.normal(size=(272, 2))
    x[:90] = 0.1
    chosen = jaxem.select(mixtures([1, 4]), x, key=key, restarts=1)
    assert chosen.table[1]["bic"] < chosen.table[0]["bic"] and chosen.table[1]["flaw"] > 0
    assert chosen.model.k == 1


def test_structures_share_a_compilation_and_keep_their_own_parameters(faithful, key):
    published = {"EII": -1709.681, "VII": -1709.529, "EEI": -1157.680, "VVI": -1147.806}  # k = 2, as mclust finds
    models = [model for code in published for model in mixtures([1, 2], code)]
    chosen = jaxem.select([*models, jaxem.Mixture(jaxem.Gaussian("E"), 2)], faithful, key=key, restarts=1)
    assert_allclose([row["log_likelihood"] for row in chosen.table[1:8:2]], list(published.values()), atol=0.01)
    assert [row["num_params"] for row in chosen.table[:8]] == [3, 6, 3, 7, 4, 7, 4, 9]
    assert "one column" in chosen.table[8]["note"]
    assert_allclose(jaxem.bic(models[5], chosen.results[5].params, faithful), chosen.table[5]["bic"], rtol=1e-6)


def test_bad_arguments_are_named(faithful, key):
    models = mixtures([1, 4])
    for options, message in [
        ({"criterion": "dic"}, "criterion must be"),
        ({"tolerance": 1}, "no use for"),
        ({"tol": -1.0}, "tol must be"),
        ({"restarts": 0}, "restarts must be"),
        ({"init": {"mean": 0}}, "starting method"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxem.select(models, faithful, key=key, **options)
    with pytest.raises(ValueError, match="list of models"):
        jaxem.select(models[0], faithful, key=key)
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda x: jaxem.select(models, x, key=key))(faithful)
    faithful[7] = np.nan
    with pytest.raises(ValueError, match="Row 7 holds NaN"):
        jaxem.select(models, faithful, key=key)
