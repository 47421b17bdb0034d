"""Every public function, family and algorithm, held against one fused pass over the same data.

Name a part to run just that: `functions` or `algorithms`; or `families` or `grid`, and then any of the families' names.
"""

import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxem
from benchmarks.timing import per_iteration, seconds, table, warm

D, K, KEY = 6, 5, jax.random.key(0)
ADAM = optax.adam(0.05)
FUNCTIONS = {  # of the model, its parameters, the data and q
    "e_step": lambda m, p, x, q: jaxem.e_step(m, p, x),
    "m_step": jaxem.m_step,
    "free_energy": jaxem.free_energy,
    "kl_gap": jaxem.kl_gap,
    "statistics": lambda m, p, x, q: jaxem.statistics(m, p, x),
    "partial_m_step": lambda m, p, x, q: jaxem.partial_m_step(m, p, x, q, ADAM, ADAM.init(p)),
    "log_prob": lambda m, p, x, q: jaxem.log_prob(m, p, x),
    "predict": lambda m, p, x, q: jaxem.predict(m, p, x),
    "sample": lambda m, p, x, q: jaxem.sample(m, p, len(q), key=KEY, given=m.family.given(x)),
    "init": lambda m, p, x, q: jaxem.init(m, x, key=KEY),
    "icl": lambda m, p, x, q: jaxem.icl(m, p, x),
    "standard_errors": lambda m, p, x, q: jaxem.standard_errors(m, p, x),
    "impute": lambda m, p, x, q: jaxem.impute(m, p, x),
    "align": lambda m, p, x, q: jaxem.align(m, p, p),
    "condition": lambda m, p, x, q: jaxem.condition(m, p, x[0, :2], (0, 1))[1],
}
ALGORITHMS = [
    jaxem.EM(), jaxem.Squarem(), jaxem.QuasiNewton(), jaxem.Gradient(ADAM), jaxem.Incremental(8), jaxem.Sparse(1),
    jaxem.Online(1000), jaxem.Hard(), jaxem.Stochastic(), jaxem.Annealed(),
]  # fmt: skip


def datasets(n):
    """`{name: (family, observations)}`, all from K groups."""
    rng = np.random.default_rng(0)
    level = rng.uniform(0.1, 0.9, (K, D))[rng.integers(K, size=n)]
    normal, covariates = rng.normal(8 * level), rng.normal(size=(n, D))
    line, positive = np.sum((6 * level - 3) * covariates, 1), rng.gamma(20 * level)
    cases = {
        "Gaussian": (jaxem.Gaussian(), normal),
        "Gaussian, far apart": (jaxem.Gaussian(), rng.normal(800 * level)),
        "Gaussian, VEV": (jaxem.Gaussian("VEV"), normal),
        "Gaussian, missing": (jaxem.Gaussian(missing=True), np.where(rng.random((n, D)) < 0.1, np.nan, normal)),
        "NoisyGaussian": (jaxem.NoisyGaussian(), (normal, level / 4)),
        "FactorAnalyzer": (jaxem.FactorAnalyzer(2), normal + covariates[:, :2] @ rng.normal(size=(2, D))),
        "StudentT": (jaxem.StudentT(), 8 * level + covariates / np.sqrt(rng.chisquare(5, (n, 1)) / 5)),
        "Poisson": (jaxem.Poisson(), rng.poisson(20 * level)),
        "Gamma": (jaxem.Gamma(), positive),
        "LogNormal": (jaxem.LogNormal(), np.exp(normal / 4)),
        "Beta": (jaxem.Beta(), rng.beta(2 + 20 * level, 22 - 20 * level)),
        "NegativeBinomial": (jaxem.NegativeBinomial(), rng.poisson(3 * positive)),
        "VonMisesFisher": (jaxem.VonMisesFisher(), (normal - 4) / np.linalg.norm(normal - 4, axis=1, keepdims=True)),
        "Binomial": (jaxem.Binomial(), (rng.binomial(20, level), np.full((n, D), 20))),
        "Multinomial": (jaxem.Multinomial(), rng.poisson(20 * level)),
        "Categorical": (jaxem.Categorical(9), rng.binomial(8, level)),
        "LinearRegression": (jaxem.LinearRegression(), (covariates, rng.normal(line, 0.3))),
        "PoissonRegression": (jaxem.PoissonRegression(), (covariates, rng.poisson(np.exp(2 + line / 6)))),
    }
    return {name: (family, jax.tree.map(np.float32, x)) for name, (family, x) in cases.items()}


