"""The covariance structures, the least variance, priors and fixed values, against SciPy's optimisers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, stats

import jaxem
from jaxem.families.gaussian.structures import CODES
from jaxem.numerics.pytree import zeros_like
from jaxem.priors import NormalInverseWishart

K, D = 3, 3
PRIOR = {"mean": np.array([1.0, 0.0, -1.0]), "strength": 2.0, "df": 5.0, "scale": 3 * np.eye(D) + 1}

rng = np.random.default_rng(0)
X = np.vstack([rng.normal(size=(40, D)) @ rng.normal(size=(D, D)) * (1 + j / 2) + j for j in range(K)])
Q = np.repeat(np.eye(K), 40, 0) * 0.97 + 0.01
COUNT = Q.sum(0)
MEAN = Q.T @ X / COUNT[:, None]


def scatter(mean):
    return np.stack([(Q[:, j] * (X - mean[j]).T) @ (X - mean[j]) / COUNT[j] for j in range(K)])


def cost(mean, covariance):
    """Twice the mean negative log density, less a constant."""
    traces = np.trace(np.linalg.solve(covariance, scatter(mean)), axis1=1, axis2=2)
    return COUNT @ (np.linalg.slogdet(covariance)[1] + traces) / len(X)


@jax.jit
def m_step(family, about, q, x):
    kernel = family.kernel(about)
    best = family.maximize(about, kernel.statistics(kernel.sums(kernel.view(x.T), q.T)))
    return best, best.params.covariance


@functools.partial(jax.jit, static_argnums=1)
def blank(family, k=K):
    return family.constrain(family.blank(jnp.array(X.tolist()), jnp.ones(len(X)), k, None), k)


def solve(family, q=Q):
    best, covariance = m_step(family, blank(family, q.shape[1]), q, X)
    return best, np.asarray(best.params.mean), np.asarray(covariance)


class Oracle:
    """A structure written out with eigenvalues and matrix exponentials, with one number per free parameter."""

    def __init__(self, code):
        owners = [{"I": 0, "E": 1, "V": K}[letter] for letter in code]
        self.shapes = list(zip(owners, (1, D - 1, D * (D - 1) // 2), strict=True))
        self.sizes = [a * b for a, b in self.shapes]

    def parts(self, theta):
        pieces = np.split(theta, np.cumsum(self.sizes)[:-1])
        return [
            np.broadcast_to(p.reshape(s) if p.size else 0, (K, s[1])) for p, s in zip(pieces, self.shapes, strict=True)
        ]

    def log_eigenvalues(self, theta):
        volume, shape, _ = self.parts(theta)
        return volume + np.column_stack([shape, -shape.sum(1)])

    def covariance(self, theta):
        axes = linalg.expm(np.cross(np.eye(D), self.parts(theta)[2][:, None]))
        return axes * np.exp(self.log_eigenvalues(theta))[:, None] @ axes.mT

    def best(self, least):
        bound = {"type": "ineq", "fun": lambda theta: self.log_eigenvalues(theta).ravel() - np.log(least)}
        start = np.random.default_rng(1).normal(size=sum(self.sizes)) / 4
        options = {"constraints": bound, "tol": 1e-12, "options": {"maxiter": 500}, "bounds": [(-7, 7)] * len(start)}
        return optimize.minimize(lambda theta: cost(MEAN, self.covariance(theta)), start, method="SLSQP", **options).fun


def assert_has_structure(covariance, code):
    eigenvalues = np.linalg.eigvalsh(covariance) if code[2] != "I" else np.diagonal(covariance, 0, 1, 2)
    volume = np.exp(np.log(eigenvalues).mean(1, keepdims=True))
    if code[0] == "E":
        assert_allclose(volume, volume[[0] * K])
    if code[1] != "V":
        assert_allclose(eigenvalues / volume, 1 if code[1] == "I" else (eigenvalues / volume)[[0] * K])
    if code[2] == "I":
        assert np.all(covariance[:, ~np.eye(D, dtype=bool)] == 0)
    if code[2] == "E":
        assert_allclose(covariance @ covariance[0], covariance[0] @ covariance, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("code", CODES)
def test_the_m_step_is_the_constrained_maximum(code, x64):
    oracle = Oracle(code)
    for least in (1e-6, 2.0, 7.0):
        best, mean, covariance = solve(jaxem.Gaussian(code.lower(), min_variance=least))
        assert_allclose(mean, MEAN)
        assert_has_structure(covariance, code)
        smallest = np.linalg.eigvalsh(covariance).min()
        assert smallest > least * (1 - 1e-9)
        assert np.any(best.floored) == (smallest < least * (1 + 1e-9))
        assert cost(mean, covariance) < oracle.best(least) + 1e-8
    assert jax.jit(jaxem.Gaussian(code).num_params)(best.params) == K * D + sum(oracle.sizes)


@pytest.mark.parametrize("code", ["VEI", "EVV", "VEE", "EEV", "VVE"])
def test_any_leaves_are_a_model_of_the_structure_and_round_trip(code, x64, rng):
    family = jaxem.Gaussian(code)
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), jax.eval_shape(blank, family))
    read = jax.jit(lambda params: params.covariance)
    assert_has_structure(covariance := np.asarray(read(params)), code)
    assert_allclose(read(family.params({"mean": params.mean, "covariance": covariance}, K)), covariance, atol=1e-6)
    assert_allclose(read(zeros_like(params)), np.tile(np.eye(D), (K, 1, 1)), atol=1e-12)
    with pytest.raises(ValueError, match=code):
        family.params({"mean": MEAN, "covariance": scatter(MEAN)}, K)

    step = jax.tree.map(lambda leaf: np.tril(leaf, -1) if leaf.ndim == 3 else leaf, params)
    again = jax.jit(lambda: family.standardize(params, family.unstandardize(params, step)))()
    jax.tree.map(functools.partial(assert_allclose, atol=1e-9), again, step)


@pytest.mark.parametrize("code", ["EVI", "VEE", "VEV"])
def test_an_empty_component_changes_nothing(code, x64):
    family, first = jaxem.Gaussian(code, min_variance=2.0), np.column_stack([0 * Q[:, 0], Q[:, 1:]])
    (_, mean, covariance), (_, _, swapped) = solve(family, first), solve(family, first[:, ::-1])
    assert_allclose(mean[0], X.mean(0))
    assert_allclose(covariance[1:], swapped[1::-1], rtol=1e-5, atol=1e-6)
    elsewhere = jax.tree.map(lambda leaf: np.concatenate([leaf[:1] - 9 * (len(leaf) > 1), leaf[1:]]), blank(family))
    assert_allclose(m_step(family, elsewhere, first, X)[1][1:], covariance[1:], rtol=1e-5, atol=1e-6)


def log_prior(mean, covariance, draws=K):
    means = sum(
        stats.multivariate_normal(PRIOR["mean"], c / 2).logpdf(m) for m, c in zip(mean, covariance, strict=True)
    )
    return means + sum(stats.invwishart(PRIOR["df"], PRIOR["scale"]).logpdf(c) for c in covariance[:draws])


@pytest.mark.parametrize("code", ["VVV", "EEE", "VII", "VEI"])
def test_a_prior_gives_the_posterior_mode(code, x64):
    family, oracle, draws = (
        jaxem.Gaussian(code, prior=NormalInverseWishart(**PRIOR)),
        Oracle(code),
        K if "V" in code else 1,
    )
    best, mean, covariance = solve(family)
    assert_allclose(jax.jit(family.log_prior)(best.params).sum(), log_prior(mean, covariance, draws))
    assert_allclose(mean, (Q.T @ X + 2 * PRIOR["mean"]) / (COUNT + 2)[:, None])

    def energy(covariance):
        return cost(mean, covariance) - 2 * log_prior(mean, covariance, draws) / len(X)

    start = np.random.default_rng(1).normal(size=sum(oracle.sizes)) / 4
    found = optimize.minimize(lambda theta: energy(oracle.covariance(theta)), start, method="SLSQP", tol=1e-10)
    assert_allclose(energy(covariance), found.fun, atol=1e-6)


@pytest.mark.parametrize("name", ["full", "tied", "diag"])
def test_free_entries_of_a_mean_are_the_best_for_the_held_ones(name, x64):
    held = np.array([[4, np.nan, np.nan], [np.nan] * 3, [0, 1, 2]])
    family, free = jaxem.Gaussian(name, fixed={"mean": held}), np.isnan(held)

    def profile(values):
        mean = held.copy()
        mean[free] = values
        own = scatter(mean)
        pooled = np.tensordot(COUNT / len(X), own, 1) + 0 * own
        return cost(mean, {"full": own, "tied": pooled, "diag": own * np.eye(D)}[name])

    best, mean, covariance = solve(family)
    assert np.array_equal(mean[~free], held[~free])
    assert_allclose(cost(mean, covariance), optimize.minimize(profile, MEAN[free]).fun, atol=1e-8)
    assert family.num_params(best.params) == 5 + {"full": 18, "tied": 6, "diag": 9}[name]


@pytest.mark.parametrize("name", ["covariance", "cholesky"])
def test_a_covariance_is_held_whole(name, x64):
    matrix, held = PRIOR["scale"], np.full((K, D, D), np.nan)
    held[1] = matrix if name == "covariance" else np.linalg.cholesky(matrix)
    family = jaxem.Gaussian(fixed={name: held})
    best, mean, covariance = solve(family)
    assert_allclose(mean, MEAN)
    assert_allclose(covariance, [scatter(MEAN)[0], matrix, scatter(MEAN)[2]])
    assert family.num_params(best.params) == 9 + 12


def test_thin_rotated_clusters_survive_float32(rng):
    x = rng.normal(size=(400, 2)) * [1e3, 0.1] @ [[0.8, 0.6], [-0.6, 0.8]]
    x[200:] = x[200:, ::-1] * [1, -1] + 1e4
    family, q = jaxem.Gaussian("VEV"), np.repeat(np.eye(2), 200, 0)
    params = jax.jit(family.blank, static_argnums=2)(x, np.ones(400), 2, None)
    for _ in range(3):
        params = m_step(family, params, q, x)[0].params
    lengths = np.linalg.svd(np.asarray(jax.jit(lambda: params.cholesky)(), float), compute_uv=False)
    assert_allclose(lengths, [[1e3, 0.1]] * 2, rtol=0.15)


def test_a_column_too_small_to_square_is_a_fault():
    faults = jax.jit(jaxem.Gaussian().faults)(np.array([[0, 1e-25, 0], [0, 1, 1e-25], [0, 1, -1e-25]]))
    assert {cause[:14]: mask.tolist() for cause, mask in faults.items() if mask.any()} == {
        "is in a column": [False, True, True]
    }


def test_the_prior_for_data_is_fraley_and_rafterys():
    prior = NormalInverseWishart.for_data(X.astype(np.float32), K)
    assert_allclose(prior.mean, X.mean(0), rtol=1e-5)
    assert_allclose(prior.scale, np.cov(X.T) / K ** (2 / D), rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: jaxem.Gaussian("VIV"), "must be one of"),
        (lambda: blank(jaxem.Gaussian("E")), "one column"),
        (lambda: jaxem.Gaussian(min_variance=-1), "min_variance"),
        (lambda: jaxem.Gaussian(prior=jaxem.priors.Dirichlet(2)), "NormalInverseWishart"),
        (lambda: jaxem.Gaussian(fixed={"variance": 1.0}), "takes the values"),
        (lambda: jaxem.Gaussian(fixed={"covariance": [[1, np.nan], [np.nan, 1]]}), "fixed whole"),
        (lambda: jaxem.Gaussian("tied", fixed={"covariance": [[[1]], [[np.nan]]]}), "all of them"),
        (lambda: jaxem.Gaussian("diag", fixed={"covariance": [[2, 1], [1, 2]]}), "diag"),
        (lambda: blank(jaxem.Gaussian(fixed={"mean": [0, 0]})), "shape"),
        (lambda: NormalInverseWishart(0, 0, 4, 1), "strength"),
        (lambda: NormalInverseWishart(0, 1, 4, [[1, 2], [2, 1]]), "positive definite"),
        (lambda: NormalInverseWishart(0, 1, -1, 1), "df must"),
        (lambda: solve(jaxem.Gaussian(prior=NormalInverseWishart([0, 0], 1, 4, 1))), "prior's mean"),
    ],
)
def test_bad_options_name_their_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
