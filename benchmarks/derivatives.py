"""The cost of a gradient through a converged fit. No peer has one."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxem
from benchmarks.timing import table, warm

CASES = [(2_000, 2, 3, "full", 1.5), (100_000, 8, 8, "diag", 1.0)]  # rows, columns, k, covariance, spread of centres


def costs():
    for n, d, k, structure, spread in CASES:
        rng, model = np.random.default_rng(0), jaxem.Mixture(jaxem.Gaussian(structure), k)
        centres = spread * rng.normal(size=(k, d))
        x = jnp.asarray(centres[rng.integers(k, size=n)] + rng.normal(size=(n, d)), jnp.float32)
        components = {"mean": centres + 0.5 * rng.normal(size=(k, d)), "covariance": np.eye(d)}
        start = model.params(weights=np.full(k, 1 / k), components=components)

        def loss(x, tol, model=model, start=start):
            result = jaxem.fit(model, x, init=start, tol=tol)
            return result.params.components.mean[0, 0], result.num_passes

        tol = 0.003 / n
        plain = jax.jit(loss).lower(x, tol).compile()
        both = jax.jit(jax.value_and_grad(loss, has_aux=True)).lower(x, tol).compile()
        fit, gradient = (warm(lambda f=f, x=x, tol=tol: f(x, tol)) for f in (plain, both))
        (_, passes), slope = both(x, tol)
        # The tolerance is traced, so this one program and its buffers serve any number of steps.
        memory = [f.memory_analysis().temp_size_in_bytes / 1e6 for f in (plain, both)]
        error = abs(np.asarray(slope, float)[:, 0].sum() - 1)
        name = f"{n:,} × {d}, {k} {structure}"
        yield name, int(passes), 1e3 * fit, 1e3 * gradient, gradient / fit, *memory, error


if __name__ == "__main__":
    table(
        "A fit from a given start, and the same fit with the gradient of a mean with respect to all the data",
        [
            "Problem",
            "Passes",
            "Fit, ms",
            "With gradient, ms",
            "Ratio (target ≤ 3)",
            "Fit, MB",
            "With gradient, MB, for any steps",
            "Error in d mean / d shift",
        ],
        costs(),
    )
