"""One iteration of Baum-Welch with Gaussian emissions, beside hmmlearn and dynamax."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.hidden_markov_model import GaussianHMM as DynamaxHMM
from hmmlearn.hmm import GaussianHMM

import jaxem
from benchmarks.timing import per_iteration, table, warm

# Sequences, steps, columns, states, and the target against hmmlearn. Against dynamax it is 2 throughout.
GRID = [
    (1, 100_000, 1, 2, 3),
    (1, 100_000, 4, 8, 3),
    (200, 200, 1, 2, 10),
    (400, 300, 5, 7, 10),
    (1, 100_000, 2, 64, None),
    (200, 300, 2, 64, None),
]
PEER_WORK = 400_000  # steps times states; a peer's time is linear in the steps, so more than this is scaled


def problem(n, length, d, k):
    """Float32 sequences from a sticky chain with overlapping emissions, and a start near it."""
    rng = np.random.default_rng(0)
    mean = rng.normal(size=(k, d)) * 1.5 * k ** (1 / d) / d**0.5
    last_switch = np.maximum.accumulate(np.where(rng.random(n * length) < 0.05, np.arange(n * length), 0))
    z = rng.integers(k, size=n * length)[last_switch].reshape(n, length)
    start = {
        "initial": np.full(k, 1 / k),
        "transition": 0.8 * np.eye(k) + 0.2 / k,
        "components": {"mean": mean + 0.3 * rng.normal(size=(k, d)), "covariance": np.tile(np.eye(d), (k, 1, 1))},
    }
    return jax.tree.map(np.float32, (mean[z] + rng.normal(size=(n, length, d)), start))


def with_jaxem(x, start):
    model, x = jaxem.HMM(jaxem.Gaussian(), len(start["initial"])), jnp.asarray(x)
    options = {"init": model.params(**start), "algorithm": jaxem.EM(), "tol": 0}
    return per_iteration(lambda steps: jaxem.fit(model, x, max_steps=steps, **options))


def with_hmmlearn(x, start):
    """Scaling is its faster implementation. For one column "diag" is the same model as "full", and faster."""
    (n, length, d), components = x.shape, start["components"]

    def run(steps):
        kind = "diag" if d == 1 else "full"
        model = GaussianHMM(
            len(start["initial"]), kind, n_iter=steps, tol=-np.inf, init_params="", implementation="scaling"
        )
        model.startprob_, model.transmat_, model.means_ = start["initial"], start["transition"], components["mean"]
        model.covars_ = components["covariance"][:, 0] if d == 1 else components["covariance"]
        model.fit(x.reshape(-1, d), [length] * n)

    return per_iteration(run, 0.1, 1)


def with_dynamax(x, start):
    """The step of its `fit_em`, compiled once; `fit_em` itself compiles at every call."""
    model, x = DynamaxHMM(len(start["initial"]), x.shape[2]), jnp.asarray(x)
    start = jax.tree.map(jnp.asarray, start)
    params, properties = model.initialize(
        initial_probs=start["initial"],
        transition_matrix=start["transition"],
        emission_means=start["components"]["mean"],
        emission_covariances=start["components"]["covariance"],
    )
    state = model.initialize_m_step_state(params, properties)

    @jax.jit
    def step(params, x):
        stats, _ = jax.vmap(lambda sequence: model.e_step(params, sequence))(x)
        return model.m_step(params, properties, stats, state)[0]

    return warm(lambda: step(params, x), 2)


def iterations(grid):
    for n, length, d, k, target in grid:
        x, start = problem(n, length, d, k)
        share = min(1, PEER_WORK / (n * length * k))
        part = x[: round(share * n)] if n > 1 else x[:, : round(share * length)]
        ours = with_jaxem(x, start)
        peers = [peer(part, start) * x.size / part.size for peer in (with_hmmlearn, with_dynamax)]
        name = f"{n:,} of {length:,} × {d}, {k} states" + (" *" if share < 1 else "")
        yield [name, 1e3 * ours, *(1e3 * peer for peer in peers), peers[0] / ours, target, peers[1] / ours, 2]


def main(grid=GRID):
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    header = ["sequences", "jaxem", "hmmlearn", "dynamax", "ratio, hmmlearn", "target", "ratio, dynamax", "target"]
    table("One iteration with full covariances on float32 data, ms", header, iterations(grid))
    print("\n\\* The peers ran on part of the steps, and their times are scaled. hmmlearn computes in float64.")


if __name__ == "__main__":
    main()
