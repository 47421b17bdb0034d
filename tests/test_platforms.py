"""Every model and algorithm lowers for GPUs and TPUs, on sharded rows, with full products and no call to the host."""

import inspect
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AbstractMesh, AxisType

import jaxem
from jaxem import Data, Gaussian, Mixture

pytestmark = pytest.mark.usefixtures("accelerator")

ROWS = jax.NamedSharding(AbstractMesh((2,), ("rows",), (AxisType.Explicit,)), jax.P("rows"))


def rows(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct((40_000, *shape), dtype, sharding=ROWS)


X, PAIR = rows(3), (rows(3), rows())
FAMILIES = [
    (Gaussian("VEV"), X),
    (Gaussian(missing=True), X),
    (jaxem.NoisyGaussian(), (X, X)),
    (jaxem.FactorAnalyzer(1), X),
    (jaxem.StudentT(), X),
    (jaxem.Binomial(), (X, X)),
    (jaxem.LinearRegression(), PAIR),
    (jaxem.PoissonRegression(), PAIR),
    (jaxem.LogisticRegression(), PAIR),
    (jaxem.CustomFamily(lambda theta, row: -jnp.sum(jnp.cosh(row - theta)), lambda key, x: x[0]), X),
]
COLUMNS = {  # these share one program
    type(family).__name__: family
    for family in [
        jaxem.Poisson(),
        jaxem.Exponential(),
        jaxem.Gamma(),
        jaxem.ZeroInflated(jaxem.Poisson()),
        jaxem.LogNormal(),
        jaxem.Beta(),
        jaxem.NegativeBinomial(),
        jaxem.VonMisesFisher(),
        jaxem.Uniform(0.0, 1.0),
        jaxem.Bernoulli(),
        jaxem.Multinomial(),
        jaxem.Categorical(3),
    ]
}
SIMPLE = Mixture(jaxem.Exponential(), 2)
GATE = jaxem.CustomGate(lambda theta, row: theta @ row, lambda key, inputs: jnp.zeros((2, 3)))
MODELS = {
    **{type(family).__name__ + "-missing" * family.missing: (Mixture(family, 2), x) for family, x in FAMILIES},
    "Product": (Mixture(jaxem.Product(COLUMNS), 2), dict.fromkeys(COLUMNS, X)),
    "unlike": (Mixture([jaxem.Exponential(), jaxem.LogNormal()]), X),
    "background": (Mixture(jaxem.Exponential(), 2, background=jaxem.Uniform(0.0, 9.0)), X),
    "LinearGate": (Mixture(jaxem.Exponential(), 2, gate=jaxem.LinearGate()), Data(X, gate=X)),
    "GroupGate": (Mixture(jaxem.Exponential(), 2, gate=jaxem.GroupGate(3)), Data(X, gate=rows(dtype=jnp.int32))),
    "CustomGate": (Mixture(jaxem.Exponential(), 2, gate=GATE), Data(X, gate=X)),
    "HMM": (jaxem.HMM(Gaussian("diag"), 2), Data(rows(20, 1), rows(), lengths=rows(dtype=jnp.int32))),
    "Autoregression": (jaxem.HMM(jaxem.Autoregression(1), 2), Data(rows(20, 1), rows())),
}
ALGORITHMS = [
    jaxem.EM(),
    jaxem.Squarem(),
    jaxem.QuasiNewton(),
    jaxem.Gradient(optax.adam(0.1)),
    jaxem.Incremental(4),
    jaxem.Online(100),
    jaxem.Hard(),
    jaxem.Stochastic(),
    jaxem.Annealed(),
    jaxem.Sparse(1),
]


def assert_lowers(function, *args):
    text = jax.export.export(jax.jit(function), platforms=["cuda", "tpu"])(*args).mlir_module()
    assert "stablehlo.while" in text and "callback" not in " ".join(re.findall(r"custom_call @\w+", text))
    assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)


def assert_fit_lowers(model, data, algorithm):
    def start(data):
        return model.blank(model.prepare(data, jnp.float32), jax.random.key(0))

    def fit(params, data):
        return jaxem.fit(model, data, init=params, algorithm=algorithm, key=jax.random.key(0))

    data = data if isinstance(data, Data) else Data(data)
    whole = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((8, *leaf.shape[1:]), leaf.dtype), data)
    assert_lowers(fit, jax.eval_shape(start, whole), data)


@pytest.mark.parametrize("name", MODELS)
def test_models(name):
    assert_fit_lowers(*MODELS[name], jaxem.EM())


@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=lambda algorithm: type(algorithm).__name__)
def test_algorithms(algorithm):
    assert_fit_lowers(SIMPLE, X, algorithm)


def test_the_search_and_its_gradient(key):
    loss = jax.value_and_grad(lambda x: jaxem.fit(Mixture(Gaussian(), 2), x, key=key).params.weights[0])
    assert_lowers(loss, jax.ShapeDtypeStruct((100, 5), jnp.float32))


def test_a_state_space_model(key):
    assert_lowers(lambda x: jaxem.fit(jaxem.StateSpace(2), x, key=key, restarts=1), rows(20, 3))


def test_a_custom_model():
    model = jaxem.CustomModel(lambda p, x: p, lambda p, x, q: (x.T @ x)[0] + q / 2, lambda p, x: -jnp.sum((x - p) ** 2))
    assert_lowers(lambda x: jaxem.fit(model, x, init=jnp.zeros(3)), X)


def test_no_public_family_or_algorithm_is_left_out():
    public = [vars(jaxem)[name] for name in jaxem.__all__]
    kinds = {c for c in public if inspect.isclass(c) and issubclass(c, jaxem.Family | jaxem.Algorithm)}
    covered = {type(part) for part in [*ALGORITHMS, *COLUMNS.values(), *(model.family for model, _ in MODELS.values())]}
    assert kinds - covered == {jaxem.Family, jaxem.Algorithm}
