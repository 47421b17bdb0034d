import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxem
from jaxem.numerics.krylov import linear_solve

MODEL = jaxem.Mixture(jaxem.Gaussian(), 2)


def start_at(scale=1.0):
    components = {"mean": scale * np.array([[0.0, 0], [2, 2]]), "covariance": scale**2 * np.eye(2)}
    return MODEL.params(weights=[0.5, 0.5], components=components)


def summary(result):
    params = result.params
    return params.components.mean[0, 0] + params.components.covariance[1, 0, 1] + params.weights[0]


def difference(function, point, direction, step=1e-4):
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


def test_data_and_weights_match_finite_differences_in_both_modes(overlapping, rng, x64):
    def outputs(table):
        result = jaxem.fit(MODEL, jaxem.Data(table[:, :2], table[:, 2]), init=start_at(), tol=1e-20)
        return jnp.stack([summary(result), result.log_likelihood / 100])

    table = np.c_[overlapping, rng.uniform(0.5, 2, 600)]
    directions = rng.normal(size=(2, 600, 3)) * np.array([[1, 1, 0], [0, 0, 1]])[:, None]
    expected = np.array([difference(outputs, table, direction) for direction in directions])
    assert_allclose(np.einsum("onc,dnc->do", jax.jacrev(outputs)(table), directions), expected, rtol=1e-4)
    assert_allclose(jax.jvp(outputs, (table,), (directions[0],))[1], expected[0], rtol=1e-4)


@jax.jit
@jax.grad
def gradient_of_mean(data, start, max_steps=1000):
    return jaxem.fit(MODEL, data, init=start, max_steps=max_steps).params.components.mean[0, 0]


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1, 0), (1, 300), (1e6, 0)])
def test_float32_gradients_obey_the_symmetries_at_any_scale(overlapping, scale, offset):
    x, start = np.float32(scale * overlapping + offset), start_at(scale)
    start = start.replace(components=start.components.replace(mean=start.components.mean + offset))
    weights = np.float32(np.arange(600) >= 5)
    x[:5] = np.nan
    gradient = gradient_of_mean(jaxem.Data(x, weights), start, 1000)
    assert_allclose(gradient.x.sum(0), [1, 0], atol=2e-3)  # a shift moves the mean with it
    assert abs(gradient.weights.sum()) < 0.01 * np.abs(gradient.weights).sum()  # only relative weights matter
    assert not np.any(gradient.x[:5]) and not np.any(gradient.weights[:5])


def test_a_run_that_has_not_converged_gives_nan_unless_it_is_masked(overlapping):
    def loss(shift, max_steps, masked):
        result = jaxem.fit(MODEL, overlapping + shift, init=start_at(), max_steps=max_steps)
        return jnp.where(masked, 0, result.params.components.mean[0, 0])

    steps, masked = jnp.array([1, 1, 100]), jnp.array([False, True, False])
    assert_allclose(jax.vmap(jax.grad(loss))(jnp.zeros(3), steps, masked), [np.nan, 0, 1], atol=1e-3)


def test_the_memory_of_a_gradient_does_not_grow_with_the_steps(overlapping):
    def shapes(max_steps):
        def loss(x):
            return summary(jaxem.fit(MODEL, x, init=start_at(), max_steps=max_steps))

        return [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(lambda x: jax.vjp(loss, x)[1], overlapping))]

    assert shapes(10) == shapes(10_000)


def test_unrolled_matches_finite_differences_of_the_steps_taken(overlapping, rng, key, x64):
    def loss(x, derivative="unrolled", **options):
        return summary(jaxem.fit(MODEL, x, key=key, restarts=2, tol=0, max_steps=4, derivative=derivative, **options))

    direction = rng.normal(size=overlapping.shape)
    value, gradient = jax.value_and_grad(loss)(overlapping)
    plain = lambda x: loss(x, "implicit", algorithm=jaxem.EM())  # noqa: E731
    assert_allclose(value, plain(overlapping), rtol=1e-10)
    assert_allclose(np.vdot(gradient, direction), difference(plain, overlapping, direction, 1e-6), rtol=1e-5)


def test_a_prior_matches_finite_differences(overlapping, x64):
    def outputs(strengths):
        family = jaxem.Gaussian(prior=jaxem.priors.NormalInverseWishart(1.0, strengths[0], 4.0, 1.0))
        model = jaxem.Mixture(family, 2, prior=jaxem.priors.Dirichlet(strengths[1]))
        result = jaxem.fit(model, overlapping, init=start_at(), tol=1e-20)
        return jnp.stack([summary(result), result.log_likelihood])

    point, direction = np.array([20.0, 30.0]), np.array([1.0, -2.0])
    assert_allclose(jax.jvp(outputs, (point,), (direction,))[1], difference(outputs, point, direction, 0.01), rtol=1e-4)


