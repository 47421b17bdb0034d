"""Denoising with a mixture prior, and drawing from mixtures, beside NumPy."""

import jax
import numpy as np

import jaxem
from benchmarks.timing import seconds, table, warm

rng, key = np.random.default_rng(0), jax.random.key(0)


def numpy_denoise(weights, means, covariances, x, variance):
    """One factorisation and two matrix products for each component."""
    identity = np.eye(x.shape[1], dtype=x.dtype)
    whitening = np.linalg.inv(np.linalg.cholesky(covariances + variance * identity))
    z = (x - means[:, None]) @ whitening.mT
    logits = np.log(weights) + np.log(whitening.diagonal(0, 1, 2)).sum(1) - 0.5 * np.einsum("knd,knd->nk", z, z)
    q = np.exp(logits - logits.max(1, keepdims=True))
    q /= q.sum(1, keepdims=True)
    z *= q.T[..., None]
    return q @ means + (z @ (whitening @ covariances)).sum(0)


def denoising():
    for side, k in (4, 8), (8, 20), (8, 100):
        d = side**2
        roots = rng.normal(size=(k, d, d)) * rng.uniform(0.2, 2, (k, 1, 1)) / np.arange(1, d + 1)
        values = np.full(k, 1 / k), rng.normal(0, 0.1, (k, d)), roots @ roots.mT + 0.01 * np.eye(d)
        model, x = jaxem.Mixture(jaxem.NoisyGaussian(), k), rng.normal(size=(1000, d))
        params = model.params(weights=values[0], components={"mean": values[1], "covariance": values[2]})
        single = [np.float32(array) for array in (*values, x, 0.25)]

        def ours(model=model, params=params, x=single[3]):
            return jaxem.latent_mean(model, params, (x, 0.25))

        first, time = seconds(ours), warm(ours, 20)
        np.testing.assert_allclose(ours(), numpy_denoise(*values, x, 0.25), atol=5e-3)
        peers = [warm(lambda args=args: numpy_denoise(*args), 8) for args in ((*values, x, 0.25), single)]
        yield f"{side} × {side}", k, first, *(1e3 * t for t in (time, *peers)), *(peer / time for peer in peers)


N, WEIGHTS = 250_000, np.array([0.2, 0.3, 0.5])
MIXED = np.array([0.7, 4.0, 30.0])[:, None] * [0.5, 1, 2, 4]
SHARES = MIXED / 150
SAMPLERS = [
    ("Gamma", jaxem.Gamma(), {"shape": MIXED, "rate": SHARES}, None, lambda z: rng.gamma(MIXED[z], (1 / SHARES)[z])),
    ("Beta", jaxem.Beta(), {"alpha": MIXED, "beta": MIXED[::-1]}, None, lambda z: rng.beta(MIXED[z], MIXED[::-1][z])),
    ("Poisson, rates under 1", jaxem.Poisson(), {"rate": SHARES}, None, lambda z: rng.poisson(SHARES[z])),
    ("Poisson, mixed rates", jaxem.Poisson(), {"rate": MIXED}, None, lambda z: rng.poisson(MIXED[z])),
    ("Poisson, large rates", jaxem.Poisson(), {"rate": 1e3 * MIXED}, None, lambda z: rng.poisson((1e3 * MIXED)[z])),
    (
        "NegativeBinomial",
        jaxem.NegativeBinomial(),
        {"mean": MIXED, "dispersion": 0 * MIXED + 0.5},
        None,
        lambda z: rng.negative_binomial(2, (2 / (2 + MIXED))[z]),
    ),
    ("Binomial", jaxem.Binomial(), {"probs": SHARES}, 100, lambda z: rng.binomial(100, SHARES[z])),
    (
        "Multinomial",
        jaxem.Multinomial(),
        {"probs": (probs := rng.dirichlet(np.ones(4), 3))},
        100,
        lambda z: rng.multinomial(100, probs[z]),
    ),
]


def sampling():
    for name, family, values, given, numpy_draw in SAMPLERS:
        model = jaxem.Mixture(family, 3)
        params = model.params(weights=WEIGHTS, components=values)

        def ours(model=model, params=params, given=given):
            return jaxem.sample(model, params, N, key=key, given=given)

        first, time = seconds(ours), warm(ours)
        peer = warm(lambda draw=numpy_draw: draw(rng.choice(3, N, p=WEIGHTS)))
        yield name, first, 1e3 * time, 1e3 * peer, time / peer


if __name__ == "__main__":
    table(
        "Denoising 1,000 patches",
        ["Patch", "k", "First call, s", "jaxem, ms", "NumPy, ms", "NumPy in float32, ms", "Lead", "Lead in float32"],
        denoising(),
    )
    table(
        f"Drawing {N:,} rows of 4 columns from 3 components",
        ["Family", "First call, s", "jaxem, ms", "NumPy, ms", "jaxem / NumPy"],
        sampling(),
    )
