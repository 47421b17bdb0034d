"""Variational Bayes beside scikit-learn, hmmlearn and plain EM; and how often it keeps the right components."""

import copy
import logging
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from hmmlearn.vhmm import VariationalGaussianHMM
from scipy.spatial.distance import pdist
from sklearn import mixture

import jaxem
from benchmarks.search import SHAPES, generate
from benchmarks.timing import per_iteration, seconds, table, warm
from jaxem.sklearn import BayesianGaussianMixture

GAP = 8


def both_ways(model, x, **values):
    """Seconds for an iteration of variational Bayes and of plain EM, from the same start."""
    options = {"init": model.params(**values), "algorithm": jaxem.EM(), "tol": 0}
    return [
        per_iteration(lambda steps, own=own: jaxem.fit(own, x, max_steps=steps, **options), 0.15)
        for own in (jaxem.Variational(model), model)
    ]


def mixtures():
    for n, d, k, structure in (100_000, 4, 12, "full"), (50_000, 16, 10, "full"), (100_000, 16, 10, "diag"):
        x, values = generate(np.random.default_rng(1), n, d, k, gap=3, units=False)
        values["components"]["covariance"] = np.eye(d)
        ours, plain = both_ways(jaxem.Mixture(jaxem.Gaussian(structure), k), jnp.asarray(x), **values)
        options = {"n_components": k, "covariance_type": structure, "tol": 0, "warm_start": True, "max_iter": 1}
        peer = mixture.BayesianGaussianMixture(init_params="random", random_state=0, **options).fit(x)
        theirs = per_iteration(lambda steps, peer=peer, x=x: peer.set_params(max_iter=steps).fit(x), 0.1, 1)
        yield [f"{n:,} × {d}, k = {k}, {structure}", 1e3 * ours, 1e3 * theirs, theirs / ours, 8, ours / plain, 1.3]


def with_hmmlearn(x, k):
    """Scaling is its faster implementation."""
    flat, lengths = x.reshape(-1, x.shape[2]).astype(float), [x.shape[1]] * len(x)
    peer = VariationalGaussianHMM(k, n_iter=1, tol=-np.inf, implementation="scaling", random_state=0).fit(flat[:2000])
    peer._init = lambda *_: None  # it would run k-means again at each call

    def run(steps):
        peer.n_iter = peer.monitor_.n_iter = steps
        peer.fit(flat, lengths)

    return per_iteration(run, 0.1, 1)


def chains():
    for n, length, d, k in (1, 50_000, 2, 4), (200, 200, 4, 6):
        rng = np.random.default_rng(0)
        states = np.repeat(rng.integers(k, size=n * length // 20), 20).reshape(n, length)
        components = {"mean": 2 * rng.normal(size=(k, d)), "covariance": np.eye(d)}
        x = np.float32(components["mean"][states] + rng.normal(size=(n, length, d)))
        chain = {"initial": np.full(k, 1 / k), "transition": 0.8 * np.eye(k) + 0.2 / k}
        ours, plain = both_ways(jaxem.HMM(jaxem.Gaussian(), k), jnp.asarray(x), components=components, **chain)
        theirs = with_hmmlearn(x, k)
        yield [
            f"HMM, {n:,} of {length:,} × {d}, k = {k}",
            1e3 * ours,
            1e3 * theirs,
            theirs / ours,
            10,
            ours / plain,
            1.3,
        ]


def iterations():
    header = ["data", "jaxem", "peer", "ratio", "target", "over plain EM", "limit"]
    table(
        "One iteration beside scikit-learn or hmmlearn, ms",
        header,
        (row for rows in (mixtures(), chains()) for row in rows),
    )


def to_the_bound(n, d, k):
    """Both estimators from twice the true k, with the same priors. scikit-learn may take up to 1,000 iterations."""
    x = generate(np.random.default_rng(2), n, d, k, gap=12, units=False)[0].astype(float)
    ours, peer = (
        cls(n_components=2 * k, random_state=0, max_iter=1000)
        for cls in (BayesianGaussianMixture, mixture.BayesianGaussianMixture)
    )
    times = warm(lambda: ours.fit(x).n_iter_, 2), seconds(lambda: peer.fit(x).n_iter_)
    kept = [len(set(estimator.predict(x))) for estimator in (ours, peer)]
    lead = ours.lower_bound_ - peer.lower_bound_
    return [f"{n:,} × {d}, {k} clusters", *times, peer.n_iter_, times[1] / times[0], 20, lead, *kept]


def pruning():
    header = ["data", "jaxem", "scikit-learn", "its iterations", "ratio", "target", "lead, nats", "kept", "it kept"]
    table(
        "To the final bound in float64, s", header, (to_the_bound(*shape) for shape in [(5000, 2, 4), (20_000, 4, 5)])
    )


def separated(rng, n, d, k):
    """A problem of the search's benchmark in which even the closest two clusters lie `GAP` deviations apart."""
    means = generate(copy.deepcopy(rng), n, d, k, 1, units=False)[1]["components"]["mean"]
    return generate(rng, n, d, k, GAP / pdist(means).min())[0]


def hits(n, d, k, count, seed):
    """How many of `count` separated problems end with k components, from 2 k."""
    model = jaxem.Variational(jaxem.Mixture(jaxem.Gaussian(), 2 * k))
    rng, kept = np.random.default_rng([seed, n, d, k]), []
    for index in range(count):
        params = jaxem.fit(model, separated(rng, n, d, k), key=jax.random.key(index)).params
        kept.append(int(np.sum(np.asarray(params.weights) > 1 / n)))
    return [f"{n:,} × {d}, k = {k}", count, kept.count(k), sum(m < k for m in kept), sum(m > k for m in kept)]


def components(seed=3):
    """On the shapes that are quick, unless the command line says `all`."""
    shapes, count = SHAPES if "all" in sys.argv[1:] else SHAPES[1:4], 10
    header = ["n × d, k", "problems", "right", "too few", "too many"]
    rows = table("The number of components", header, (hits(*shape, count, seed) for shape in shapes))
    print(f"\nRight on {sum(row[2] for row in rows) / sum(row[1] for row in rows):.1%}; the target is 95%.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    for part in (iterations, pruning, components):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
