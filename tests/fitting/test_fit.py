"""The driver: options, statuses and transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.mixture import GaussianMixture

import jaxem
from jaxem import Status
from jaxem.numerics import control

MODEL = jaxem.Mixture(jaxem.Gaussian(), 2)


def first_mean(params):
    return params.components.mean[0]


@pytest.fixture
def start():
    return MODEL.params(weights=[0.5, 0.5], components={"mean": [[0.0, 1.0], [1.0, 1.0]], "covariance": np.eye(2)})


def scikit_learn(x, start, **options):
    inits = {"weights_init": [0.5, 0.5], "means_init": start.components.mean, "precisions_init": [np.eye(2)] * 2}
    return GaussianMixture(2, reg_covar=0, **inits, **options).fit(x)


@pytest.fixture
def best(overlapping, start):
    return scikit_learn(overlapping, start, tol=1e-12, max_iter=10_000).score(overlapping) * len(overlapping)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_em_takes_scikit_learns_steps_and_records_them(overlapping, start):
    options = {"algorithm": jaxem.EM(), "tol": 0, "max_steps": 5, "history": 7, "record": first_mean}
    result, theirs = (
        jaxem.fit(MODEL, overlapping, init=start, **options),
        scikit_learn(overlapping, start, max_iter=5, tol=0),
    )
    assert (result.status, result.num_steps, result.num_passes) == (Status.MAX_STEPS, 5, 5)
    assert_allclose(result.params.components.covariance, theirs.covariances_, atol=1e-5)
    assert_allclose(result.log_likelihood, theirs.score(overlapping) * 600, rtol=1e-6)
    assert_allclose(result.history[:5], -np.array(theirs.lower_bounds_), rtol=1e-6)
    assert np.isnan(result.history[5:]).all() and np.isnan(result.recorded[5:]).all()
    assert_allclose(result.recorded[0], first_mean(start))


def test_squarem_is_monotone_and_needs_fewer_passes(overlapping, start, best):
    fast = jaxem.fit(MODEL, overlapping, init=start, history=50)
    plain = jaxem.fit(MODEL, overlapping, init=start, algorithm=jaxem.EM())
    assert fast.converged and plain.converged and 3 * fast.num_passes < 2 * plain.num_passes
    assert np.nanmax(np.diff(fast.history)) < 1e-6
    assert_allclose([fast.log_likelihood, plain.log_likelihood], best, atol=0.01)


def test_float32_converges_where_f_itself_cannot_show_the_gain(rng, start):
    """With 10^7 observations, 0.05 nat is far below the last digit of F."""
    x = np.vstack([rng.normal([0, 0], 1.0, (400, 2)), rng.normal([1.2, 1], 1.1, (200, 2))]).astype(np.float32)
    data = jaxem.Data(x, weights=np.full(600, 1e7 / 600))
    params = jaxem.fit(MODEL, data, init=start).params
    with jax.enable_x64(True):
        wide = data.replace(x=x.astype(float))
        polished = jaxem.fit(MODEL, wide, init=params, tol=1e-14)
        assert polished.log_likelihood - data.weights @ jaxem.log_prob(MODEL, params, wide.x) < 0.05


def two_states(old, new):
    return jnp.abs(old.energy - new.energy)


@pytest.mark.parametrize("stop", ["energy", "params", "weights", two_states])
def test_each_stopping_rule_tightens_with_tol(stop, overlapping, start, best):
    loose, tight = (jaxem.fit(MODEL, overlapping, init=start, stop=stop, tol=tol) for tol in (1e-1, 1e-5))
    assert loose.converged and tight.converged and loose.num_steps < tight.num_steps
    assert loose.log_likelihood < tight.log_likelihood == pytest.approx(best, abs=0.05)


def test_a_run_cut_short_says_so(overlapping, start):
    with pytest.warns(jaxem.FitWarning, match="max_steps"):
        assert jaxem.fit(MODEL, overlapping, init=start, max_steps=1).status == Status.MAX_STEPS


class Spoiled(jaxem.EM):
    """EM whose fifth step moves every leaf."""

    shift: float

    def step(self, model, state, rows):
        new = super().step(model, state, rows)
        return new.replace(params=jax.tree.map(lambda p: p + jnp.where(new.passes == 5, self.shift, 0), new.params))


@pytest.mark.parametrize(("shift", "status"), [(2.0, Status.DECREASED), (np.nan, Status.NON_FINITE)])
def test_a_failure_is_named_and_the_last_good_parameters_are_kept(shift, status, overlapping, start):
    with pytest.warns(jaxem.FitWarning, match="did not converge"):
        result = jaxem.fit(MODEL, overlapping, init=start, algorithm=Spoiled(shift))
    good = jaxem.fit(MODEL, overlapping, init=start, algorithm=jaxem.EM(), tol=0, max_steps=4)
    assert result.status == status
    assert_allclose(result.log_likelihood, good.log_likelihood, rtol=1e-6)


def test_changing_numbers_compiles_nothing(overlapping, start):
    traces = []

    def record(params):
        traces.append(1)
        return params.weights

    jaxem.fit(MODEL, overlapping, init=start, history=1, record=record)
    once = len(traces)
    for options in ({"tol": 1e-3}, {"tol": 0, "max_steps": np.int64(3)}, {"tol": np.float32(0.1)}):
        jaxem.fit(jaxem.Mixture(jaxem.Gaussian(), 2), overlapping + 1, init=start, history=1, record=record, **options)
    assert len(traces) == once


@pytest.mark.skipif(not control._MAPS.exists(), reason="the limit is Linux's")
def test_old_fits_are_forgotten_before_memory_maps_run_out(overlapping, start, best, monkeypatch):
    traces = []

    def record(params):
        traces.append(1)
        return params.weights

    def compiles(history):
        before = len(traces)
        result = jaxem.fit(MODEL, overlapping, init=start, history=history, record=record)
        assert result.log_likelihood == pytest.approx(best, abs=0.01)
        return len(traces) > before

    assert [compiles(1), compiles(1)] == [True, False]
    monkeypatch.setattr(control, "_most_maps", 0)
    assert [compiles(2), compiles(1), compiles(1)] == [True, True, False]


@pytest.mark.parametrize("method", ["kmeans", "kmeans++", "random_rows", "random_partition"])
def test_each_starting_method_leads_to_the_published_maximum(method, faithful, key):
    params = jaxem.init(MODEL, faithful, key=key, method=method)
    assert jaxem.fit(MODEL, faithful, init=params).log_likelihood == pytest.approx(-1130.264, abs=0.01)


def test_restarts_report_every_run_and_keep_the_best(faithful, key):
    result = jaxem.fit(MODEL, faithful, key=key, restarts=37)
    assert result.runs.status.shape == (37,) and (result.runs.status == Status.CONVERGED).all()
    assert result.log_likelihood == pytest.approx(float(result.runs.log_likelihood.max()), abs=1e-3)


def test_memory_does_not_grow_with_restarts_or_components(key):
    def working_memory(k, restarts):
        fit = jax.jit(lambda x: jaxem.fit(jaxem.Mixture(jaxem.Gaussian("diag"), k), x, key=key, restarts=restarts))
        return fit.lower(jax.ShapeDtypeStruct((2_000_000, 4), "float32")).compile().memory_analysis().temp_size_in_bytes

    assert working_memory(128, 1000) < 2_000_000 * 128 * 4 / 4  # a quarter of one n × k array


def test_nested_vmap_over_padded_datasets_and_keys(faithful, key):
    spoiled = faithful.copy()
    spoiled[7, 1] = np.inf
    datasets = jaxem.pad([faithful, spoiled, faithful[:150]])

    def over_keys(data):
        return jax.vmap(lambda key: jaxem.fit(MODEL, data, key=key))(jax.random.split(key, 2))

    results = jax.vmap(over_keys)(datasets)
    assert results.status.tolist() == [[Status.CONVERGED] * 2, [Status.INVALID_DATA] * 2, [Status.CONVERGED] * 2]
    short = GaussianMixture(2, tol=1e-9, reg_covar=0, random_state=0).fit(faithful[:150]).score(faithful[:150]) * 150
    assert_allclose(results.log_likelihood[::2], [[-1130.264] * 2, [short] * 2], atol=0.01)


def test_float32_data_stay_float32_under_x64(faithful, key, x64):
    for dtype in (np.float32, np.float64):
        result = jaxem.fit(MODEL, faithful.astype(dtype), key=key)
        assert {leaf.dtype for leaf in jax.tree.leaves((result.params, result.log_likelihood))} == {np.dtype(dtype)}
        assert result.log_likelihood == pytest.approx(-1130.264, abs=0.01)
