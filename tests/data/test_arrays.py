"""Data as users have them, and the mistakes that they make."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import jaxem

MODEL = jaxem.Mixture(jaxem.Gaussian(), 2)
KEY = jax.random.key(0)
X = np.arange(24.0).reshape(12, 2) % 7


def params(**changes):
    components = {"mean": np.zeros((2, 2)), "covariance": np.eye(2)} | changes
    return MODEL.params(weights=[0.5, 0.5], components=components)


def spoil(value, row=3):
    return np.where(np.arange(12)[:, None] == row, [0, value], X)


def nullable(x):
    return pd.DataFrame(x).convert_dtypes()


def weighted(weights):
    return jaxem.Data(X, weights=weights)


@pytest.mark.parametrize(
    "form",
    [list, np.ndarray.tolist, pd.DataFrame, pl.DataFrame, np.int8, np.int64, np.float16, np.ma.array, nullable],
)
def test_every_form_of_a_table_gives_the_same_numbers(form):
    assert_allclose(jaxem.log_prob(MODEL, params(), form(X)), norm.logpdf(X).sum(1), rtol=1e-6)


def test_a_row_of_weight_zero_gets_its_own_answer():
    apart, held_out = params(mean=[[0, 0], [5, 5]]), weighted(np.arange(12) % 2)
    for function in (jaxem.e_step, jaxem.log_prob, jaxem.predict):
        assert_allclose(function(MODEL, apart, held_out), function(MODEL, apart, X), rtol=1e-6)


def test_integers_beyond_int32_do_not_wrap():
    wide = params(covariance=1e20 * np.eye(2))
    assert_allclose(jaxem.log_prob(MODEL, wide, X.astype(int) * 10**10), norm(0, 1e10).logpdf(X * 1e10).sum(1), 1e-6)


def test_an_old_style_key_is_the_same_key():
    old, new = (jaxem.init(MODEL, X, key=key) for key in (jax.random.PRNGKey(3), jax.random.key(3)))
    assert_allclose(old.components.mean, new.components.mean)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (spoil(np.nan), "Row 3 holds NaN"),
        (np.ma.masked_invalid(spoil(np.inf)), "Row 3 holds NaN"),
        (spoil(-np.inf, 11), "Row 11 holds infinity"),
        (spoil(1e30), "Row 3 .* too large"),
        (spoil(1e300), "too large for float32"),
        (weighted(np.r_[np.ones(11), -1]), "Row 11 has a weight"),
        (weighted(np.r_[np.nan, np.ones(11)]), "Row 0 has a weight"),
        (weighted(np.zeros(12)), "Every weight is 0"),
        (weighted(np.eye(12)[0]), "too few"),
        (weighted(np.ones(5)), "weights must have one entry"),
        (X[:1], "transpose"),
        (np.tile(X, (20, 1)).T, "transpose"),
        ("faithful.csv", "Read a file"),
        (X[:0], "empty"),
        (X.reshape(3, 4, 2), "vmap"),
        (X + 1j, "complex"),
        ([[1, 2], [3]], "differ in length"),
        (pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), "family_for"),
        (np.arange(12).astype("datetime64[D]"), "dates"),
        (X + 1.8e9, "x64"),
        (X.astype(int) + 1_800_000_000, "x64"),
        (np.r_[np.linspace(0, 1, 100), 1.8e9 + np.linspace(0, 1, 100)], "x64"),
    ],
)
def test_bad_data_name_their_cause(data, message):
    with pytest.raises(ValueError, match=message):
        jaxem.fit(MODEL, data, key=KEY, restarts=1)


def test_the_steps_judge_rounding_against_the_parameters():
    stamps = X + 1.8e9
    with pytest.raises(ValueError, match="too coarse"):
        jaxem.log_prob(MODEL, params(mean=np.full((2, 2), 1.8e9)), stamps)
    wide = params(covariance=1e18 * np.eye(2))
    assert_allclose(jaxem.log_prob(MODEL, wide, stamps), norm(0, 1e9).logpdf(stamps).sum(1), 1e-6)


def test_rounding_that_loses_nothing_is_allowed(rng):
    jittered = np.column_stack([rng.dirichlet(np.ones(20), 5000).sum(1), rng.normal(1e4, 1, 5000)])
    assert np.isfinite(jaxem.log_prob(MODEL, params(), jittered)).all()
    near_one = 1 - 1e-9 * rng.random(5000)
    assert jaxem.statistics(MODEL, params(), jaxem.Data(jittered, near_one)).weight == pytest.approx(5000)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jaxem.Mixture(jaxem.Gaussian(), 2.0), "integer"),
        (lambda: jaxem.Mixture(jaxem.Gaussian(), 0), "at least 1"),
        (lambda: jaxem.Mixture(jaxem.Gaussian, 2), r"jaxem.Gaussian\(\)"),
        (lambda: jaxem.Gaussian("diagonal"), "diag"),
        (lambda: jaxem.Gaussian(3), r"Mixture\(Gaussian\(\), k\)"),
        (lambda: jaxem.e_step(MODEL, X, params()), r"\(model, params, data\)"),
        (lambda: jaxem.predict(MODEL, None, X), "result.params"),
        (lambda: jaxem.sample(jaxem.Mixture(jaxem.Gaussian(), 3), params(), 5, key=KEY), "this model"),
        (lambda: jaxem.values(jaxem.Mixture(jaxem.Poisson(), 2), params()), "this model"),
        (lambda: jaxem.fit(X, MODEL), "must be a model"),
        (lambda: jaxem.fit(MODEL, X), "key="),
        (lambda: jaxem.fit(MODEL, X, key=0), "jax.random.key"),
        (lambda: jaxem.fit(MODEL, X, key=jax.random.split(KEY)), "vmap"),
        (lambda: jaxem.fit(MODEL, X, key=KEY, init="k-means"), "kmeans"),
        (lambda: jaxem.fit(MODEL, X, key=KEY, algorithm=jaxem.EM), "instance"),
        (lambda: jaxem.fit(MODEL, X, key=KEY, tol=-1), "tol"),
        (lambda: jaxem.fit(MODEL, X, key=KEY, stop="never"), "stop"),
        (lambda: jaxem.fit(MODEL, X, init=params(), restarts=5), "one run"),
        (lambda: jaxem.e_step(jaxem.Mixture(jaxem.Gaussian("diag"), 2), params(), X), "this model"),
        (lambda: jaxem.e_step(MODEL, params(), X.T), "one row per observation"),
        (lambda: jaxem.e_step(MODEL, params(), spoil(np.nan)), "Row 3"),
        (lambda: jaxem.m_step(MODEL, params(), X, np.ones((2, 12))), "q must have shape"),
        (lambda: params(covariance=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: params(variance=1), "covariance"),
        (lambda: params(mean=[0, 1]), r"\(k, d\)"),
        (lambda: jaxem.pad([X, X[:, :1]]), "same columns"),
    ],
)
def test_mistakes_say_what_to_do(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_saving_over_a_private_file_keeps_it_private(tmp_path):
    (path := tmp_path / "fit.npz").touch(0o600)
    jaxem.save(path, MODEL, params())
    assert path.stat().st_mode & 0o777 == 0o600
