"""The incomplete gamma and beta functions, against SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxem.numerics.incomplete import beta_tails, gamma_tails

SHAPES = np.array([0.01, 0.5, 1, 2, 7.5, 40, 1e3, 1e5])
LEVELS = np.array([1e-12, 1e-4, 0.1, 0.4, 0.5, 0.6, 0.75, 0.9, 0.999, 1 - 1e-6])


def assert_tails(found, lower, upper, shape, dtype):
    """The rounding of the arguments moves a tail by about eps · √shape standard deviations. SciPy has ten digits."""
    tolerance = np.finfo(dtype).eps * (400 + 20 * np.sqrt(shape)) + 1e-10
    assert np.all(np.abs(np.asarray(found[0]) - lower) <= tolerance * lower)
    assert np.all(np.abs(np.asarray(found[1]) - upper) <= tolerance * np.maximum(upper, 1e-2))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gamma_tails(dtype, x64):
    a = SHAPES[:, None].astype(dtype)
    x = np.maximum(stats.gamma.ppf(LEVELS, a), 1e-20).astype(dtype)
    exact = np.float64(a), np.float64(x)
    assert_tails(jax.jit(gamma_tails)(a, x), special.gammainc(*exact), special.gammaincc(*exact), a, dtype)


@pytest.mark.filterwarnings("ignore:Error in function boost")  # any x will do
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_beta_tails(dtype, x64):
    a, b = SHAPES[:, None, None].astype(dtype), SHAPES[:, None].astype(dtype)
    x = np.clip(stats.beta.ppf(LEVELS, a, b), 1e-20, 1 - 1e-7).astype(dtype)
    exact = np.float64(a), np.float64(b), np.float64(x)
    found = jax.jit(beta_tails)(a, b, x, 1 - x)
    assert_tails(found, special.betainc(*exact), special.betaincc(*exact), np.minimum(a, b), dtype)


def test_derivatives_by_whole_shapes(x64):
    """There the continued fraction ends after a few terms, but its derivative does not."""
    point, step = np.array([2.0, 3.0, 0.3, 4.0]), 1e-5 * np.eye(4)

    def ours(v):
        return beta_tails(v[0], v[1], v[2], 1 - v[2])[0] + gamma_tails(v[0], v[3])[1]

    def scipys(v):
        return special.betainc(*v[:3]) + special.gammaincc(v[0], v[3])

    assert_allclose(
        jax.jit(jax.grad(ours))(point), [(scipys(point + h) - scipys(point - h)) / 2e-5 for h in step], 1e-7
    )
