"""A `CustomFamily` beside what a JAX user would write by hand: `optax.lbfgs` on the marginal likelihood."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy import stats

import jaxem
from benchmarks.timing import seconds, table, warm

SIZES = {"small": (2_000, 2, 3), "large": (50_000, 4, 5)}  # rows, columns, components
CLOSE = 0.1  # nats from the best log-likelihood seen, at which the optimum counts as reached
MOST_STEPS = 300


def logistic(theta, row):
    z = (row - theta["location"]) * jnp.exp(-theta["log_scale"])
    return jnp.sum(-z - 2 * jax.nn.softplus(-z) - theta["log_scale"])


def skew_normal(theta, row):
    z = (row - theta["location"]) * jnp.exp(-theta["log_scale"])
    return jnp.sum(jnp.log(2) + stats.norm.logpdf(z) + stats.norm.logcdf(theta["skew"] * z) - theta["log_scale"])


def censored_weibull(theta, row):
    time, seen = row
    power = jnp.exp(theta["log_shape"]) * (jnp.log(time) - theta["log_scale"])
    return jnp.sum(seen * (theta["log_shape"] + power - jnp.log(time)) - jnp.exp(power))


def zero_inflated_poisson(theta, row):
    count = row * theta["log_rate"] - jnp.exp(theta["log_rate"]) + jax.nn.log_sigmoid(-theta["logit"])
    return jnp.sum(jnp.where(row == 0, jnp.logaddexp(count, jax.nn.log_sigmoid(theta["logit"])), count))


def poisson_regression(theta, row):
    """Direct L-BFGS gets this. jaxem gets its own `PoissonRegression`."""
    eta = theta.intercept + theta.coefficients @ row[0]
    return row[1] * eta - jnp.exp(eta)


def problem(log_prob, n, d, k, unit=1.0):
    """Data from overlapping components, and a start near them."""
    rng = np.random.default_rng(0)
    centres, z = rng.permuted(np.tile(np.linspace(-1, 1, k), (d, 1)), axis=1).T, rng.integers(k, size=n)
    guess, zeros, noise = centres + 0.2 * rng.normal(size=(k, d)), np.zeros((k, d)), rng.normal(size=(2, n, d))
    if log_prob is logistic:
        x = unit * rng.logistic(5 * centres[z])
        start = {"location": unit * 5 * guess, "log_scale": zeros + np.log(1.5 * unit)}
    elif log_prob is skew_normal:
        x = unit * (3 * centres[z] + 0.9 * np.abs(noise[0]) + 0.44 * noise[1])
        start = {"location": unit * 3 * guess, "log_scale": zeros + np.log(1.5 * unit), "skew": zeros + 1}
    elif log_prob is censored_weibull:
        time = np.exp(1.5 * centres[z]) * rng.weibull(2, (n, d))
        x = unit * np.minimum(time, 5), time < 5
        start = {"log_scale": 1.5 * guess + np.log(unit), "log_shape": zeros}
    elif log_prob is poisson_regression:
        x = noise[0], rng.poisson(np.exp(2 + 0.3 * np.sum(centres[z] * noise[0], 1)))
        start = {"intercept": np.full(k, 2), "coefficients": 0.3 * guess}
    else:
        x = rng.poisson(np.exp(2 + centres[z])) * (rng.random((n, d)) > 0.2)
        start = {"log_rate": 2 + guess, "logit": zeros}
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), (x, start))


def model_of(log_prob, start):
    k = len(jax.tree.leaves(start)[0])
    family = jaxem.CustomFamily(log_prob, lambda key, x: jax.tree.map(lambda leaf: leaf[0], start))
    model = jaxem.Mixture(jaxem.PoissonRegression() if log_prob is poisson_regression else family, k)
    return model, model.params(weights=np.ones(k), components=start)


@functools.partial(jax.jit, static_argnums=0)
def direct(log_prob, params, x, steps):
    """The parameters after each step. The components go first, which is several times quicker than the rows."""

    def loss(params):
        densities = jax.vmap(jax.vmap(log_prob, (None, 0)), (0, None))(params.components, x)
        return -jax.nn.logsumexp(densities + jax.nn.log_softmax(params.mixing.logits)[:, None], 0).mean()

    def step(index, carry):
        params, state, path = carry
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        update, state = optimizer.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        params = optax.apply_updates(params, update)
        return params, state, jax.tree.map(lambda log, leaf: log.at[index].set(leaf), path, params)

    optimizer, path = optax.lbfgs(), jax.tree.map(lambda leaf: jnp.stack([leaf] * MOST_STEPS), params)
    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params), path))[2]


def first_close(gap, path, count):
    """How many steps of a path it takes to come close, or None."""
    low, high = 0, count
    if not gap(_entry(path, high - 1)) < CLOSE:
        return None
    while high - low > 1:
        middle = (low + high) // 2
        close = gap(_entry(path, middle - 1)) < CLOSE
        low, high = (low, middle) if close else (middle, high)
    return high


LBFGS = jaxem.Gradient(optax.lbfgs())


def race(log_prob, size):
    x, start = problem(log_prob, *SIZES[size])
    model, params = model_of(log_prob, start)

    def fit(algorithm=None, tol=None, steps=None):
        return jaxem.fit(model, x, init=params, algorithm=algorithm, tol=tol, max_steps=steps, history=65, record=_same)

    first, result, repeats = seconds(fit), fit(), 20 if size == "small" else 2
    best = np.float64(jaxem.log_prob(model, result.params, x))

    def gap(params):
        return np.sum(best - np.float64(jaxem.log_prob(model, params, x)))

    def time_to_close(run, path_of):
        """An oracle stops each method at its first step that is close."""
        for count in 16, 64:
            if steps := first_close(gap, path_of(count), count):
                return min(seconds(functools.partial(run, steps)) for _ in range(repeats))
        return np.nan

    def time_of(algorithm):
        run = functools.partial(fit, algorithm, 0)
        return time_to_close(run, lambda count: jax.tree.map(lambda leaf: leaf[1:], run(count + 1).recorded))

    whole, by_hand = min(seconds(fit) for _ in range(repeats)), functools.partial(direct, log_prob, params, x)
    their_first = seconds(lambda: by_hand(0))
    # The default's steps are uneven, so its path is followed only as far as it goes by itself.
    steps = next((s for s in range(1, int(result.num_steps)) if gap(_entry(result.recorded, s)) < CLOSE), None)
    ours = min(seconds(lambda: fit(None, 0, steps)) for _ in range(repeats)) if steps else whole
    theirs = time_to_close(by_hand, by_hand)
    times = 1e3 * theirs, 1e3 * ours, theirs / ours, 1e3 * whole, int(result.num_passes), time_of(LBFGS) / theirs
    return log_prob.__name__, size, *times, first, their_first + theirs


def _entry(path, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], path)


def _same(params):
    return params


def odd_units(log_prob):
    """Nats under the maximum after each method has ended, with the data and the start in other units."""
    n, d, k = SIZES["small"]
    model = model_of(log_prob, problem(log_prob, n, d, k)[1])[0]
    for unit in 1e-4, 1e4:
        x, start = problem(log_prob, n, d, k, unit)
        params = model.params(weights=np.ones(k), components=start)
        result, path = jaxem.fit(model, x, init=params), direct(log_prob, params, x, MOST_STEPS)
        theirs = jaxem.log_prob(model, jax.tree.map(lambda leaf: leaf[-1], path), x).sum()
        yield log_prob.__name__, f"{unit:g}", int(result.num_passes), float(result.log_likelihood - theirs)


def partial_step(name, model, params, x):
    q, optimizer = jaxem.e_step(model, params, x), optax.adam(0.01)
    gradient, state = jax.jit(jax.grad(jaxem.free_energy, 1)), optimizer.init(params)
    one = warm(lambda: gradient(model, params, x, q), repeats=10)
    step = warm(lambda: jaxem.partial_m_step(model, params, x, q, optimizer, state), repeats=10)
    return name, 1e3 * one, 1e3 * step, step / one


def partial_steps():
    x, start = problem(logistic, *SIZES["large"])
    yield partial_step("logistic", *model_of(logistic, start), x)
    k, d = start["location"].shape
    model, values = jaxem.Mixture(jaxem.Gaussian(), k), {"mean": start["location"], "covariance": 4 * np.eye(d)}
    yield partial_step("Gaussian", model, model.params(weights=np.ones(k), components=values), x)

    def expert(theta, row):
        mean, log_scale = theta["out"] @ jnp.tanh(theta["middle"] @ jnp.tanh(theta["in"] @ row[1:]))
        return stats.norm.logpdf(row[0], mean, jnp.exp(log_scale))

    shapes, rng = {"in": (3, 32, 3), "middle": (3, 32, 32), "out": (3, 2, 32)}, np.random.default_rng(0)
    start = {name: jnp.asarray(0.1 * rng.normal(size=shape), jnp.float32) for name, shape in shapes.items()}
    yield partial_step("neural experts", *model_of(expert, start), x[:20_000])


if __name__ == "__main__":
    densities = [logistic, skew_normal, censored_weibull, zero_inflated_poisson, poisson_regression]
    chosen = [density for density in densities if density.__name__ in sys.argv[1:]]
    header = ["density", "size", "direct L-BFGS, ms", "default, ms", "speed-up", "to convergence, ms", "passes"]
    table(
        "A CustomFamily from one start to within 0.1 nat: 2,000 × 2 with k = 3, and 50,000 × 4 with k = 5",
        [*header, "Gradient(lbfgs) / direct", "first call, s", "direct's first call, s"],
        (race(density, size) for density in chosen or densities for size in SIZES),
    )
    if chosen:
        sys.exit()
    table(
        f"In odd units, against {MOST_STEPS} steps of direct L-BFGS",
        ["density", "unit", "passes", "nats ahead"],
        odd_units(logistic),
    )
    table(
        "One step of partial_m_step with Adam",
        ["components", "a gradient of F, ms", "the step, ms", "ratio"],
        partial_steps(),
    )
