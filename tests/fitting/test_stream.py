import inspect
import itertools

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxem
from jaxem.fitting.stream import batches as reading
from jaxem.fitting.stream import blocks, passes, sample

MODEL = jaxem.Mixture(jaxem.Gaussian(), 2)
START = MODEL.params(weights=[0.5, 0.5], components={"mean": [[0.0, 0], [2, 2]], "covariance": np.eye(2)})


def stream(batches, **options):
    return jaxem.fit_stream(MODEL, batches, **{"init": START, "block_size": 256} | options)


def test_ragged_batches_follow_the_fit_in_memory_and_compile_once(overlapping, rng):
    options = {"algorithm": jaxem.EM(), "tol": 0, "max_steps": 5, "history": 5}
    expected = jaxem.fit(MODEL, overlapping, init=START, **options)
    compilations = []
    for _ in range(3):
        batches = np.split(overlapping, np.sort(rng.integers(600, size=20)))
        result = stream(batches, **options)
        assert_allclose(result.history, expected.history, rtol=1e-6)
        assert_allclose(result.params.components.covariance, expected.params.components.covariance, rtol=1e-4)
        compilations.append(passes._call.jitted._cache_size() + blocks._prepare.jitted._cache_size())
    assert len(set(compilations)) == 1


def test_weights_mixed_types_and_a_reused_buffer(overlapping):
    def batches():
        yield np.round(overlapping[:10]).astype(int)
        yield jaxem.Data(np.full((600, 2), np.nan), np.zeros(600))
        yield jaxem.Data(overlapping[10:100], np.full(90, 2))
        buffer = np.empty((50, 2), np.float32)
        for part in np.split(overlapping[100:], 10):
            buffer[:] = part
            yield buffer

    x = np.vstack([np.round(overlapping[:10]), overlapping[10:100], overlapping[10:]])
    result = stream(batches)
    assert result.converged
    assert_allclose(result.log_likelihood, jaxem.log_prob(MODEL, result.params, x).sum(), rtol=1e-6)
    assert_allclose(result.log_likelihood, stream(x, algorithm=jaxem.QuasiNewton()).log_likelihood, atol=0.02)


class OnDisk:
    """As an HDF5 or Zarr dataset: it has a shape and slices, and iterates over its rows."""

    def __init__(self, x):
        self.x, self.shape = x, x.shape

    def __getitem__(self, index):
        return self.x[index]

    def __iter__(self):
        return iter(self.x)


@pytest.mark.parametrize("table", [OnDisk, pd.DataFrame, pl.DataFrame, lambda x: jaxem.Data(pd.DataFrame(x))])
def test_a_table_is_read_in_slices_of_rows(table, overlapping, monkeypatch):
    monkeypatch.setattr(reading, "_SLICE", 200)
    result = stream(table(overlapping), max_steps=0, tol=0)
    assert_allclose(result.log_likelihood, jaxem.log_prob(MODEL, START, overlapping).sum(), rtol=1e-6)
    overlapping[456, 1] = np.nan
    with pytest.raises(ValueError, match="Row 456 holds NaN"):
        stream(table(overlapping))


def test_the_options_are_those_of_fit():
    in_memory, streamed = (inspect.signature(f).parameters for f in (jaxem.fit, jaxem.fit_stream))
    shared = in_memory.keys() - {"model", "data", "derivative", "axis_name"}
    assert {name: streamed.get(name) for name in shared} == {name: in_memory[name] for name in shared}


def test_float64_stays_float64(overlapping, x64):
    result = stream(overlapping, algorithm=jaxem.EM(), tol=0, max_steps=1)
    assert_allclose(result.log_likelihood, jaxem.log_prob(MODEL, result.params, overlapping).sum(), rtol=1e-13)


def test_starts_see_all_of_a_sorted_memory_map(rng, key, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "_MOST_ROWS", 4096)
    x = rng.normal(size=(2**16, 2)).astype(np.float32)
    x[30_000:30_012] += 1000  # too few for a uniform sample to be sure of
    np.save(tmp_path / "x.npy", x)
    result = stream(np.load(tmp_path / "x.npy", mmap_mode="r"), init=None, key=key, restarts=1, block_size=4096)
    assert result.converged
    assert_allclose(np.sort(result.params.weights) * len(x), [12, len(x) - 12], rtol=1e-4)


def test_sums_over_many_blocks_keep_their_digits(overlapping):
    x, options = np.float32(overlapping[:256]), {"algorithm": jaxem.EM(), "tol": 0, "max_steps": 1}
    once, often = stream([x], **options), stream(lambda: itertools.repeat(x, 700), **options)
    assert_allclose(often.log_likelihood, 700 * np.float64(once.log_likelihood), rtol=3e-7)
    assert_allclose(often.params.components.covariance, once.params.components.covariance, rtol=1e-6)


def test_online_fits_a_one_shot_iterator_in_a_single_pass(overlapping, rng):
    x, online = rng.permutation(np.tile(overlapping, (20, 1))), jaxem.Online(64)
    best = stream(overlapping).log_likelihood
    result = stream(iter(np.array_split(x, 7)), algorithm=online)
    assert np.isnan(result.log_likelihood) and result.num_passes == 1
    assert jaxem.log_prob(MODEL, result.params, overlapping).sum() > best - 2
    scored = stream(x, algorithm=online, max_steps=1)
    jax.tree.map(assert_array_equal, scored.params, result.params)
    assert_allclose(scored.log_likelihood, 20 * jaxem.log_prob(MODEL, result.params, overlapping).sum(), rtol=1e-5)
    assert_allclose(stream(overlapping, algorithm=online).log_likelihood, best, atol=0.05)


