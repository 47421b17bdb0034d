"""With one component the posterior is exact, so the bound is the evidence and `log_prob` a ratio of evidences."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import betaln, gammaln, multigammaln

import jaxem
from jaxem import priors

N, RNG = 40, np.random.default_rng(0)
X = RNG.normal(1, 2, (N, 3)) @ np.tri(3)
TRIALS = RNG.integers(1, 9, (N, 2))
MEAN, STRENGTH, DF, SCALE = np.array([0.5, 0, -1]), 0.5, 6.0, 2 * np.eye(3) + 0.5
NIW, NIG = priors.NormalInverseWishart(MEAN, STRENGTH, DF, SCALE), priors.NormalInverseGamma(0.3, 0.5, 2.0, 1.5)


def with_gaps(x):
    return np.where(RNG.random(x.shape) < 0.2, np.nan, x)


def lines(design, y, mean, strength, df, scale):
    """The evidence of a multivariate regression, from the joint distribution of all its rows."""
    (n, r), rows = y.shape, np.eye(len(y)) + design @ design.T / strength
    after = scale + (y - design @ mean).T @ np.linalg.solve(rows, y - design @ mean)
    logs = [np.linalg.slogdet(matrix)[1] for matrix in (rows, scale, after)]
    gammas = multigammaln((df + n) / 2, r) - multigammaln(df / 2, r)
    return gammas - (r * (n * np.log(np.pi) + logs[0]) - df * logs[1] + (df + n) * logs[2]) / 2


def full(x):
    return lines(np.ones((len(x), 1)), x, MEAN[None], STRENGTH, DF, SCALE)


def student(x, scale, df):
    """Of columns, less their prior means, that share one variance."""
    rows = np.kron(np.eye(x.shape[1]), np.eye(len(x)) + 1 / STRENGTH)
    return stats.multivariate_t(shape=rows * scale / df, df=df).logpdf(x.T.ravel())


def regression(x):
    y, design = x[1].reshape(len(x[1]), -1), np.c_[np.ones(len(x[0])), x[0]]
    r = y.shape[1]
    return lines(design, y, np.full((design.shape[1], r), 0.3), 0.5, 3.0 + r, 3 * np.eye(r))


def gamma(events, exposure):
    return np.sum(gammaln(2 + events) - gammaln(2) + 2 * np.log(3) - (2 + events) * np.log(3 + exposure))


def beta(successes, failures):
    return np.sum(betaln(2 + np.nansum(successes, 0), 0.75 + np.nansum(failures, 0)) - betaln(2, 0.75))


def dirichlet(counts):
    total = 0.75 * len(counts)
    return np.sum(gammaln(0.75 + counts) - gammaln(0.75)) + gammaln(total) - gammaln(total + counts.sum())


def orderings(*parts):
    return np.sum(gammaln(sum(parts) + 1) - sum(gammaln(part + 1) for part in parts))


CASES = {
    "full": (jaxem.Gaussian(prior=NIW), X, full),
    "tied": (jaxem.Gaussian("tied", prior=NIW), X, full),
    "diag": (jaxem.Gaussian("diag", prior=NIW), X, lambda x: sum(student(c[:, None], 2.5, DF) for c in (x - MEAN).T)),
    "spherical": (jaxem.Gaussian("spherical", prior=NIW), X, lambda x: student(x - MEAN, 7.5, 3 * DF)),
    "poisson": (
        jaxem.Poisson(prior=priors.Gamma(2.0, 3.0), missing=True),
        with_gaps(RNG.poisson(4, (N, 2))),
        lambda x: gamma(np.nansum(x, 0), np.sum(x == x, 0)) - np.nansum(gammaln(x + 1)),
    ),
    "exponential": (jaxem.Exponential(prior=priors.Gamma(2.0, 3.0)), abs(X), lambda x: gamma(len(x), x.sum(0))),
    "bernoulli": (
        jaxem.Bernoulli(prior=priors.Beta(2.0, 0.75), missing=True),
        with_gaps(X > 0),
        lambda x: beta(x, 1 - x),
    ),
    "binomial": (
        jaxem.Binomial(prior=priors.Beta(2.0, 0.75)),
        (RNG.binomial(TRIALS, 0.3), TRIALS),
        lambda x: beta(x[0], x[1] - x[0]) + orderings(x[0], x[1] - x[0]),
    ),
    "categorical": (
        jaxem.Categorical((2, 4), prior=priors.Dirichlet(0.75)),
        RNG.integers((2, 4), size=(N, 2)),
        lambda x: dirichlet(np.bincount(x[:, 0])) + dirichlet(np.bincount(x[:, 1])),
    ),
    "multinomial": (
        jaxem.Multinomial(prior=priors.Dirichlet(0.75)),
        RNG.poisson([1, 2, 5], (N, 3)),
        lambda x: dirichlet(x.sum(0)) + orderings(*x.T),
    ),
    "line": (jaxem.LinearRegression(prior=NIG), (X[:, :2], X[:, 2]), regression),
    "lines": (jaxem.LinearRegression(prior=NIG), (X[:, :1], X[:, 1:]), regression),
}


@pytest.fixture(scope="module")
def posterior():
    """All the families in one product, which compiles once, and its posterior after all rows but the last."""
    with jax.enable_x64(True):
        family = jaxem.Product({name: case[0] for name, case in CASES.items()})
        model, x = jaxem.Variational(jaxem.Mixture(family, 1)), {name: case[1] for name, case in CASES.items()}
        head, last = (jax.tree.map(lambda leaf, rows=rows: leaf[rows], x) for rows in (np.s_[:-1], np.s_[-1:]))

        @jax.jit
        def step(head, last):
            rows, ends = jaxem.prepare(model, head), jaxem.prepare(model, last)
            params = model.update(model.blank(rows, jax.random.key(0)), rows).params
            found = {}
            for name, member in model.family.families.items():
                own, (plain, point) = params.components[name], member.predictive(params.components[name])
                kernels = member.kernel(own), plain.kernel(point)
                expected = kernels[0].log_prob(kernels[0].view(rows.first.x[name]))[0] @ rows.first.weights
                predicted = kernels[1].log_prob(kernels[1].view(ends.first.x[name]))[0, 0]
                found[name] = expected + member.log_prior(own)[0], predicted
            return params, found

        return model, head, *step(head, last)


@pytest.mark.parametrize("name", CASES)
def test_the_bound_is_the_evidence_and_the_predictive_its_increment(posterior, name):
    _, head, _, found = posterior
    _, x, evidence = CASES[name]
    assert_allclose(found[name], [evidence(head[name]), evidence(x) - evidence(head[name])], rtol=1e-9)


def test_credible_intervals_are_those_of_the_exact_posterior(posterior, x64):
    model, head, params, _ = posterior
    laws, n = jax.device_get(jax.jit(model.laws)(params))["components"], N - 1
    x, strength = head["full"], STRENGTH + n
    mean = (STRENGTH * MEAN + x.sum(0)) / strength
    scale = SCALE + (x - mean).T @ (x - mean) + STRENGTH * np.outer(mean - MEAN, mean - MEAN)
    design, y = np.c_[np.ones(n), head["line"][0]], head["line"][1]
    inverse = np.linalg.inv(design.T @ design + 0.5 * np.eye(3))
    line = inverse @ (design.T @ y + 0.5 * 0.3)
    residual = 3 + np.sum((y - design @ line) ** 2) + 0.5 * np.sum((line - 0.3) ** 2)
    errors, counts, df = np.sqrt(np.diag(inverse) * residual / (4 + n)), head["multinomial"].sum(0), DF + n - 2
    exact = {
        ("full", "mean"): stats.t(df, mean, np.sqrt(np.diag(scale) / df / strength)),
        ("exponential", "rate"): stats.gamma(2 + n, scale=1 / (3 + head["exponential"].sum(0))),
        ("multinomial", "probs"): stats.beta(0.75 + counts, 1.5 + counts.sum() - counts),
        ("line", "intercept"): stats.t(4 + n, line[0], errors[0]),
        ("line", "coefficients"): stats.t(4 + n, line[1:], errors[1:]),
    }
    for (name, value), law in exact.items():
        assert_allclose([laws[name][value].quantile(0.1)[0], laws[name][value].deviation[0]], [law.ppf(0.1), law.std()])
    covariance = laws["full"]["covariance"]
    assert_allclose(covariance.deviation[0] ** 2, stats.invwishart(DF + n, scale).var())
    assert_allclose(np.diag(covariance.quantile(0.1)[0]), stats.invgamma(df / 2, scale=np.diag(scale) / 2).ppf(0.1))
    assert_allclose(laws["line"]["scale"].quantile(0.1) ** 2, stats.invgamma((4 + n) / 2, scale=residual / 2).ppf(0.1))


def test_a_file_keeps_the_whole_posterior(posterior, x64, tmp_path):
    model, _, params, _ = posterior
    jaxem.save(tmp_path / "fit.npz", model, params)
    loaded, back = jaxem.load(tmp_path / "fit.npz")
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    stored = jax.jit(lambda params: model.values(params, stored=True))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-9, atol=1e-14), stored(back), stored(params))
