"""Whole fits of state-space models, and what is done with them."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm

import jaxem
from jaxem import Data, StateSpace

NILE = sm.datasets.nile.load_pandas().data["volume"].to_numpy()
LEVEL = {"transition": 1, "emission": 1, "transition_offset": 0, "emission_offset": 0}
DIFFUSE = StateSpace(1, fixed=LEVEL | {"initial_mean": 0, "initial_covariance": 1e10})
PUBLISHED = {"transition_covariance": 1469.1, "emission_covariance": 15099.0}  # Durbin and Koopman (2012)


def variances(params):
    return np.ravel([getattr(params, name) for name in PUBLISHED])


def test_the_nile_has_its_published_variances_in_any_units(key, tmp_path):
    for unit in (1e-6, 1e6, 1):
        model = StateSpace(1, fixed=LEVEL | {"initial_mean": 0, "initial_covariance": 1e10 * unit**2})
        result = jaxem.fit(model, NILE * unit, key=key)
        assert result.converged and np.allclose(variances(result.params) / unit**2, list(PUBLISHED.values()), rtol=2e-3)
    jaxem.save(tmp_path / "nile.npz", model, result.params)
    loaded, params = jaxem.load(tmp_path / "nile.npz")
    assert loaded.pattern == model.pattern and np.allclose(variances(params), variances(result.params), rtol=1e-5)


def test_errors_and_summary():
    report = jaxem.summary(DIFFUSE, DIFFUSE.params(**PUBLISHED), NILE)
    theirs = sm.tsa.UnobservedComponents(NILE, "llevel", use_exact_diffuse=True)
    noise, level = theirs.smooth([15099, 1469.1], cov_type="approx").bse
    errors = {row["name"]: row["error"] for row in report.estimates}
    assert errors["transition_covariance[0, 0]"] == pytest.approx(level, rel=0.01)
    assert errors["emission_covariance[0, 0]"] == pytest.approx(noise, rel=0.01)
    assert errors["transition[0, 0]"] == 0 and (report.fit[0]["n"], report.fit[0]["num_params"]) == (100, 2)


def test_a_stream_and_weights_give_the_fit_to_copies():
    start, halves = DIFFUSE.params(**PUBLISHED), NILE.reshape(2, 50, 1)
    streamed = jaxem.fit_stream(DIFFUSE, [halves, halves[:1], halves[:1]], init=start)
    weighted = jaxem.fit(DIFFUSE, Data(halves, weights=[3, 1]), init=start)
    assert float(streamed.log_likelihood) == pytest.approx(float(weighted.log_likelihood), abs=0.01)
    assert np.allclose(variances(streamed.params), variances(weighted.params), rtol=0.02)


def test_gradients_under_vmap_and_gaps():
    model, x = StateSpace(1, fixed=DIFFUSE.fixed, missing=True), np.where(np.arange(100) // 20 == 1, np.nan, NILE)
    theirs = sm.tsa.UnobservedComponents(x, "llevel", use_exact_diffuse=True)

    def total(both):
        return jaxem.log_prob(model, model.params(emission_covariance=both[0], transition_covariance=both[1]), x)[0]

    points = np.array([[9000.0, 3000], [20_000, 500]])
    assert np.allclose(jax.jit(jax.vmap(jax.grad(total)))(points), list(map(theirs.score, points)), rtol=2e-3)
    level = theirs.smooth([15099, 1469.1]).smoothed_state[0]
    assert np.allclose(jaxem.impute(model, model.params(**PUBLISHED), x), np.where(np.isnan(x), level, x), rtol=1e-4)


def test_select_finds_the_dynamics_unaided(rng, key):
    z = rng.normal(size=(2000, 2))
    for t in range(1, 2000):
        z[t] += 0.95 * np.array([[np.cos(0.3), np.sin(0.3)], [-np.sin(0.3), np.cos(0.3)]]) @ z[t - 1]
    x = (z @ rng.normal(size=(2, 5)) + rng.normal(size=(2000, 5)) + 50) * 10 ** rng.uniform(-3, 3, 5)
    models = [StateSpace(dim, fixed={"emission_covariance": "diagonal"}) for dim in (1, 2)]
    best = jaxem.select(models, x, key=key)
    roots = np.linalg.eigvals(best.result.params.transition)
    assert best.model.dim == 2 and best.result.converged and np.ptp(best.result.runs.log_likelihood[:3]) < 0.05
    assert np.all(best.result.runs.status[3:] == jaxem.Status.DROPPED)  # three runs agreed
    assert np.allclose(np.abs(roots), 0.95, atol=0.02) and np.allclose(np.abs(np.angle(roots)), 0.3, atol=0.02)
