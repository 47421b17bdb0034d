"""Fit Old Faithful, print the result and plot it to faithful.png."""

from pathlib import Path

import jax
import numpy as np

import jaxem

x = np.loadtxt(Path(__file__).parents[1] / "tests/datasets/faithful.csv", delimiter=",", skiprows=1)
model = jaxem.Mixture(jaxem.Gaussian(), 2)
result = jaxem.fit(model, x, key=jax.random.key(0))
print(f"converged: {result.converged}, log-likelihood: {result.log_likelihood:.2f}")
for weight, (duration, wait) in zip(result.params.weights, result.params.components.mean, strict=True):
    print(f"{weight:.0%} of eruptions last about {duration:.1f} minutes, with a wait of {wait:.0f}")

ax = jaxem.plot.ellipses(model, result.params, x)
ax.set(title="Old Faithful", xlabel="eruption (minutes)", ylabel="wait (minutes)")
ax.figure.savefig("faithful.png", dpi=90, bbox_inches="tight")
print("wrote faithful.png")
