"""The samplers of gammas and counts, against SciPy's distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxem.families import draws

N = 100_000


def copies(values):
    return np.tile(np.float32(values), (N, 1))


def assert_uniform(levels):
    """Each column passes a chi-squared test with fine bins in its tails, and the columns are uncorrelated."""
    edges = np.r_[0, 1e-4, 1e-3, np.linspace(0.01, 0.99, 50), 1 - 1e-3, 1 - 1e-4, 1]
    for column in levels.T:
        assert stats.chisquare(np.histogram(column, edges)[0], len(column) * np.diff(edges)).pvalue > 1e-4
    assert np.abs(np.triu(np.corrcoef(levels.T), 1)).max() < 4.5 / len(levels) ** 0.5


def assert_counts_follow(x, cdf, rng):
    """A point drawn within each count's step of the cdf is uniform."""
    x = np.float64(x)
    assert np.all(x % 1 == 0)
    levels = []
    for j, column in enumerate(x.T):
        counts, index = np.unique(column, return_inverse=True)
        low, high = cdf(counts - 1, j)[index], cdf(counts, j)[index]
        levels.append(low + rng.random(len(x)) * (high - low))
    assert_uniform(np.transpose(levels))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gamma(key, dtype, x64):
    shapes = copies([0.02, 0.7, 1, 3.5, 200, 1e8]).astype(dtype)
    ratio = jax.jit(draws.log_gamma_ratio)(key, shapes)
    assert ratio.dtype == dtype
    assert_uniform(stats.loggamma.cdf(np.float64(ratio) + np.log(np.float64(shapes)), np.float64(shapes)))


def test_gamma_draws_are_differentiable(key):
    """The mean of a gamma is its shape."""
    slopes = jax.jit(
        jax.grad(lambda a: jnp.mean(a * jnp.exp(draws.log_gamma_ratio(key, jnp.tile(a, (5000, 1)))), 0).sum())
    )
    assert np.allclose(slopes(np.float32([0.5, 6])), 1, atol=0.05)


def test_poisson(key, rng):
    rates = np.float32([0.01, 1, 9.99, 10, 14.5, 300, 1e7])
    x = jax.jit(draws.poisson)(key, copies([*rates, 0, np.nan, np.inf]))
    assert_counts_follow(x[:, :-3], lambda counts, j: stats.poisson.cdf(counts, float(rates[j])), rng)
    np.testing.assert_equal(np.asarray(x[:, -3:]), copies([0, np.nan, np.inf]))


def test_binomial(key, rng):
    trials, p = np.array([(1, 0.3), (19, 0.5), (20, 0.5), (50, 0.9), (400, 0.97), (1e6, 0.4), (1e9, 3e-8), (0, 0.5)]).T
    x = jax.jit(draws.binomial)(key, copies(trials), copies(p), copies(1 - p))
    assert_counts_follow(x, lambda counts, j: stats.binom.cdf(counts, trials[j], p[j]), rng)


def test_multinomial(key, rng):
    probs = np.array([0.5, 0.01, 0.29, 0.2])
    x = np.asarray(jax.jit(draws.multinomial)(key, copies([60])[:, 0], copies(probs)))
    assert np.all(x.sum(1) == 60)
    assert np.allclose(np.cov(x.T), stats.multinomial(60, probs).cov(), atol=0.25)
    assert np.allclose(x.mean(0), 60 * probs, atol=0.05)
