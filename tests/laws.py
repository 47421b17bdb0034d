"""The laws that every family obeys, as checks on a `Case`. A test file needs only:

    @pytest.mark.parametrize("law", LAWS, ids=name)
    @pytest.mark.parametrize("case", CASES, ids=name)
    def test_law(case, law, x64):
        law(case)

The laws of one case share their shapes, and so their compilations.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import jaxem
from jaxem.numerics.pytree import cast

WEIGHTS = np.array([0.4, 0.6])
N = 2000


@dataclasses.dataclass(eq=False)
class Case:
    """Two components of a family, far enough apart to be recovered from `N` rows.

    Attributes:
        values: The components' true values.
        log_density: From one component's values and all rows to (n,) log densities, by SciPy.
        num_params: Free parameters of the two components.
        given: From a NumPy generator and n to what `sample` must be given.
        tolerance: Relative and absolute, on the recovered values.
        m_steps: How many M-steps with one q reach its maximum; more than 1 if the family has hidden variables.
        hide: From rows to the same rows with some cells NaN; None if the law of missing cells does not apply.
        hidden_log_density: As `log_density`, for rows with NaN. By default `log_density` itself.
    """

    name: str
    family: jaxem.Family
    values: dict
    log_density: Callable
    num_params: int
    given: Callable | None = None
    tolerance: float = 0.2
    m_steps: int = 1
    hide: Callable | None = None
    hidden_log_density: Callable | None = None

    @functools.cached_property
    def model(self):
        return jaxem.Mixture(self.family, 2)

    @functools.cached_property
    def params(self):
        return self.model.params(weights=WEIGHTS, components=self.values)

    @functools.cached_property
    def x(self):
        given = self.given and self.given(np.random.default_rng(0), N)
        return jax.tree.map(np.asarray, jaxem.sample(self.model, self.params, N, key=jax.random.key(0), given=given)[0])

    @property
    def data(self):
        return jaxem.Data(self.x, np.ones(N))

    def logits(self, log_density, x):
        """(n, 2) log p(x, z) at the true values, without jaxem."""
        values = jax.tree.map(np.asarray, self.values, is_leaf=lambda value: isinstance(value, list))
        parts = [log_density(jax.tree.map(lambda value, j=j: value[j], values), x) for j in range(2)]
        return np.log(WEIGHTS) + np.stack(parts, 1)

    @functools.cached_property
    def q(self):
        """Responsibilities that are not the posterior."""
        return 0.1 + 0.8 * softmax(self.logits(self.log_density, self.x), 1)

    def m_step(self, params, data, q, model=None):
        for _ in range(self.m_steps):
            params = jaxem.m_step(model or self.model, params, data, q)
        return params

    @functools.cached_property
    def stepped(self):
        return self.m_step(self.params, self.data, self.q)


def name(item):
    return item.name if isinstance(item, Case) else item.__name__


def hide_cells(x):
    """A fifth of the cells of an array made NaN."""
    return np.where(np.random.default_rng(1).random(x.shape) < 0.2, np.nan, x)


def assert_close(actual, expected, tolerance):
    jax.tree.map(functools.partial(assert_allclose, rtol=tolerance, atol=tolerance), actual, expected)


def assert_stationary(model, params, data, q):
    slopes = _standard_slopes(model, params, data, q)
    assert_close(slopes, jax.tree.map(np.zeros_like, slopes), 1e-6)


@jax.jit
def _standard_slopes(model, params, data, q):
    """Derivatives of F along the family's own units."""

    def energy(step):
        change = model.family.unstandardize(params.components, step)
        moved = params.replace(components=jax.tree.map(jnp.add, params.components, change))
        return jaxem.free_energy(model, moved, data, q)

    return jax.grad(energy)(jax.tree.map(jnp.zeros_like, params.components))


def the_density_is_scipys(case):
    expected = logsumexp(case.logits(case.log_density, case.x), 1)
    assert_allclose(jaxem.log_prob(case.model, case.params, case.data), expected, rtol=1e-9, atol=1e-9)


def the_m_step_is_stationary(case):
    assert_stationary(case.model, case.stepped, case.data, case.q)


