"""Every public function, family and algorithm, held against one fused pass over the same data.

Name a part to run just that: `functions`, `algorithms`, or `families` and then any of their names.
"""

import sys
import warnings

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
    "sample": lambda m, p, x, q: jaxem.sample(m, p, len(x), key=KEY),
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
    pace = per_iteration(lambda n: jaxem.fit(model, x, init=params, algorithm=jaxem.EM(), tol=0, max_steps=n), 0.1)
    return (model, params, x, jaxem.e_step(model, params, x)), pace


def functions():
    (small, _), (middle, pace), (large, _) = (problem(*datasets(n)["Gaussian"]) for n in (310, 31_000, 310_000))

    def measure(name, function):
        jax.clear_caches()
        cold = seconds(lambda: function(*middle))
        plain = [1e3 * warm(lambda: function(*arguments)) for arguments in (small, middle, large)]  # noqa: B023
        jitted, mapped = jax.jit(function), jax.jit(jax.vmap(function, (None, None, 0, None)))
        four = jnp.stack([middle[2]] * 4)
        inside = warm(lambda: jitted(*middle)), warm(lambda: mapped(*middle[:2], four, middle[3])) / 4
        return name, cold, *plain, *(1e3 * time for time in inside), plain[1] / 1e3 / pace

    header = ["function", "cold, s", "310 rows", "31,000", "310,000", "jit", "vmap", "passes"]
    table(f"Full Gaussians, d = {D}, k = {K}, ms", header, (measure(*item) for item in FUNCTIONS.items()))


def families():
    def measure(name, family, x):
        arguments, pace = problem(family, x)
        steps = [warm(lambda: FUNCTIONS[step](*arguments)) for step in ("e_step", "m_step", "init")]  # noqa: B023
        model, _, x, _ = arguments
        fits = [seconds(lambda: jaxem.fit(model, x, key=KEY)) for _ in range(2)]
        return name, 1e3 * pace, *(1e3 * time for time in steps), *fits

    header = ["family", "iteration, ms", "e_step", "m_step", "init", "default fit, cold, s", "warm"]
    cases = {name: case for name, case in datasets(61_000).items() if name in sys.argv[2:] or not sys.argv[2:]}
    table(f"61,000 × {D}, k = {K}", header, (measure(name, *case) for name, case in cases.items()))


def algorithms():
    (model, params, x, _), pace = problem(*datasets(61_000)["Gaussian"])

    def measure(algorithm):
        def run(steps):
            return jaxem.fit(model, x, key=KEY, init=params, algorithm=algorithm, tol=0, max_steps=steps)

        jax.clear_caches()
        cold, step = seconds(lambda: run(1)), per_iteration(run, 0.1)
        return type(algorithm).__name__, cold, 1e3 * step, step / pace

    table(f"A step on 61,000 × {D}, k = {K}", ["algorithm", "cold, s", "ms", "passes"], map(measure, ALGORITHMS))


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxem.FitWarning)
    for part in (functions, families, algorithms):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