def test_a_killed_fit_resumes_to_the_same_result(overlapping, tmp_path):
    path, calls = tmp_path / "fit.npz", itertools.count()

    def dying():
        yield overlapping[:300]
        if next(calls) == 12:
            raise KeyboardInterrupt
        yield overlapping[300:]

    with pytest.raises(KeyboardInterrupt):
        stream(dying, checkpoint=path, history=20)
    resumed, whole = stream(dying, checkpoint=path, history=20), stream(overlapping, history=20)
    jax.tree.map(assert_array_equal, resumed, whole)
    assert next(calls) < whole.num_passes + 8  # the steps before the interruption were not repeated
    assert [file.name for file in tmp_path.iterdir()] == ["fit.npz"]

    assert stream(overlapping, checkpoint=path, history=20, tol=1e-9).num_steps > whole.num_steps

    for other in (overlapping + 1, overlapping[:, ::-1], np.c_[overlapping[::-1, 0], overlapping[:, 1]]):
        with pytest.raises(ValueError, match="other data"):
            stream(other, checkpoint=path, history=20)
    with pytest.raises(ValueError, match="another model"):
        stream(overlapping, checkpoint=path, history=20, algorithm=jaxem.EM())
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ValueError, match="not a whole checkpoint"):
        stream(overlapping, checkpoint=path, history=20)


def test_sequences_of_any_lengths(rng):
    model = jaxem.HMM(jaxem.Gaussian("diag"), 2)
    components = {"mean": [[0.0], [2.0]], "covariance": np.eye(1)}
    start = model.params(initial=[0.5, 0.5], transition=[[0.8, 0.2], [0.3, 0.7]], components=components)
    sequences = [rng.normal(size=(t, 1)) + 3 * (np.arange(t)[:, None] // 5 % 2) for t in (32, 32, 20, 41, 64)]
    options = {"init": start, "algorithm": jaxem.EM(), "tol": 0, "max_steps": 3}
    result = jaxem.fit_stream(model, [np.stack(sequences[:2]), *sequences[2:]], **options)
    expected = jaxem.fit(model, sequences, **options)
    assert_allclose(result.params.transition, expected.params.transition, atol=1e-5)
    assert_allclose(result.log_likelihood, expected.log_likelihood, rtol=1e-5)


GOOD = np.arange(600.0).reshape(300, 2) % 7
ONE_SHOT, SHRINKING = iter([GOOD]), itertools.count(300, -1)


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (iter([GOOD]), {}, "one-shot iterator"),
        (lambda: ONE_SHOT, {}, "one-shot iterator"),
        (lambda: iter([]), {}, "stream is empty"),
        ([GOOD[:0]], {}, "stream is empty"),
        (lambda: [GOOD[: next(SHRINKING)]], {}, "changed between passes"),
        ([GOOD, GOOD, np.zeros((5, 3))], {}, "batch 2: its width has changed"),
        ([GOOD, np.array([[0, 0], [1, np.nan]]), GOOD], {}, "Row 1 of batch 1 holds NaN"),
        ([GOOD, jaxem.Data(GOOD, np.ones(3))], {}, "batch 1: weights must have one entry"),
        (jaxem.Data(GOOD, np.ones(301)), {}, "weights must have one entry"),
        ([jaxem.Data(GOOD, np.zeros(300))], {}, "Every weight is 0"),
        ("data.npy", {}, "must be a function"),
        ([GOOD], {"algorithm": jaxem.Incremental(4)}, "not Incremental"),
        ([GOOD], {"checkpoint": "no/such/folder/fit.npz"}, "folder that exists"),
    ],
)
def test_a_bad_stream_gets_an_error_that_says_why(batches, options, message):
    with pytest.raises(ValueError, match=message):
        stream(batches, **options)


class Jittered(jaxem.Algorithm):
    """A user's algorithm, which draws and makes its own step from statistics."""

    monotone = False
    draws = True

    def init(self, model, params, rows, *, key=None):
        return jaxem.State.before(model, params, rows, key)

    def step(self, model, state, rows):
        key, own = jax.random.split(state.memory)
        update = model.maximize(state.params, model.statistics(state.params, rows))
        stride = jax.random.uniform(own, minval=1, maxval=1.5)
        params = jax.tree.map(lambda old, new: old + stride * (new - old), state.params, update.params)
        return state.after(update.replace(params=params)).replace(memory=key)


@pytest.mark.parametrize("algorithm", [Jittered(), jaxem.Hard()], ids=repr)
def test_any_algorithm_that_only_makes_passes_streams(algorithm, overlapping, key, tmp_path):
    options = {"algorithm": algorithm, "key": key, "tol": 0, "history": 4}
    expected = jaxem.fit(MODEL, overlapping, init=START, max_steps=4, **options)
    for max_steps in (2, 4):
        result = stream(overlapping, max_steps=max_steps, checkpoint=tmp_path / "fit.npz", **options)
    assert_allclose(result.history, expected.history, rtol=1e-6)
    assert_allclose(result.params.components.mean, expected.params.components.mean, atol=1e-5)
