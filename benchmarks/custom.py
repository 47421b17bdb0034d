"""What it costs to write a Gaussian as a `CustomFamily`, in time and in memory."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxem
from benchmarks.timing import table, warm

D, K = 4, 4
SIZES = (20_000, 200_000)


def log_prob(theta, row):
    return jax.scipy.stats.norm.logpdf(row, theta["mean"], jnp.exp(theta["log_scale"])).sum()


def init(key, x):
    return {"mean": jax.random.choice(key, x), "log_scale": jnp.log(x.std(0))}


def measure(name, family, values, x):
    model = jaxem.Mixture(family, K)
    start = model.params(weights=np.full(K, 1 / K), components=values)
    fit = jax.jit(lambda x, tol, steps: jaxem.fit(model, x, init=start, tol=tol, max_steps=steps))
    fit = fit.lower(x, 0.0, 0).compile()
    tol = 0.003 / len(x)  # the default
    result = fit(x, tol, 1000)
    seconds = warm(lambda: fit(x, tol, 1000), repeats=1)
    megabytes = fit.memory_analysis().temp_size_in_bytes / 1e6
    steps = int(result.num_passes)
    mean = f"{float(result.log_likelihood) / len(x):.5f}"
    return f"{len(x):,}", name, 1e3 * seconds, steps, 1e3 * seconds / steps, mean, megabytes, x.nbytes / 1e6


def rows():
    rng = np.random.default_rng(0)
    centres = 2 * rng.normal(size=(K, D))
    means = centres + rng.normal(size=(K, D))
    custom = jaxem.CustomFamily(log_prob, init)
    for n in SIZES:
        x = jnp.asarray(centres[rng.integers(K, size=n)] + rng.normal(size=(n, D)), jnp.float32)
        yield measure('Gaussian("diag")', jaxem.Gaussian("diag"), {"mean": means, "covariance": np.eye(D)}, x)
        yield measure("CustomFamily", custom, {"mean": means, "log_scale": np.zeros((K, D))}, x)


if __name__ == "__main__":
    table(
        f"A diagonal Gaussian as a CustomFamily: one start to convergence, d = {D}, k = {K}, float32",
        ["rows", "family", "fit, ms", "EM steps", "ms a step", "mean log-likelihood", "scratch, MB", "data, MB"],
        rows(),
    )
