"""A fit as a distribution, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import jaxem
from jaxem import Data, Gaussian, Mixture
from jaxem.models.distributions import MixtureDistribution, Normal

WEIGHTS = np.array([0.3, 0.7])
MEANS, MATRIX = np.array([[0.0, 1.0], [3.0, 4.0]]), np.array([[1.0, 0.5], [0.5, 2.0]])
LEVELS = np.array([1e-4, 0.2, 0.5, 0.999])


def mixture(family, **values):
    model = Mixture(family, 2)
    return model, model.params(weights=WEIGHTS, components=values)


def column(*pair):
    return np.array(pair)[:, None]


class Inflated:
    """SciPy's distribution, with extra zeros."""

    def __init__(self, law, share):
        self.law, self.share = law, np.array(share)

    def cdf(self, x):
        return np.where(x < 0, 0, self.share + (1 - self.share) * self.law.cdf(x))

    def mean(self):
        return (1 - self.share) * self.law.mean()

    def var(self):
        return (1 - self.share) * (self.law.var() + self.law.mean() ** 2) - self.mean() ** 2


# Members of one product, which compiles once: the family, its values, SciPy's two components, and if they are discrete.
MEMBERS = {
    "beta": (jaxem.Beta(), {"alpha": column(0.5, 30), "beta": column(3, 9)}, stats.beta([0.5, 30], [3, 9]), False),
    "bernoulli": (jaxem.Bernoulli(), {"probs": column(0.1, 0.6)}, stats.bernoulli([0.1, 0.6]), True),
    "binomial": (jaxem.Binomial(), {"probs": column(0.1, 0.8)}, stats.binom(25, [0.1, 0.8]), True),
    "categorical": (
        jaxem.Categorical(3),
        {"probs": stats.binom.pmf(np.arange(3), 2, column(0.2, 0.7))[:, None]},
        stats.binom(2, [0.2, 0.7]),
        True,
    ),
    "exponential": (jaxem.Exponential(), {"rate": column(1e-6, 1e-5)}, stats.expon(0, [1e6, 1e5]), False),
    "hurdle": (
        jaxem.ZeroInflated(jaxem.Gamma()),
        {"inflation": column(0.1, 0.4), "shape": column(2, 900), "rate": column(1, 50)},
        Inflated(stats.gamma([2, 900], 0, [1, 0.02]), [0.1, 0.4]),
        True,
    ),
    "log_normal": (
        jaxem.LogNormal(),
        {"mu": column(0, 1), "sigma": column(1, 0.2)},
        stats.lognorm([1, 0.2], 0, np.exp([0, 1])),
        False,
    ),
    "negative_binomial": (
        jaxem.NegativeBinomial(),
        {"mean": column(3, 200), "dispersion": column(2, 0.01)},
        stats.nbinom([0.5, 100], [1 / 7, 1 / 3]),
        True,
    ),
    "poisson": (jaxem.Poisson(), {"rate": column(2, 5000)}, stats.poisson([2, 5000]), True),
    "student": (
        jaxem.StudentT(),
        {"mean": column(0, 5), "scale": column(1, 4)[..., None], "df": np.array([2.5, 1e5])},
        stats.t([2.5, 1e5], [0, 5], [1, 2]),
        False,
    ),
}


@pytest.fixture(scope="module")
def product():
    family = jaxem.Product({name: member[0] for name, member in MEMBERS.items()})
    model, params = mixture(family, **{name: member[1] for name, member in MEMBERS.items()})
    return jaxem.distribution(model, params, given={"binomial": 25})


def test_moments_of_each_family(product):
    means, variances = product.mean, product.variance
    for name, (_, _, law, _) in MEMBERS.items():
        mean = WEIGHTS @ law.mean()
        assert_allclose(means[name], [mean], 1e-5, err_msg=name)
        assert_allclose(variances[name], [WEIGHTS @ (law.var() + (law.mean() - mean) ** 2)], 1e-4, err_msg=name)


def test_quantiles_of_each_family(product):
    quantiles = product.quantile(dict.fromkeys(MEMBERS, np.r_[LEVELS, 0, 1]))
    reached = product.cdf(quantiles)
    for name, (_, _, law, has_atoms) in MEMBERS.items():
        x = np.float64(quantiles[name])[:-2, None]
        assert_allclose(reached[name], [*law.cdf(x) @ WEIGHTS, reached[name][-2], 1], 1e-4, err_msg=name)
        if has_atoms:
            assert np.all(law.cdf(x) @ WEIGHTS >= LEVELS - 1e-5), name
            assert np.all(law.cdf(x - 1e-2) @ WEIGHTS < LEVELS), name
        else:
            assert_allclose(law.cdf(x) @ WEIGHTS, LEVELS, 1e-4, err_msg=name)
    assert quantiles["binomial"][-2:].tolist() == [0, 25] and quantiles["student"][-2:].tolist() == [-np.inf, np.inf]
    again = product.quantile(reached)
    for name in ("binomial", "negative_binomial", "poisson"):
        assert again[name].tolist() == quantiles[name].tolist() and np.all(again[name][:-1] % 1 == 0)


