"""Parameters that were fitted to a frame read later frames by name, under any family."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxem

KEY = jax.random.key(0)
MODEL = jaxem.Mixture(jaxem.Poisson(), 2)
X = np.random.default_rng(0).poisson(np.repeat([[1, 20], [6, 40]], 32, 0))
FRAME = pd.DataFrame(X, columns=["calls", "visits"])
SWAPPED = FRAME[["visits", "calls"]]
NAMES = {"x": ("calls", "visits")}


@pytest.fixture(scope="module")
def params():
    return jaxem.fit(MODEL, FRAME, key=KEY, restarts=1).params


def scipys(params):
    cells = stats.poisson.logpmf(X[:, None], np.asarray(params.components.rate, float))
    return special.logsumexp(cells.sum(2), 1, b=np.asarray(params.weights))


@pytest.mark.parametrize("frame_of", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_later_frames_are_read_by_name(frame_of, params):
    later = frame_of(SWAPPED.assign(note="x").to_dict("list"))
    assert_allclose(jaxem.log_prob(MODEL, params, later), scipys(params), rtol=1e-5)
    assert_array_equal(jaxem.encode(MODEL, later, params), X)
    with pytest.raises(ValueError, match=r"lacks the column 'calls'.*pass an array"):
        jaxem.log_prob(MODEL, params, frame_of({"visits": [1], "letters": [2]}))


def test_arrays_and_frames_without_names_go_by_position(params):
    for data in X, pd.DataFrame(X):
        assert_allclose(jaxem.log_prob(MODEL, params, data), scipys(params), rtol=1e-5)


def test_names_pass_through_steps_and_transformations(params):
    refit = jaxem.fit(MODEL, SWAPPED, init=params).params
    stepped = jaxem.m_step(MODEL, params, SWAPPED, jaxem.e_step(MODEL, params, SWAPPED))
    nameless = jaxem.fit(MODEL, X, key=KEY, restarts=1).params
    assert nameless.column_names == {}
    mixed = jax.tree.map(lambda a, b: (a + b) / 2, params, nameless)
    for other in refit, stepped, mixed, jax.jit(lambda p: p)(params), pickle.loads(pickle.dumps(params)):
        assert other.column_names == NAMES
        assert_allclose(other.components.rate, params.components.rate, rtol=1e-3)
    assert jaxem.init(MODEL, FRAME, key=KEY).column_names == NAMES


def test_an_hmms_sequences_and_padded_datasets_follow_the_first():
    parts, model = [FRAME[:40], SWAPPED[40:]], jaxem.HMM(jaxem.Poisson(), 2)
    assert_array_equal(jaxem.pad(parts).x[1, :24], X[40:])
    assert_array_equal(jaxem.encode(model, parts).x[1, :24], X[40:])
    start = model.params(initial=[0.5, 0.5], transition=np.full((2, 2), 0.5), components={"rate": [[1, 20], [6, 40]]})
    params = jaxem.fit(model, FRAME, init=start, algorithm=jaxem.EM(), tol=0, max_steps=1).params
    assert_array_equal(jaxem.encode(model, SWAPPED, params), X)


def test_covariates_and_gate_inputs_have_their_own_names():
    model, y = jaxem.Mixture(jaxem.LinearRegression(), 1), X @ [2.0, -1.0] + np.arange(64) % 2
    params = jaxem.init(model, (FRAME, y), key=KEY)
    assert_array_equal(jaxem.encode(model, (SWAPPED, y), params)[0], X)
    gated = jaxem.Mixture(jaxem.family_for(FRAME[["calls"]], numeric=jaxem.Poisson()), 2, gate=jaxem.LinearGate())
    params = jaxem.init(gated, jaxem.Data(FRAME, gate=FRAME), key=KEY)
    assert params.column_names == {"gate": ("calls", "visits")}
    assert_array_equal(jaxem.encode(gated, jaxem.Data(FRAME[["calls"]], gate=SWAPPED), params).gate, X)


def test_a_streams_batches_follow_the_first():
    model = jaxem.Mixture(jaxem.Poisson(), 1)
    start = model.params(weights=[1.0], components={"rate": [[1.0, 1.0]]})
    batches = [FRAME[:20], SWAPPED[20:40], pa.record_batch(SWAPPED[40:].to_dict("list"))]
    assert_allclose(jaxem.fit_stream(model, batches, init=start).params.components.rate[0], X.mean(0), rtol=1e-5)


def test_names_survive_files_and_analyses(params, tmp_path):
    jaxem.save(tmp_path / "fit", MODEL, params)
    assert_allclose(jaxem.log_prob(*jaxem.load(tmp_path / "fit"), SWAPPED), scipys(params), rtol=1e-5)
    assert jaxem.select([MODEL], FRAME, key=KEY, restarts=1).result.params.column_names == NAMES
    assert jaxem.align(MODEL, params, params)[0].column_names == NAMES
    assert jaxem.marginal(MODEL, params, [1])[1].column_names == {"x": ("visits",)}
    assert_array_equal(jaxem.impute(MODEL, params, SWAPPED), X)
    assert str(jaxem.summary(MODEL, params, SWAPPED)) == str(jaxem.summary(MODEL, params, FRAME))
    streamed = jaxem.fit_stream(MODEL, [SWAPPED], init=params).params
    assert streamed.column_names == NAMES
    assert_allclose(streamed.components.rate, params.components.rate, rtol=1e-3)
