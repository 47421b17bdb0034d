"""One EM iteration on counts, categories, gamma columns and mixed columns, beside pomegranate and StepMix.

All start from the M-step for the same responsibilities, in float32, with input checks off where that is possible.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import torch
from pomegranate import distributions
from pomegranate.gmm import GeneralMixtureModel
from stepmix.stepmix import StepMix

import jaxem
from benchmarks.timing import per_iteration, table

K, CATEGORIES, TARGET = 8, 5, 4
FAMILIES = {
    "Poisson": jaxem.Poisson(),
    "Bernoulli": jaxem.Bernoulli(),
    "categorical": jaxem.Categorical(CATEGORIES),
    "gamma": jaxem.Gamma(),
    "normal": jaxem.Gaussian("diag"),
}
PROBLEMS = [  # the number of columns of each kind
    {"Poisson": 16},
    {"Bernoulli": 32},
    {"categorical": 10},
    {"gamma": 8},
    {"Bernoulli": 8, "categorical": 4, "normal": 4},
]


def draw(kind, z, d, rng):
    level = rng.uniform(0.1, 0.9, (K, d))[z]
    match kind:
        case "Poisson":
            return rng.poisson(10 * level)
        case "Bernoulli":
            return rng.binomial(1, level)
        case "categorical":
            return rng.binomial(CATEGORIES - 1, level)
        case "gamma":
            return rng.gamma(10 * level)
    return rng.normal(4 * level)


def with_jaxem(model, params, x):
    x = jax.tree.map(jnp.asarray, x)
    return lambda count: jaxem.fit(model, x, init=params, algorithm=jaxem.EM(), tol=0, max_steps=count).params.weights


def with_pomegranate(params, x):
    def distribution(kind, j, columns):
        def value(name):
            return torch.tensor(np.asarray(getattr(params.components[kind], name))[j, columns])

        match kind:
            case "Poisson":
                return distributions.Poisson(value("rate"), check_data=False)
            case "Bernoulli":
                return distributions.Bernoulli(value("probs"), check_data=False)
            case "categorical":
                return Codes(value("probs"), check_data=False)
            case "gamma":
                return distributions.Gamma(value("shape"), value("rate"), check_data=False)
        return distributions.Normal(value("mean"), value("variance"), covariance_type="diag", check_data=False)

    def component(j):
        if len(x) == 1:
            return distribution(*x, j, slice(None))
        columns = [distribution(kind, j, slice(i, i + 1)) for kind in x for i in range(x[kind].shape[1])]
        return distributions.IndependentComponents(columns)

    rows = torch.from_numpy(np.hstack(list(x.values())))
    rows = rows.long() if list(x) == ["categorical"] else rows

    def run(count):
        weights = torch.tensor(np.asarray(params.weights))
        parts = [component(j) for j in range(K)]
        model = GeneralMixtureModel(parts, priors=weights, max_iter=count, tol=-np.inf, check_data=False)
        return model.fit(rows).priors.numpy()

    return run


class Codes(distributions.Categorical):
    """Among mixed columns the codes arrive as floats, which pomegranate cannot index with."""

    def log_probability(self, X):
        return super().log_probability(X.long())

    def summarize(self, X, sample_weight=None):
        return super().summarize(X.long(), sample_weight)


def with_stepmix(x, q):
    """Its own E-step and M-step, on categories that are one-hot beforehand. It has no Poisson or gamma columns."""
    names = {"Bernoulli": "bernoulli", "categorical": "multinoulli", "normal": "gaussian_diag"}
    if not x.keys() <= names.keys():
        return None
    blocks, measurement = [], {}
    for kind, block in x.items():
        measurement[kind] = {"model": names[kind]}
        if kind == "categorical":
            block = np.eye(CATEGORIES, dtype=np.float32)[block.astype(int)].reshape(len(block), -1)
            measurement[kind] |= {
                "integer_codes": False,
                "max_n_outcomes": CATEGORIES,
                "total_outcomes": block.shape[1],
            }
        measurement[kind]["n_columns"] = block.shape[1]
        blocks.append(block)
    rows, model = np.hstack(blocks), StepMix(K, measurement=measurement, verbose=0, progress_bar=0)
    model._check_initial_parameters(rows)
    model._initialize_parameters(rows, np.random.RandomState(0))

    def run(count):
        model._m_step(rows, q)
        for _ in range(count):
            model._m_step(rows, np.exp(model._e_step(rows)[1]))
        return model.weights_

    return run


def measure(columns, n):
    rng = np.random.default_rng(0)
    z = rng.integers(K, size=n)
    x = {kind: draw(kind, z, d, rng).astype(np.float32) for kind, d in columns.items()}
    q = (0.6 * np.eye(K)[z] + 0.4 * rng.dirichlet(np.arange(1, K + 1), n)).astype(np.float32)
    model = jaxem.Mixture(jaxem.Product({kind: FAMILIES[kind] for kind in columns}), K)
    blank = model.blank(jaxem.prepare(model, jax.tree.map(lambda block: block[:100], x)), jax.random.key(0))
    params = jaxem.m_step(model, blank, x, q)
    ours, peers = with_jaxem(model, params, x), [with_pomegranate(params, x), with_stepmix(x, q)]
    for peer in filter(None, peers):
        np.testing.assert_allclose(peer(1), ours(1), atol=1e-3, err_msg="the libraries do not take the same step")
    time, *others = (run and 1e3 * per_iteration(run, repeats=1 + (run is ours)) for run in [ours, *peers])
    name = ", ".join(f"{d} {kind}" for kind, d in columns.items())
    return [name, time, *others, min(filter(None, others)) / time, TARGET]


if __name__ == "__main__":
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 200_000
    table(
        f"One EM iteration in ms, {size:,} rows, k = {K}, float32",
        ["columns", "jaxem", "pomegranate", "StepMix", "times the faster", "target"],
        (measure(columns, size) for columns in PROBLEMS),
    )