def test_draws_of_each_family(product, key):
    x = product.sample(key, 20_000)
    for name, (_, _, law, _) in MEMBERS.items():
        grid = np.quantile(x[name], np.linspace(0.02, 0.98, 25))
        assert_allclose(np.mean(x[name] <= grid, 0), law.cdf(grid[:, None]) @ WEIGHTS, atol=0.014, err_msg=name)


def test_a_gaussian_mixture(key, rng):
    model, params = mixture(Gaussian(), mean=MEANS, covariance=MATRIX)
    law, x = jaxem.distribution(model, params), rng.normal(2, 2, (3, 4, 2))
    densities = np.stack([stats.multivariate_normal(mean, MATRIX).pdf(x) for mean in MEANS], -1)
    assert (law.batch_shape, law.event_shape) == ((), (2,))
    assert_allclose(law.log_prob(x), np.log(densities @ WEIGHTS), 1e-5)
    assert_allclose(law.log_prob([[np.inf, 0], [np.nan, 0]]), [-np.inf, np.nan])
    assert_allclose(law.covariance, MATRIX + np.cov(MEANS.T, aweights=WEIGHTS, bias=True), 1e-5)
    assert_allclose(np.cov(law.sample(key, (20_000,)).T), law.covariance, 0.05)


def test_gradients(x64):
    model = Mixture(jaxem.Gamma(), 2)

    @jax.jit
    @jax.jacrev
    def slopes(shape, x):
        law = jaxem.distribution(model, model.params(weights=WEIGHTS, components={"shape": shape, "rate": shape**0}))
        return law.quantile(0.4)[0], jax.nn.logsumexp(law.log_prob(x))

    shape = np.array([2.0, 9.0])
    x = optimize.brentq(lambda x: WEIGHTS @ stats.gamma.cdf(x, shape) - 0.4, 0, 50)
    by_shape = (stats.gamma.cdf(x, shape + 1e-6) - stats.gamma.cdf(x, shape - 1e-6)) / 2e-6
    joint = WEIGHTS * stats.gamma.pdf(x, shape)
    of_quantile, of_density = slopes(shape[:, None], np.array([-1.0, x, 0.0]))  # two lie off the support
    assert_allclose(of_quantile[:, 0], -WEIGHTS * by_shape / joint.sum(), 1e-6)
    assert_allclose(of_density[:, 0], joint / joint.sum() * (np.log(x) - special.digamma(shape)), 1e-8)


def test_batches_of_parameters_and_of_weights(key):
    model, params = mixture(Gaussian(), mean=MEANS, covariance=MATRIX)
    shifts = np.arange(3.0)[:, None]
    many = jax.vmap(lambda s: params.replace(components=params.components.replace(mean=MEANS + s)))(shifts)
    law = jaxem.distribution(model, many)
    assert_allclose(law.mean, WEIGHTS @ MEANS + shifts, 1e-6)
    assert_allclose(np.diff(law.quantile(0.3), axis=0), 1, 1e-5)
    assert np.ptp(law.log_prob(np.stack([shifts + MEANS[0], shifts + MEANS[1]])), 1).max() < 1e-5
    draws = law.sample(key, (4000,))
    assert_allclose(draws.mean(0), law.mean, atol=0.15)
    assert abs(np.corrcoef(draws[:, 0, 0], draws[:, 1, 0])[0, 1]) < 0.07
    certain = MixtureDistribution(model.family, params.components, jnp.log(jnp.eye(2))[None])
    assert_allclose(certain.mean, MEANS[None])


def test_unlike_components_and_a_background(key):
    model = Mixture([jaxem.Exponential(), Gaussian()])
    params = model.params(weights=WEIGHTS, components=[{"rate": [2.0]}, {"mean": [1.0], "covariance": [[4.0]]}])
    law, x = jaxem.distribution(model, params), np.array([-3.0, 0.5, 4.0])
    parts = stats.expon(0, 0.5), stats.norm(1, 2)
    assert_allclose(law.log_prob(x), np.log(WEIGHTS @ [part.pdf(x) for part in parts]), 1e-5)
    assert_allclose(law.cdf(x), WEIGHTS @ [part.cdf(x) for part in parts], 1e-5)

    model = Mixture(jaxem.Exponential(), 1, background=jaxem.Uniform(-4, 2))
    law = jaxem.distribution(model, model.params(weights=WEIGHTS, components={"rate": [[2.0]]}))
    parts = stats.expon(0, 0.5), stats.uniform(-4, 6)
    assert_allclose(law.log_prob(x), np.log(WEIGHTS @ [part.pdf(x) for part in parts]), 1e-5)
    assert_allclose(law.quantile([0, 0.7 / 6]), [-4, -3], 1e-5)
    assert_allclose(law.variance, law.sample(key, 20_000).var(0), 0.04)


