"""EM for a linear Gaussian state-space model, beside dynamax and statsmodels' DynamicFactorMQ."""

import subprocess
import sys
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.linear_gaussian_ssm import LinearGaussianSSM
from statsmodels.tsa.statespace.dynamic_factor_mq import DynamicFactorMQ
from threadpoolctl import threadpool_limits

import jaxem
from benchmarks.timing import per_iteration, seconds, table, warm

# Sequences, steps, columns, state variables, and the share of missing cells.
GRID = [
    (1, 5_000, 10, 4, 0),
    (1, 5_000, 10, 4, 0.1),
    (1_000, 50, 2, 2, 0),
    (1_000, 100, 10, 4, 0),
]
TO_OPTIMUM = [GRID[0], GRID[3]]
NEAR = 0.1  # nats from the optimum
PATIENCE = 4  # seconds for a peer to get there

FIRST_FIT = """
import time, jax, jaxem, numpy as np
x = np.random.default_rng(0).normal(size=(1000, 6))
for t in range(1, 1000):
    x[t, :2] += 0.9 * x[t - 1, :2]
x, key = x[:, 2:] + x[:, :2] @ [[1, 0, 1, 1], [0, 1, 1, -1]], jax.random.key(0)
start = time.perf_counter()
jaxem.fit(jaxem.StateSpace(2), x, key=key).params.first.weights.block_until_ready()
print(time.perf_counter() - start)
"""


def problem(n, length, d, m, missing):
    """Float32 sequences from damped rotations, seen through random loadings in noise of their own size."""
    rng = np.random.default_rng(0)
    turn = rng.normal(size=(m, m)) * 0.3 / np.sqrt(m)
    transition = 0.9 * np.linalg.solve(np.eye(m) - turn + turn.T, np.eye(m) + turn - turn.T)
    z = rng.normal(size=(length, n, m))
    z[1:] *= np.sqrt(1 - 0.9**2)
    for t in range(1, length):
        z[t] += z[t - 1] @ transition.T
    x = z.swapaxes(0, 1) @ rng.normal(size=(m, d)) / np.sqrt(m) + rng.normal(size=(n, length, d))
    return np.where(rng.random(x.shape) < missing, np.nan, x).astype(np.float32)


def factor_model(m, missing=False):
    """That of DynamicFactorMQ: no offsets, and independent noise in the columns."""
    fixed = {"emission_covariance": "diagonal", "emission_offset": 0, "transition_offset": 0}
    return jaxem.StateSpace(m, fixed=fixed, missing=missing)


def with_jaxem(model, x):
    x = jnp.asarray(x)
    options = {"init": jaxem.init(model, x, key=jax.random.key(0)), "algorithm": jaxem.EM(), "tol": 0}
    return per_iteration(lambda steps: jaxem.fit(model, x, max_steps=steps, **options))


def dynamax_step(x, m):
    """The step of its `fit_em`, compiled once, and its default start. `fit_em` itself compiles at every call."""
    model, x = LinearGaussianSSM(m, x.shape[2]), jnp.asarray(x)
    params, properties = model.initialize(jax.random.key(0))

    @jax.jit
    def step(params, x):
        stats, log_likelihoods = jax.vmap(lambda sequence: model.e_step(params, sequence))(x)
        return model.m_step(params, properties, stats, None)[0], log_likelihoods.sum()

    return lambda params: step(params, x), params


def statsmodels_step(x, m):
    """The step of its `fit_em`, and its default start."""
    options = {"factors": 1, "factor_multiplicities": m, "idiosyncratic_ar1": False, "standardize": False}
    model = DynamicFactorMQ(np.float64(x[0]), **options)

    def step(state):
        smoothed, params = model._em_iteration(state[0], init=state[1])
        first = model.ssm.initialization.__class__(
            m, "known", constant=smoothed.smoothed_state[:, 0], stationary_cov=smoothed.smoothed_state_cov[..., 0]
        )
        return (params, first), smoothed.llf_obs.sum()

    return step, (model.start_params, None)


def one_step(peer, x, m):
    step, start = peer(x, m)
    return warm(lambda: step(start), 3)


def name_of(n, length, d, m, missing):
    return f"{n:,} of {length:,} × {d}, {m} states" + (f", {missing:.0%} missing" if missing else "")


def iterations(grid):
    for n, length, d, m, missing in grid:
        x = problem(n, length, d, m, missing)
        ours = with_jaxem(factor_model(m, True) if missing else jaxem.StateSpace(m), x)
        dynamax = None if missing else one_step(dynamax_step, x, m)
        statsmodels = one_step(statsmodels_step, x, m) if n == 1 else None
        times = [time and 1e3 * time for time in (ours, dynamax, statsmodels)]
        yield [name_of(n, length, d, m, missing), *times, min(filter(None, times[1:])) / times[0], 3]


def until_near(peer, x, m, optimum):
    """The seconds that a peer takes to come near the optimum or to run out of patience, and the nats then left."""
    step, state = peer(x, m)
    seconds(lambda: step(state))
    start, left = time.perf_counter(), np.inf
    while not left < NEAR and time.perf_counter() - start < PATIENCE:
        state, log_likelihood = step(state)
        left = optimum - float(log_likelihood)
    return time.perf_counter() - start, left


def to_optimum(grid):
    for n, length, d, m, missing in grid:
        x, peers = problem(n, length, d, m, missing), {"dynamax": (jaxem.StateSpace(m), dynamax_step)}
        peers |= {"statsmodels": (factor_model(m), statsmodels_step)} if n == 1 else {}
        for name, (model, peer) in peers.items():
            fit = lambda model=model, x=x: jaxem.fit(model, x, key=jax.random.key(0))  # noqa: E731
            ours = warm(fit, 1)
            theirs, left = until_near(peer, x, m, float(fit().log_likelihood))
            yield [name_of(n, length, d, m, missing), name, ours, theirs, left, theirs / ours, 10]


def first_fit():
    yield [float(subprocess.run([sys.executable, "-c", FIRST_FIT], capture_output=True, check=True).stdout), 4]


def main(grid=GRID, optimum=TO_OPTIMUM):
    warnings.simplefilter("ignore")
    threadpool_limits(1, "blas")  # on matrices this small, its threads only slow the peers down
    header = ["sequences", "jaxem", "dynamax", "statsmodels", "ratio to the faster", "target"]
    table("One iteration of a state-space model on float32 data, ms", header, iterations(grid))
    print("\nstatsmodels fits one sequence in float64, with a diagonal emission noise. dynamax takes no missing cells.")
    header = ["sequences", "peer", "jaxem", "the peer", "its nats left", "ratio", "target"]
    table("From the default start to the optimum of the peer's model, once compiled, s", header, to_optimum(optimum))
    print(f"\nA peer stops within {NEAR} nats or after {PATIENCE} s. With more nats left, the ratio is a lower bound.")
    print("NaN marks a peer whose fit broke down.")
    table("The first default fit in a new process, 1,000 × 4 with 2 states, s", ["jaxem", "target"], first_fit())


if __name__ == "__main__":
    main()
