"""One iteration of Baum-Welch beside hmmlearn and dynamax, and the cost of sequences of very unequal length."""

import logging
import os

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.hidden_markov_model import GaussianHMM as DynamaxHMM
from dynamax.hidden_markov_model import GaussianMixtureHMM
from hmmlearn.hmm import GMMHMM, GaussianHMM

import jaxem
from benchmarks.timing import per_iteration, table, warm

# Sequences, steps, columns, states, components in a state, and the targets against hmmlearn and dynamax.
GRID = [
    (1, 100_000, 1, 2, 1, 3, 3),
    (1, 100_000, 4, 8, 1, 3, 3),
    (200, 200, 1, 2, 1, 10, 3),
    (400, 300, 5, 7, 1, 10, 3),
    (1, 100_000, 2, 64, 1, None, 3),
    (200, 300, 2, 64, 1, None, 3),
]
MIXTURES = [
    (1, 50_000, 1, 2, 2, 10, 2),
    (1, 50_000, 4, 5, 3, 10, 2),
    (200, 200, 5, 4, 4, 10, 2),
]
PEER_WORK = 400_000  # steps times components; a peer's time is linear in the steps, so more than this is scaled


def problem(n, length, d, k, m=1):
    """Float32 sequences from a sticky chain with overlapping emissions, and a start near it."""
    rng = np.random.default_rng(0)
    mean = rng.normal(size=(k * m, d)) * 1.5 * (k * m) ** (1 / d) / d**0.5
    last_switch = np.maximum.accumulate(np.where(rng.random(n * length) < 0.05, np.arange(n * length), 0))
    z = rng.integers(k, size=n * length)[last_switch].reshape(n, length)
    components = {"mean": mean + 0.3 * rng.normal(size=mean.shape), "covariance": np.tile(np.eye(d), (k * m, 1, 1))}
    if m > 1:
        z = m * z + rng.integers(m, size=z.shape)
        by_state = jax.tree.map(lambda value: value.reshape(k, m, *value.shape[1:]), components)
        components = {"weights": np.full((k, m), 1 / m), "components": by_state}
    start = {"initial": np.full(k, 1 / k), "transition": 0.8 * np.eye(k) + 0.2 / k, "components": components}
    return jax.tree.map(np.float32, (mean[z] + rng.normal(size=(n, length, d)), start))


def parts(start):
    """The (k, m) weights within the states, or None; and the normal components."""
    components = start["components"]
    return components.get("weights"), components.get("components", components)


def with_jaxem(x, start):
    weights = parts(start)[0]
    family = jaxem.Gaussian() if weights is None else jaxem.Mixture(jaxem.Gaussian(), weights.shape[1])
    model = jaxem.HMM(family, len(start["initial"]))
    options = {"init": model.params(**start), "algorithm": jaxem.EM(), "tol": 0}
    return per_iteration(lambda steps: jaxem.fit(model, x, max_steps=steps, **options))


def with_hmmlearn(x, start):
    """Scaling is its faster implementation. For one column "diag" is the same model as "full", and faster."""
    (n, length, d), k, (weights, normals) = x.shape, len(start["initial"]), parts(start)
    options = {"covariance_type": "diag" if d == 1 else "full", "init_params": "", "implementation": "scaling"}

    def run(steps):
        model = (GaussianHMM if weights is None else GMMHMM)(k, n_iter=steps, tol=-np.inf, **options)
        if weights is not None:
            model.n_mix, model.weights_ = weights.shape[1], weights
            model._init = lambda *_, init=model._init: init(x[0, :200], [200])  # its k-means is no part of a step
        model.startprob_, model.transmat_, model.means_ = start["initial"], start["transition"], normals["mean"]
        model.covars_ = normals["covariance"][..., 0] if d == 1 else normals["covariance"]
        model.fit(x.reshape(-1, d), [length] * n)

    return per_iteration(run, 0.1, 1)


def with_dynamax(x, start):
    """The step of its `fit_em`, compiled once; `fit_em` itself compiles at every call."""
    x, start = jax.tree.map(jnp.asarray, (x, start))
    k, d, (weights, normals) = len(start["initial"]), x.shape[2], parts(start)
    model = DynamaxHMM(k, d) if weights is None else GaussianMixtureHMM(*weights.shape, d)
    values = {"initial_probs": start["initial"], "transition_matrix": start["transition"]}
    values |= {"emission_means": normals["mean"], "emission_covariances": normals["covariance"]}
    values |= {} if weights is None else {"emission_weights": weights}
    params, properties = jax.jit(model.initialize)(**values)  # jit drops its draws from the prior, which take seconds
    state = model.initialize_m_step_state(params, properties)

    @jax.jit
    def step(params, x):
        stats, _ = jax.vmap(lambda sequence: model.e_step(params, sequence))(x)
        return model.m_step(params, properties, stats, state)[0]

    return warm(lambda: step(params, x), 2)


def iterations(grid):
    for n, length, d, k, m, *targets in grid:
        x, start = problem(n, length, d, k, m)
        share = min(1, PEER_WORK / (n * length * k * m))
        part = x[: round(share * n)] if n > 1 else x[:, : round(share * length)]
        ours = with_jaxem(jnp.asarray(x), start)
        peers = [peer(part, start) * x.size / part.size for peer in (with_hmmlearn, with_dynamax)]
        name = f"{n:,} of {length:,} × {d}, {k} states" + (f" of {m}" if m > 1 else "") + (" *" if share < 1 else "")
        ratios = peers[0] / ours, targets[0], peers[1] / ours, targets[1]
        yield [name, 1e3 * ours, *(1e3 * peer for peer in peers), *ratios]


def unequal():
    """The same steps as sequences of one length, and as one long sequence among many short ones."""
    x, start = problem(1, 100_000, 2, 4)
    for name, lengths in ("100 of 1,000", [1000] * 100), ("1 of 50,000 and 1,000 of 50", [50_000] + [50] * 1000):
        yield [name, 1e3 * with_jaxem(np.split(x[0], np.cumsum(lengths)[:-1]), start)]


def main(grid=GRID, mixtures=MIXTURES):
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    header = ["sequences", "jaxem", "hmmlearn", "dynamax", "ratio, hmmlearn", "target", "ratio, dynamax", "target"]
    table("One iteration with full covariances on float32 data, ms", header, iterations(grid))
    table("The same with a mixture in each state, ms", header, iterations(mixtures))
    print("\n\\* The peers ran on part of the steps, and their times are scaled. hmmlearn computes in float64.")
    table("One iteration on 100,000 steps × 2 with 4 states, ms", ["sequences", "jaxem"], unequal())


if __name__ == "__main__":
    # dynamax's batched LAPACK calls deadlock once they hold all of XLA's threads, so both libraries get a few.
    os.environ.setdefault("PJRT_NPROC", str(max(os.cpu_count(), 8)))
    main()