def test_gated_lines(key):
    model = Mixture(jaxem.LinearRegression(), 2, gate=jaxem.LinearGate())
    lines = {"intercept": [0.0, 1.0], "coefficients": [[2.0], [-1.0]], "scale": [0.5, 2.0]}
    params = model.params(gate={"intercept": [0.0, 0.0], "coefficients": [[0.0], [1.0]]}, components=lines)
    u, y = np.array([-1.0, 0.0, 2.0]), np.array([0.3, -1.0, 3.0])
    law = jaxem.distribution(model, params, given=Data(u, gate=u))
    weights, parts = special.expit([-u, u]), stats.norm([2 * u, 1 - u], column(0.5, 2))
    assert (law.batch_shape, law.event_shape) == ((3,), ())
    assert_allclose(law.log_prob(y), np.log(np.sum(weights * parts.pdf(y), 0)), 1e-5)
    assert_allclose(law.cdf(y), np.sum(weights * parts.cdf(y), 0), 1e-5)
    assert_allclose(law.sample(key, 10_000).var(0), law.covariance, 0.08)


def test_directions_and_shared_trials(key):
    family = jaxem.Product({"way": jaxem.VonMisesFisher(), "words": jaxem.Multinomial()})
    probs = np.array([[0.9, 0.05, 0.05], [0.2, 0.3, 0.5]])
    way = {"direction": [[0.6, 0.8, 0.0], [0.0, -0.6, 0.8]], "concentration": [0.5, 20.0]}
    law = jaxem.distribution(*mixture(family, way=way, words={"probs": probs}), given={"words": 2})
    x, blocks = law.sample(key, 20_000), law.covariance
    covariance = np.block([[blocks[first][second] for second in x] for first in x])
    assert_allclose(np.cov(np.hstack(list(x.values())).T), covariance, atol=0.02)
    rows = {"way": np.eye(3)[0], "words": np.array([[1, 1, 0], [1, 1, 1]])}
    assert np.isfinite(law.log_prob(rows)).tolist() == [True, False]
    with pytest.raises(ValueError, match="gives no cdf"):
        law.quantile(0.5)


def test_frames_are_read_by_name():
    frame = pd.DataFrame({"size": [0.5, 2.5, 1.0], "kind": ["a", "b", "a"]})
    model = Mixture(jaxem.family_for(frame), 2)
    values = {"numeric": {"mean": column(0, 2), "covariance": [[1.0]]}, "categorical": {"probs": [[[0.9, 0.1]]] * 2}}
    law = jaxem.distribution(model, model.params(weights=WEIGHTS, components=values))
    expected = stats.norm.pdf(frame[["size"]], [0, 2]) @ WEIGHTS * [0.9, 0.1, 0.9]
    assert_allclose(law.log_prob(frame[["kind", "size"]]), np.log(expected), 1e-5)


def test_normals(key, rng):
    matrices = np.float32([MATRIX, 9 * MATRIX])
    law, x = Normal(jnp.asarray(MEANS), jnp.asarray(matrices)), rng.normal(size=(5, 1, 2))
    expected = [stats.multivariate_normal(*pair).logpdf(x) for pair in zip(MEANS, matrices, strict=True)]
    assert_allclose(law.log_prob(x), np.transpose(expected), 1e-5)
    assert_allclose(law.quantile(0.9), stats.norm.ppf(0.9, MEANS, np.sqrt([[1, 2], [9, 18]])), 1e-5)
    assert_allclose(law.cdf(law.quantile(0.9)), 0.9, 1e-5)
    assert_allclose(np.cov(law.sample(key, 20_000)[:, 1].T), matrices[1], 0.06)


def test_refusals():
    model, params = mixture(Gaussian(), mean=MEANS, covariance=MATRIX)
    law = jaxem.distribution(model, params)
    chain = jaxem.HMM(Gaussian(), 2)
    states = chain.params(initial=WEIGHTS, transition=np.eye(2), components={"mean": MEANS, "covariance": MATRIX})
    for call, words in [
        (lambda: law.log_prob(np.zeros((5, 3))), r"observations have shape \(2,\)"),
        (lambda: law.log_prob(np.zeros((5, 1))), r"observations have shape \(2,\)"),
        (lambda: law.cdf(np.zeros((0, 2))), "empty"),
        (lambda: law.quantile(95), "from 0 to 1"),
        (lambda: law.sample(0), "key must be"),
        (lambda: jaxem.distribution(Mixture(Gaussian(), 3), params), "not the parameters"),
        (lambda: jaxem.distribution(*mixture(jaxem.Binomial(), probs=column(0.1, 0.5))), "trials as given="),
        (lambda: jaxem.distribution(chain, states), "use jaxem.forecast"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
