"""The default call beside scikit-learn's: how soon it answers, and how often it finds the optimum."""

import sys
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture

import jaxem
from benchmarks.timing import seconds, table
from jaxem.fitting.search import settings

EFFORT = settings.effort

# n, d, k. Problems share these shapes so that each is compiled once.
SHAPES = [
    (600, 1, 2), (1500, 1, 5), (1000, 2, 4), (3000, 3, 8), (8000, 2, 32),
    (20_000, 5, 64), (10_000, 10, 16), (4000, 20, 5), (30_000, 8, 6), (8000, 50, 3),
]  # fmt: skip


def generate(rng, n, d, k, gap, units=True):
    """`(x, values)` for clusters of uneven sizes, volumes and shapes. Neighbours lie about `gap` deviations apart."""
    least = max(30, 4 * d)
    sizes = least + rng.multinomial(n - k * least, rng.dirichlet(np.ones(k)))
    means = rng.uniform(size=(k, d))
    distances = np.linalg.norm(means[:, None] - means, axis=2) + np.diag(np.full(k, np.inf))
    means *= gap / np.median(distances.min(1))
    axes = np.exp(rng.normal(0, 0.4, (k, 1, d)) + rng.normal(0, 0.3, (k, 1, 1)))
    factors = np.linalg.qr(rng.normal(size=(k, d, d)))[0] * axes
    if units:
        scale = 10 ** rng.uniform(-2, 2, d)
        means, factors = (means + rng.normal(0, 10, d)) * scale, factors * scale[:, None]
    x = np.vstack([m + rng.normal(size=(size, d)) @ f.T for size, m, f in zip(sizes, means, factors, strict=True)])
    components = {"mean": means, "covariance": factors @ factors.swapaxes(1, 2)}
    return rng.permutation(x).astype(np.float32), {"weights": sizes / n, "components": components}


def exact(x, *values):
    """The total log-likelihood in float64."""
    weights, means, covariances = (np.asarray(value, float) for value in values)
    parts = [multivariate_normal(m, (c + c.T) / 2).logpdf(x) for m, c in zip(means, covariances, strict=True)]
    return logsumexp(parts, 0, weights[:, None] / weights.sum()).sum()


def default_calls(name, x, k, seeds=3, **options):
    """The mean of the better of two times, and the least lead in log-likelihood, over a few seeds."""
    model, device, rows = jaxem.Mixture(jaxem.Gaussian(), k), jnp.asarray(x), []
    for seed in range(seeds):
        key, peer = jax.random.key(seed), GaussianMixture(k, random_state=seed, **options)
        params = jaxem.fit(model, device, key=key).params
        peer.fit(x[:1000])
        calls = lambda: jaxem.fit(model, device, key=key), lambda: peer.fit(x)  # noqa: B023
        ours, theirs = np.min([[seconds(call) for call in calls] for _ in range(2)], 0)
        lead = exact(x, params.weights, params.components.mean, params.components.covariance)
        lead -= exact(x, peer.weights_, peer.means_, peer.covariances_)
        rows.append((ours, theirs, lead))
    ours, theirs, leads = np.transpose(rows)
    return [name, 1e3 * ours.mean(), 1e3 * theirs.mean(), theirs.mean() / ours.mean(), leads.min(), leads.max()]


def times():
    yield default_calls("iris, k = 3, against n_init=10", load_iris().data, 3, n_init=10)
    for n, d, k in ((100_000, 4, 6), (200_000, 16, 10), (1_000_000, 2, 5), (200_000, 5, 32)):
        for name, gap in (("overlapping", 3), ("separated", 12)):
            x = generate(np.random.default_rng(1), n, d, k, gap, units=False)[0]
            yield default_calls(f"{n:,} × {d}, k = {k}, {name}", x, k, seeds=1)


def hits(n, d, k, count, seed):
    """How many of `count` problems each library takes to within 1 nat of EM's optimum from the true parameters."""
    model, rng, ours, theirs = jaxem.Mixture(jaxem.Gaussian(), k), np.random.default_rng([seed, n, d, k]), 0, 0
    for index in range(count):
        x, values = generate(rng, n, d, k, gap=rng.uniform(4, 10))
        target = float(jaxem.fit(model, x, init=model.params(**values)).log_likelihood) - 1
        ours += float(jaxem.fit(model, x, key=jax.random.key(index)).log_likelihood) > target
        x = x.astype(float)  # scikit-learn fails on some of these in float32
        theirs += GaussianMixture(k, random_state=index).fit(x).score(x) * n > target
    return [f"{n:,} × {d}, k = {k}", count, ours, theirs]


def speed():
    header = ["data", "jaxem", "scikit-learn", "ratio", "least lead, nats", "most"]
    table("The default call, ms", header, times())


def optimum(seed=3):
    header = ["n × d, k", "problems", "jaxem", "scikit-learn"]
    rows = table("Reaching the optimum", header, (hits(*shape, 20, seed) for shape in SHAPES))
    total, ours, theirs = np.sum([row[1:] for row in rows], 0)
    print(f"\njaxem {ours / total:.1%}, scikit-learn {theirs / total:.1%}.")


def without():
    """Settings that each take one move out of the search."""
    yield "nothing", {}
    yield "varied starts", {"STARTS": (settings.METHODS["kmeans"],)}
    yield "repairs", {"effort": lambda *args: (e := EFFORT(*args))._replace(most=e.starts + 1)}
    for name in "peel", "scatter":
        kept = {moves: getattr(settings, moves) for moves in ("REPAIRS", "REPAIRS_OF_FEW")}
        yield name, {moves: tuple(m for m in old if not getattr(m, name)) for moves, old in kept.items()}
    yield "swaps", {"MOST_SWAP_ROUNDS": -1000}


def moves(seed=4):
    """Problems solved with each move taken out. A plain call is steered from Python, so this compiles nothing more."""
    rng, iris = np.random.default_rng(seed), load_iris().data
    groups = {"iris, EEV, k = 3": [(jaxem.Mixture(jaxem.Gaussian("EEV"), 3), iris)] * 10}
    for n, d, k, count in (1000, 2, 8, 10), (3000, 3, 16, 10), (100_000, 4, 12, 6):
        model = jaxem.Mixture(jaxem.Gaussian(), k)
        groups[f"{n:,} × {d}, k = {k}"] = [(model, generate(rng, n, d, k, gap=5)[0]) for _ in range(count)]

    def scores(changes):
        with mock.patch.multiple(settings, **changes | {"MARGIN": settings.MARGIN}):
            fits = [[jaxem.fit(*job, key=jax.random.key(i)) for i, job in enumerate(jobs)] for jobs in groups.values()]
        return [np.array([float(fit.log_likelihood) for fit in group]) for group in fits]

    found = {name: scores(changes) for name, changes in without()}
    best = [np.max(group, 0) for group in zip(*found.values(), strict=True)]
    best[0] = best[0].max()  # one data set
    rows = ([name, *(int(np.sum(s > b - 1)) for s, b in zip(each, best, strict=True))] for name, each in found.items())
    table("Fits within 1 nat of the best", ["without", *(f"{name}, of {len(g)}" for name, g in groups.items())], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in (speed, optimum, moves):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
