"""One iteration of EM for a switching autoregression, beside dynamax."""

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.hidden_markov_model import LinearAutoregressiveHMM

import jaxem
from benchmarks.timing import per_iteration, table, warm

# Sequences, steps, columns, lags and states.
GRID = [(1, 100_000, 1, 2, 2), (1, 50_000, 2, 1, 4), (200, 300, 3, 2, 4), (20, 2_000, 10, 3, 10)]
TARGET = 3


def problem(n, length, d, order, k):
    """Float32 series from a sticky chain of stable dynamics, and a start near them."""
    rng = np.random.default_rng(0)
    coefficients = 0.1 / d**0.5 * rng.normal(size=(k, order, d, d))
    coefficients[:, 0] += 0.7 * np.linalg.qr(rng.normal(size=(k, d, d)))[0]
    values = {
        "intercept": rng.normal(size=(k, d)),
        "coefficients": coefficients,
        "covariance": np.tile(np.eye(d), (k, 1, 1)),
    }
    start = {"initial": np.full(k, 1 / k), "transition": 0.95 * np.eye(k) + 0.05 / k, "components": values}
    model = jaxem.HMM(jaxem.Autoregression(order), k)
    x = jaxem.sample(model, model.params(**start), n, key=jax.random.key(0), given=length)[0]
    values["coefficients"] = 0.8 * coefficients
    return model, x, jax.tree.map(np.float32, start)


def with_jaxem(model, x, start):
    options = {"init": model.params(**start), "algorithm": jaxem.EM(), "tol": 0}
    return per_iteration(lambda steps: jaxem.fit(model, x, max_steps=steps, **options))


def with_dynamax(x, start):
    """The step of its `fit_em`, compiled once, with the lags made beforehand."""
    values = jax.tree.map(jnp.asarray, start["components"])
    k, order, d, _ = values["coefficients"].shape
    model = LinearAutoregressiveHMM(k, d, order)
    params, properties = model.initialize(
        initial_probs=jnp.asarray(start["initial"]),
        transition_matrix=jnp.asarray(start["transition"]),
        emission_weights=values["coefficients"].swapaxes(1, 2).reshape(k, d, -1),
        emission_biases=values["intercept"],
        emission_covariances=values["covariance"],
    )
    state, lags = model.initialize_m_step_state(params, properties), jax.jit(jax.vmap(model.compute_inputs))(x)

    @jax.jit
    def step(params, x, lags):
        stats, _ = jax.vmap(lambda *sequence: model.e_step(params, *sequence))(x, lags)
        return model.m_step(params, properties, stats, state)[0]

    return warm(lambda: step(params, x, lags), 3)


def iterations(grid):
    for n, length, d, order, k in grid:
        model, x, start = problem(n, length, d, order, k)
        ours, theirs = with_jaxem(model, x, start), with_dynamax(x, start)
        yield f"{n:,} of {length:,} × {d}, order {order}, {k} states", 1e3 * ours, 1e3 * theirs, theirs / ours, TARGET


def main(grid=GRID):
    header = ["series", "jaxem", "dynamax", "ratio", "target"]
    table("One iteration of a switching autoregression on float32 data, ms", header, iterations(grid))


if __name__ == "__main__":
    main()
