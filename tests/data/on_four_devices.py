"""Tests that need four devices. test_shards.py runs them in a process of their own."""

import math
import re

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from numpy.testing import assert_allclose
from scipy import stats

import jaxem

MODEL = jaxem.Mixture(jaxem.Gaussian("diag"), 2)
START = MODEL.params(weights=[0.5, 0.5], components={"mean": [[1.0, 0], [2, 2]], "covariance": np.eye(2)})
X = np.random.default_rng(0).normal(size=(80_000, 2)).astype(np.float32)
X[60_000:] += 3  # the last device alone holds the second cluster
SMALL = X[::100]

meshes = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])


def shard(x, kind=AxisType.Explicit, spec=("rows",)):
    return jax.device_put(x, jax.NamedSharding(jax.make_mesh((4,), ("rows",), axis_types=(kind,)), P(*spec)))


def exchanged(compiled):
    """How many numbers each collective of a compiled program returns."""
    results = re.findall(r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute)\S*\(", compiled.as_text())
    shapes = [re.findall(r"\[([\d,]*)\]", result) for result in results]
    return [sum(math.prod(int(n) for n in shape.split(",") if n) for shape in parts) for parts in shapes]


def assert_same_fit(result, expected):
    assert np.all(result.converged)
    assert_allclose(result.log_likelihood, expected.log_likelihood, rtol=2e-6)
    assert_allclose(np.sort(result.params.components.mean, -2), expected.params.components.mean, atol=3e-3)


def test_a_search_moves_only_its_sample_and_statistics(key):
    x = shard(X)
    compiled = jax.jit(lambda x: jaxem.fit(MODEL, x, key=key)).lower(x).compile()
    assert 0 < max(exchanged(compiled)) <= jaxem.fitting.search.settings.SAMPLE * 3 + 100
    assert_same_fit(compiled(x), jaxem.fit(MODEL, X, init=START))


@meshes
def test_a_run_moves_only_statistics(kind):
    x = shard(X, kind)
    compiled = jax.jit(lambda x: jaxem.fit(MODEL, x, init=START)).lower(x).compile()
    assert 0 < max(exchanged(compiled)) <= 16
    assert_same_fit(compiled(x), jaxem.fit(MODEL, X, init=START))


@meshes
def test_a_shard_may_be_all_padding_and_bad_rows_are_named(kind):
    weights = (np.arange(800) >= 200).astype(np.float32)
    x = np.where(weights[:, None] > 0, SMALL, np.nan)
    result = jaxem.fit(MODEL, jaxem.Data(shard(x, kind), weights), init=START)
    assert_same_fit(result, jaxem.fit(MODEL, jaxem.Data(x, weights), init=START))
    x[700, 1] = np.inf
    with pytest.raises(ValueError, match="Row 700 holds infinity"):
        jaxem.fit(MODEL, jaxem.Data(shard(x, kind), weights), init=START)


def test_axis_name_inside_a_users_shard_map_with_a_gradient():
    def mean(x, axis_name=None):
        return jaxem.fit(MODEL, x, init=START, axis_name=axis_name).params.components.mean[1, 0]

    x = shard(SMALL)
    mapped = jax.shard_map(lambda x: mean(x, "rows"), mesh=x.sharding.mesh, in_specs=P("rows"), out_specs=P())
    with jax.set_mesh(x.sharding.mesh):
        value, gradient = jax.jit(jax.value_and_grad(mapped))(x)
    expected = jax.value_and_grad(mean)(SMALL)
    assert_allclose(value, expected[0], atol=1e-3)
    assert_allclose(gradient, expected[1], atol=2e-5)
    with pytest.raises(ValueError, match="axis_name"):
        jax.eval_shape(jax.shard_map(mean, mesh=x.sharding.mesh, in_specs=P("rows"), out_specs=P()), x)


@meshes
def test_sharded_datasets_are_fitted_apart(kind):
    shifts = np.linspace(0, 0.5, 8, dtype=np.float32)[:, None, None]
    datasets = shard(SMALL + shifts, kind)
    compiled = jax.jit(jax.vmap(lambda x: jaxem.fit(MODEL, x, init=START))).lower(datasets).compile()
    assert not exchanged(compiled)
    means = np.asarray(compiled(datasets).params.components.mean) - shifts
    assert_allclose(means, np.broadcast_to(means[0], means.shape), atol=3e-3)


def test_sharded_restarts(key):
    keys = shard(jax.random.split(key, 4))
    results = jax.vmap(lambda key: jaxem.fit(MODEL, SMALL, key=key, restarts=1))(keys)
    assert results.log_likelihood.sharding.spec == P("rows")
    assert_allclose(results.log_likelihood, jaxem.fit(MODEL, SMALL, init=START).log_likelihood, atol=0.02)


def test_the_steps_keep_rows_where_they_are():
    x = shard(SMALL)
    q = jaxem.e_step(MODEL, START, x)
    assert q.sharding.spec[0] == "rows"
    assert_allclose(q, jaxem.e_step(MODEL, START, SMALL), atol=1e-6)
    compiled = jax.jit(jaxem.m_step).lower(MODEL, START, x, q).compile()
    assert max(exchanged(compiled)) <= 16
    weights = np.asarray(q)
    assert_allclose(
        compiled(MODEL, START, x, q).components.mean, weights.T @ SMALL / weights.sum(0)[:, None], atol=1e-5
    )


def test_sharded_columns_give_the_same_fit():
    x = jax.device_put(SMALL, jax.NamedSharding(jax.make_mesh((2,), ("columns",)), P(None, "columns")))
    assert_same_fit(jaxem.fit(MODEL, x, init=START), jaxem.fit(MODEL, SMALL, init=START))


def test_resampling_and_priors_take_sharded_rows(key):
    counts = np.random.default_rng(0).poisson(4.2, 200).astype(np.float32)
    model, null = jaxem.Mixture(jaxem.Poisson(), 1), jaxem.Mixture(jaxem.Poisson(fixed={"rate": 4.0}), 1)
    data = jaxem.Data(shard(counts), shard(np.full(200, 2.0)))
    params = jaxem.fit(model, data, init=model.params(weights=[1.0], components={"rate": [[1.0]]})).params
    rates = jaxem.bootstrap(model, params, data, 201, key=key).components.rate
    assert rates.shape == (201, 1, 1) and len(np.unique(rates)) > 150
    assert_allclose(np.std(rates), counts.std() / 20, rtol=0.15)

    test = jaxem.likelihood_ratio_test(null, model, data, 199, key=key, restarts=1)
    statistic = 4 * (stats.poisson(counts.mean()).logpmf(counts) - stats.poisson(4).logpmf(counts)).sum()
    assert_allclose([test.statistic, test.p_value], [statistic, stats.chi2(1).sf(statistic)], atol=0.07)

    prior = jaxem.priors.NormalInverseWishart.for_data(shard(SMALL), 2)
    assert_allclose(prior.scale, np.cov(SMALL.T) / 2, rtol=1e-4)


@meshes
def test_a_model_of_one_row_on_sharded_rows(kind, key):
    def expect(params, row):
        return -0.5 * ((row - params) ** 2).sum(), row

    model, x = jaxem.CustomModel.per_row(expect, lambda params, mean: mean, lambda key, x: x[0]), shard(SMALL, kind)
    params = jaxem.fit(model, x, key=key, restarts=1).params
    assert_allclose(params, SMALL.mean(0), rtol=1e-5)
    assert_allclose(jaxem.standard_errors(model, params, x), 800**-0.5, rtol=1e-3)

    compiled = jax.jit(lambda x: jaxem.fit(model, x, init=np.zeros(2))).lower(x).compile()
    assert 0 < max(exchanged(compiled)) <= 16
    wide = np.tile(SMALL[:8, :1], 8)  # the parameters are as long as the data, but are no rows
    assert_allclose(jaxem.fit(model, shard(wide, kind), init=np.zeros(8)).params, wide.mean(0), rtol=1e-5)

    def local(x):
        return jaxem.fit(model, x, key=key, restarts=1, axis_name="rows").params

    mapped = jax.shard_map(local, mesh=x.sharding.mesh, in_specs=P("rows"), out_specs=P())
    assert_allclose(jax.jit(mapped)(x), params, rtol=1e-5)