def em_is_monotone_and_recovers_the_values(case):
    params, totals = case.stepped, []
    for _ in range(60):
        stats = jaxem.statistics(case.model, params, case.data)
        totals.append(stats.log_likelihood + _log_prior(case.model, params))
        params = jaxem.m_step(case.model, params, case.data, jaxem.e_step(case.model, params, case.data))
    assert np.diff(totals).min() > -1e-8
    assert totals[-1] > totals[0]
    assert_close(jaxem.values(case.model, params), jaxem.values(case.model, case.params), case.tolerance)


_log_prior = jax.jit(lambda model, params: model.log_prior(params))


def weights_equal_repetition(case):
    weights = np.tile([0.0, 1.0, 3.0, 0.0], N // 4)
    index = np.repeat(np.arange(N), weights.astype(int))
    spoiled = jax.tree.map(
        lambda leaf: np.where((weights > 0).reshape(-1, *[1] * (leaf.ndim - 1)), leaf, np.nan), case.x
    )
    repeated = jaxem.Data(jax.tree.map(lambda leaf: leaf[index], case.x), np.ones(N))
    first = case.m_step(case.params, jaxem.Data(spoiled, weights), case.q)
    second = case.m_step(case.params, repeated, case.q[index])
    assert_close(jaxem.values(case.model, first), jaxem.values(case.model, second), 1e-7)


def values_round_trip_and_are_counted(case):
    assert jaxem.num_params(case.model, case.params) == case.num_params + 1
    again = case.model.params(**case.model.values(case.stepped, stored=True))
    assert_close(jaxem.values(case.model, again), jaxem.values(case.model, case.stepped), 1e-9)


def float32_under_jit_and_vmap_agrees(case):
    def step(params, data):
        if not case.model.exact:
            return jaxem.log_prob(case.model, params, data)
        return jaxem.values(case.model, jaxem.maximize(case.model, params, jaxem.statistics(case.model, params, data)))

    both = jax.tree.map(lambda *leaves: np.stack(leaves).astype(np.float32), case.params, case.stepped)
    results = jax.jit(jax.vmap(step, (0, None)))(both, jax.tree.map(lambda leaf: leaf.astype(np.float32), case.data))
    assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {np.dtype(np.float32)}
    for lane, params in enumerate([case.params, case.stepped]):
        assert_close(
            jax.tree.map(lambda leaf, lane=lane: np.asarray(leaf)[lane], results), step(params, case.data), 5e-4
        )


def the_fast_kernel_agrees_with_the_careful_one(case):
    @jax.jit
    def run(family, params, x, q):
        tile = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), family.observe(x, q.dtype))
        offer = family.fast_kernel(params, jnp.log(WEIGHTS), False)
        if offer is None:
            return None

        def outcome(kernel, base):
            view = kernel.view(tile)
            estimate = family.maximize(params, kernel.statistics(kernel.sums(view, q.T)))
            return kernel.log_prob(view) + (0 if base is None else base), family.values(estimate.params)

        return offer[1], outcome(offer[0], family.log_base(tile)), outcome(family.kernel(params), None)

    if (result := run(case.family, cast(case.params.components, float), case.x, case.q)) is None:
        pytest.skip("the family has one kernel")
    assert result[0]
    assert_close(result[1], result[2], 1e-8)


def missing_cells_are_integrated_out(case):
    if case.hide is None:
        pytest.skip("the case hides no cells")
    model = jaxem.Mixture(dataclasses.replace(case.family, missing=True), 2)
    data = jaxem.Data(case.hide(case.x), np.ones(N))
    expected = logsumexp(case.logits(case.hidden_log_density or case.log_density, data.x), 1)
    assert_allclose(jaxem.log_prob(model, case.params, data), expected, rtol=1e-9, atol=1e-9)
    params = case.params
    for _ in range(40):
        params = case.m_step(params, data, case.q, model)
    assert_stationary(model, params, data, case.q)


LAWS: list[Any] = [
    the_density_is_scipys,
    the_m_step_is_stationary,
    em_is_monotone_and_recovers_the_values,
    weights_equal_repetition,
    values_round_trip_and_are_counted,
    float32_under_jit_and_vmap_agrees,
    the_fast_kernel_agrees_with_the_careful_one,
    missing_cells_are_integrated_out,
]