def problem(family, x):
    """The arguments of `FUNCTIONS`, and the seconds of a fused pass."""
    model, x = jaxem.Mixture(family, K), jax.device_put(x)
    params = jaxem.init(model, x, key=KEY)
    return (model, params, x, jaxem.e_step(model, params, x)), per_iteration(partial(steps, model, params, x), 0.1)


def steps(model, params, x, count, algorithm=ALGORITHMS[0]):
    return jaxem.fit(model, x, key=KEY, init=params, algorithm=algorithm, tol=0, max_steps=count)


def cold(function):
    jax.clear_caches()
    return seconds(function)


def four_times(x):
    return jax.tree.map(lambda leaf: jnp.stack([leaf] * 4), x)


def chosen(n):
    return {name: case for name, case in datasets(n).items() if name in sys.argv[2:] or not sys.argv[2:]}


def functions():
    (small, _), (middle, pace), (large, _) = (problem(*datasets(n)["Gaussian"]) for n in (310, 31_000, 310_000))

    def measure(name, function):
        first = cold(lambda: function(*middle))
        plain = [1e3 * warm(lambda: function(*arguments)) for arguments in (small, middle, large)]  # noqa: B023
        jitted, mapped = jax.jit(function), jax.jit(jax.vmap(function, (None, None, 0, None)))
        four = four_times(middle[2])
        inside = warm(lambda: jitted(*middle)), warm(lambda: mapped(*middle[:2], four, middle[3])) / 4
        return name, first, *plain, *(1e3 * time for time in inside), plain[1] / 1e3 / pace

    header = ["function", "cold, s", "310 rows", "31,000", "310,000", "jit", "vmap", "passes"]
    table(f"Full Gaussians, d = {D}, k = {K}, ms", header, (measure(*item) for item in FUNCTIONS.items()))


def families():
    def measure(name, family, x):
        (model, params, x, _), pace = problem(family, x)
        mapped, four = jax.jit(jax.vmap(steps, (None, None, 0, None))), four_times(x)
        tenfold = jax.tree.map(lambda leaf: jnp.concatenate([leaf] * 10), x)
        runs = partial(mapped, model, params, four), partial(steps, model, params, tenfold)
        others = [per_iteration(run, 0.1) / times for run, times in zip(runs, (4, 10), strict=True)]
        fit = partial(jaxem.fit, model, x, key=KEY)
        return name, *(1e3 * time for time in (pace, *others)), cold(fit), seconds(fit)

    header = ["family", "iteration, ms", "under vmap", "at ten times the rows", "default fit, cold, s", "warm"]
    table(f"61,000 × {D}, k = {K}", header, (measure(name, *case) for name, case in chosen(61_000).items()))


def grid():
    names = ["e_step", "m_step", "free_energy", "log_prob", "sample", "init", "standard_errors"]

    def measure(name, family, x):
        model, x = jaxem.Mixture(family, K), jax.device_put(x)
        params = jaxem.init(model, x, key=KEY)
        arguments = model, params, x, jaxem.e_step(model, params, x)
        return name, *(1e3 * warm(partial(FUNCTIONS[function], *arguments), 2) for function in names)

    rows = (measure(name, *case) for name, case in chosen(61_000).items())
    table(f"Each family's functions on 61,000 × {D}, k = {K}, ms", ["family", *names], rows)


def algorithms():
    (model, params, x, _), pace = problem(*datasets(61_000)["Gaussian"])

    def measure(algorithm):
        run = partial(steps, model, params, x, algorithm=algorithm)
        mapped = jax.jit(jax.vmap(partial(steps, algorithm=algorithm), (None, None, 0, None)))
        first, step = cold(lambda: run(1)), per_iteration(run, 0.1)
        each = per_iteration(partial(mapped, model, params, four_times(x)), 0.1) / 4
        return type(algorithm).__name__, first, 1e3 * step, 1e3 * each, step / pace

    header = ["algorithm", "cold, s", "ms", "under vmap", "passes"]
    table(f"A step on 61,000 × {D}, k = {K}", header, map(measure, ALGORITHMS))


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxem.FitWarning)
    for part in (functions, families, grid, algorithms):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