def test_a_custom_model_in_its_own_units_and_what_it_closes_over(rng):
    scale = 1e4
    x = np.float32(scale * (rng.normal(size=40) + 1))

    def estimates(pull):
        """A normal sample with 400 more rows wholly hidden, and a prior that pulls the mean to 0."""

        def m_step(params, x, q):
            mean = (x.sum() + 400 * q[0]) / (440 + pull)
            return mean, (jnp.sum((x - mean) ** 2) + 400 * (q[1] + (q[0] - mean) ** 2) + pull * mean**2) / 440

        def log_likelihood(params, x):
            return -20 * jnp.log(params[1]) - (jnp.sum((x - params[0]) ** 2) + pull * params[0] ** 2) / (2 * params[1])

        model = jaxem.CustomModel(lambda params, x: params, m_step, log_likelihood)
        mean, variance = jaxem.fit(model, x, init=(0.0, scale**2), tol=1e-7).params
        return jnp.stack([mean / scale, variance / scale**2])

    mean = x.sum() / scale / 45
    assert_allclose(jax.jacfwd(estimates)(5.0), [-mean / 45, mean**2 / 40], rtol=5e-3)


def test_an_iterative_family_is_differentiated_through_its_score(rng):
    def gumbel(theta, row):
        z = (row[0] - theta["place"]) * jnp.exp(-theta["log_scale"])
        return -z - jnp.exp(-z) - theta["log_scale"]

    model = jaxem.Mixture(jaxem.CustomFamily(gumbel, lambda key, x: {"place": x.mean(), "log_scale": x.std()}), 2)
    x = np.float32(1000 * np.r_[rng.gumbel(0, 1, 200), rng.gumbel(5, 1, 200)])
    start = model.params(weights=[0.5, 0.5], components={"place": [0.0, 5000], "log_scale": [7.0, 7]})
    gradient = jax.grad(lambda x: jaxem.fit(model, x, init=start).params.components["place"][1])(x)
    assert_allclose(gradient.sum(), 1, atol=0.01)


def test_hard_em_gives_each_mean_to_its_own_rows(blobs):
    x, start = blobs[:400], start_at()
    start = start.replace(components=start.components.replace(mean=jnp.array([[-6.0, 1], [5, 2]])))
    gradient = jax.grad(lambda x: jaxem.fit(MODEL, x, init=start, algorithm=jaxem.Hard()).params.components.mean[0, 0])
    assert_allclose(gradient(x)[:, 0], (np.arange(400) < 200) / 200, atol=1e-6)


def test_the_solver_handles_large_rotating_and_singular_systems(rng):
    solve = jax.jit(lambda a, b: linear_solve(lambda v: a @ v, b, jnp.array(True), None))
    basis, target = np.linalg.qr(rng.normal(size=(100, 100)))[0], rng.normal(size=100)
    slow = basis * np.geomspace(1e-3, 1, 100) @ basis.T
    quarter_turns = np.kron(np.eye(50), [[0, 1], [-1, 0]])  # every residual is orthogonal to its image
    for matrix in (slow, quarter_turns):
        expected = np.linalg.solve(matrix, target)
        assert_allclose(solve(matrix, target), expected, atol=2e-3 * np.abs(expected).max())
    singular = np.diag(np.arange(100) % 2 * 1.0)
    assert_allclose(singular @ solve(singular, singular @ target), singular @ target, atol=1e-5)
    assert np.isnan(solve(singular, target)).all()


def test_options_that_cannot_be_differentiated_are_refused(overlapping):
    with pytest.raises(ValueError, match="derivative must be"):
        jaxem.fit(MODEL, overlapping, init=start_at(), derivative="exact")
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.jit(lambda n: jaxem.fit(MODEL, overlapping, init=start_at(), derivative="unrolled", max_steps=n))(3)


def test_invalid_data_return_the_start_itself(overlapping):
    overlapping[7] = np.nan
    result = jax.jit(lambda x: jaxem.fit(MODEL, x, init=start_at()))(overlapping)
    assert result.status == jaxem.Status.INVALID_DATA
    jax.tree.map(assert_array_equal, result.params, start_at())


def test_progress_counts_the_steps_and_is_absent_when_off(overlapping, capsys):
    def fit(x, progress):
        return jaxem.fit(MODEL, x, init=start_at(), progress=progress)

    for _ in range(2):  # the second call reuses the compiled code, and needs a new bar
        steps = int(fit(overlapping, True).num_steps)
        jax.effects_barrier()
        assert f"fit: {steps} steps" in capsys.readouterr().err.split("\r")[-1]
    assert "callback" not in str(jax.make_jaxpr(lambda x: fit(x, False))(overlapping))
    batched = str(jax.make_jaxpr(jax.vmap(lambda x: fit(x, True)))(np.stack([overlapping[:100]] * 16)))
    assert batched.count("debug_callback[") == 2
