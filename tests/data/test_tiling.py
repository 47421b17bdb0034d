"""Data that fill many tiles, in numbers of rows that no tile size divides."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import jaxem
from jaxem.data.devices import device

MODEL = jaxem.Mixture(jaxem.Gaussian("diag"), 2)
MEANS = np.array([[0.0, 1.0], [9.0, 3.0]])
START = MODEL.params(weights=[0.5, 0.5], components={"mean": MEANS, "covariance": np.eye(2)})
N = 100_003


def rows(n):
    rng = np.random.default_rng(0)
    return (MEANS[(rng.random(n) < 0.1).astype(int)] + rng.normal(size=(n, 2))).astype(np.float32)


def exact_step(x):
    x = x.astype(float)
    joint = np.stack([norm.pdf(x, mean).prod(1) for mean in MEANS], 1)
    q = joint / joint.sum(1, keepdims=True)
    mean = q.T @ x / q.sum(0)[:, None]
    return q, mean, q.T @ x**2 / q.sum(0)[:, None] - mean**2


def batch_bytes():
    """What a batch of tiles may take. A CPU visits one tile at a time."""
    return 3 * 4 * device().batch_of_tiles


def one_step(x):
    return jaxem.fit(MODEL, x, init=START, algorithm=jaxem.EM(), tol=0, max_steps=1)


def test_a_fit_and_the_single_steps_see_every_row_once():
    q, mean, variance = exact_step(x := rows(N))
    assert_allclose(jaxem.e_step(MODEL, START, x), q, atol=1e-4)
    for params in (one_step(x).params, jaxem.m_step(MODEL, START, x, q)):
        assert_allclose(params.components.mean, mean, atol=1e-5)
        assert_allclose(params.components.variance, variance, rtol=2e-4)


def test_the_gradient_reaches_every_row():
    def mean(x):
        return jaxem.fit(jaxem.Mixture(MODEL.family, 1), x, init=first).params.components.mean[0, 1]

    first = jax.tree.map(lambda leaf: leaf[:1], START)
    assert_allclose(N * jax.grad(mean)(rows(N)), np.tile([0, 1], (N, 1)), atol=1e-3)


@pytest.mark.parametrize("row", [0, 50_000, N - 1])
@pytest.mark.parametrize(("value", "cause"), [(np.nan, "NaN"), (-np.inf, "infinity"), (-1e30, "a value too large")])
def test_one_bad_cell_among_many_is_found(row, value, cause):
    x = rows(N)
    x[row, 1] = value
    with pytest.raises(ValueError, match=f"Row {row} holds {cause}"):
        jaxem.e_step(MODEL, START, x)


@pytest.mark.parametrize(("row", "value"), [(0, np.nan), (50_000, -0.1), (N - 1, np.inf)])
def test_one_bad_responsibility_among_many_is_found(row, value):
    q = np.full((N, 2), 0.5)
    q[row, 1] = value
    with pytest.raises(ValueError, match=f"its row {row} is"):
        jaxem.m_step(MODEL, START, rows(N), q)


def test_tiles_hold_the_rows_that_count_and_a_sound_one_for_the_others():
    x, weights = rows(N), np.arange(N, dtype=np.float32) % 3
    x[weights == 0] = np.nan
    tiled = jaxem.prepare(MODEL, jaxem.Data(x, weights))
    assert_array_equal(tiled.data().x, np.where(np.isnan(x), x[1], x))
    assert np.isfinite(tiled.tiles.x).all() and tiled.tiles.weights.sum() == weights.sum()


def test_a_weighted_fit_holds_one_copy_of_the_data():
    model = jaxem.Mixture(jaxem.Gaussian("diag"), 64)
    start = model.params(weights=np.ones(64), components={"mean": np.zeros((64, 16)), "covariance": np.eye(16)})
    x = jax.ShapeDtypeStruct((4_000_037, 16), "float32")
    data = jaxem.Data(x, weights=jax.ShapeDtypeStruct(x.shape[:1], "float32"))
    fit = jax.jit(lambda data: jaxem.fit(model, data, init=start, algorithm=jaxem.EM())).lower(data).compile()
    assert fit.memory_analysis().temp_size_in_bytes < 1.3 * 4 * x.size + batch_bytes()


def test_vast_sums_keep_their_digits():
    piece = rows(2**17)
    assert_allclose(one_step(np.tile(piece, (64, 1))).params.components.variance, exact_step(piece)[2], rtol=1e-5)


def test_the_careful_kernel_works_on_long_tiles_in_pieces():
    """Far-apart clusters need k · d numbers a row, and tiles are sized for about k + d."""
    rng, k, d = np.random.default_rng(0), 64, 32
    means, z = 1000 * rng.normal(size=(k, d)), np.arange(6400) % k
    x, model = np.float32(means[z] + rng.normal(size=(6400, d))), jaxem.Mixture(jaxem.Gaussian("diag"), k)
    start = model.params(weights=np.ones(k), components={"mean": means, "covariance": np.eye(d)})

    def step(x):
        rows = jaxem.prepare(model, x)
        return model.predict(start, rows), model.update(start, rows).params.components.variance

    step = jax.jit(step).lower(x).compile()
    labels, variance = step(x)
    assert_array_equal(labels, z)
    assert_allclose(variance, x.astype(float).reshape(-1, k, d).var(0), rtol=1e-4)
    whole_tile = 4 * k * d * 3200
    assert step.memory_analysis().temp_size_in_bytes < whole_tile / 2 + batch_bytes()
