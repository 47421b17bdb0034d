"""With the settings for a GPU: the answers, the temporaries, and the shape of the program that is lowered for CUDA."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal

import jaxem
from jaxem import Gaussian, Mixture
from jaxem.data import devices
from jaxem.numerics import linalg
from jaxem.numerics.control import compiled, is_mapped

pytestmark = pytest.mark.usefixtures("accelerator")


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def blank(model, x):
    return jax.eval_shape(lambda x: model.blank(model.prepare(jaxem.Data(x), jnp.float32), jax.random.key(0)), x)


def test_the_settings_follow_the_data_and_the_default_device():
    longest, cpu, x = compiled()(lambda x: devices.device().longest_tile + x), jax.devices("cpu")[0], np.int32(0)
    assert longest(x) == devices.ACCELERATOR.longest_tile != devices.CPU.longest_tile
    assert longest(jax.device_put(x, cpu)) == devices.CPU.longest_tile
    for chosen in cpu, "cpu":
        with jax.default_device(chosen):
            assert longest(x) == devices.CPU.longest_tile


def test_vmap_is_detected_also_under_a_derivative():
    seen = []

    def look(mapped, shared):
        seen.append((is_mapped(mapped), is_mapped(shared)))
        return mapped * shared

    jax.eval_shape(jax.vmap(jax.grad(look), (0, None)), floats(3), floats())
    jax.eval_shape(look, floats(3), floats(3))
    assert seen == [(True, False), (False, False)]


def test_scattered_sums_over_millions_of_rows_are_accurate(rng):
    n, q = 4_000_000, np.array([0.3, 0.7])
    codes, groups = np.minimum(rng.geometric(0.7, (n, 1)) - 1, 99), (rng.random(n) < 0.1).astype(np.int32)
    model = Mixture(jaxem.Categorical(100), 2, gate=jaxem.GroupGate(2))
    params = model.params(gate={"weights": [q, q]}, components={"probs": np.full((2, 1, 100), 0.01)})
    stats = jaxem.statistics(model, params, jaxem.Data(codes, gate=groups))
    assert_allclose(stats.components["outcomes"][:, 0], np.outer(q, np.bincount(codes[:, 0], minlength=100)), rtol=2e-4)
    assert_allclose(stats.mixing["groups"], np.outer(np.bincount(groups), q), rtol=2e-4)


def test_batches_of_tiles_see_every_row_once(rng, monkeypatch):
    """Seven tiles in batches that do not divide them, through the library's factorisations."""
    monkeypatch.setattr(devices, "ACCELERATOR", devices.ACCELERATOR._replace(longest_tile=304, batch_of_tiles=20_000))
    means, x = rng.normal(size=(2, 5)), rng.normal(size=(2100, 5)) @ rng.normal(size=(5, 5))
    model, covariance = Mixture(Gaussian(), 2), np.cov(x.T)
    start = model.params(weights=[0.5, 0.5], components={"mean": means, "covariance": covariance})
    logits = np.log(0.5) + np.stack([multivariate_normal.logpdf(x, mean, covariance) for mean in means], 1)

    @jax.jit
    def step(x):
        rows = jaxem.prepare(model, x)
        return model.log_prob(start, rows), model.update(start, rows).params.components.covariance

    log_prob, covariances = step(x)
    assert_allclose(log_prob, logsumexp(logits, 1), rtol=1e-3)
    assert_allclose(covariances, [np.cov(x.T, aweights=q, bias=True) for q in softmax(logits, 1).T], atol=2e-3)


def test_the_librarys_factors_and_their_derivatives_are_those_of_the_loops(rng, x64):
    def factors(root):
        lower, pivots = linalg.ldl(root @ root.mT)
        copied = root.at[:, 2].set(root[:, 1])  # a floor binds
        floored = linalg.ldl(copied @ copied.mT, 1e-6)
        return lower, pivots, floored, linalg.invert_unit_lower(lower), linalg.triangular(root)

    def run(root, change):
        return jax.jit(lambda root, change: jax.jvp(factors, (root,), (change,)))(root, change)

    arguments = rng.normal(size=(2, 3, 5, 7))
    with jax.default_device("cpu"):
        expected = run(*arguments)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-9), run(*arguments), expected)


def usual_path(function, *args):
    """The operations in the program for CUDA, counted along the branches that have the fewest loops."""
    module = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).compiler_ir()
    functions = {op.sym_name.value: op for op in module.body}

    def count(region):
        found = collections.Counter()
        for op in (op for block in region for op in block):
            name = op.operation.name.split(".")[1]
            inner = list(map(count, functions[op.callee.value].regions if name == "call" else op.regions))
            inner = [min(inner, key=lambda ops: (ops["while"], ops.total()))] if name == "case" else inner
            found = sum(inner, found + collections.Counter([name]))
        return found

    return count(functions["main"].body)


@pytest.mark.parametrize("family", [Gaussian(), Gaussian("tied"), Gaussian("diag")], ids=lambda f: f.covariance)
def test_a_step_has_a_few_dozen_kernels_and_no_loop_over_the_columns(family):
    model, x = Mixture(family, 16), floats(100_000, 64)
    rows = jax.eval_shape(lambda x: jaxem.prepare(model, x), x)
    ops = usual_path(model.update, blank(model, x), rows)
    # XLA fuses the other operations into these, or into one kernel before each.
    launches = sum(ops[name] for name in ("dot_general", "custom_call", "triangular_solve", "reduce", "scatter"))
    assert ops["while"] <= 1  # over the batches of tiles
    assert launches <= 72


def test_the_search_among_many_components_holds_little_beside_the_data():
    fit = jax.jit(lambda x: jaxem.fit(Mixture(Gaussian("spherical"), 1024), x, key=jax.random.key(0)))
    x = floats(10**6, 128)
    assert fit.lower(x).compile().memory_analysis().temp_size_in_bytes < 8 * 4 * x.size
