"""Counts or positive numbers with extra zeros."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxem.families.columnwise.base import PROBABILITY, Columnwise, Domain, log_shares
from jaxem.families.columnwise.bernoulli import Bernoulli, BinaryParams
from jaxem.families.columnwise.cells import CellFamily
from jaxem.numerics.checks import Faults, check_names
from jaxem.numerics.pytree import Node, Params, Stats, Tree, epsilon
from jaxem.numerics.special import with_slope
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate, Family, Kernel, Values


class ZeroInflatedParams(Params):
    """Attributes:
    extra: Whether a cell is an extra zero.
    inner: The parameters of the inner family, whose values can be read here too.
    """

    extra: BinaryParams
    inner: Any

    @property
    def value_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("inflation", *self.inner.value_names)

    @property
    def inflation(self) -> Array:
        """(k, d) probability of an extra zero."""
        return self.extra.probs

    @property
    def rest(self) -> Array:
        """(k, d) 1 − `inflation`."""
        return jax.nn.sigmoid(-self.extra.logits)

    def __getattr__(self, name: str) -> Any:
        if name in getattr(vars(self).get("inner"), "value_names", ()):
            return getattr(self.inner, name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")


class _Cells(Node):
    """A tile, split at its zeros.

    Attributes:
        inner: The inner kernel's view of it, with the zeros missing.
        zero, positive: (d, t) ones and zeros. A missing cell is neither.
        trials: For a family with trials, the zero cells as it sees them. None for any other.
    """

    inner: Tree
    zero: Array
    positive: Array
    trials: Tree


class ZeroInflatedKernel(Kernel):
    """The inner kernel takes the positive cells. The zeros of a column are all alike, unless they have trials."""

    family: CellFamily
    params: ZeroInflatedParams
    inner: Kernel

    def view(self, x: Tree) -> _Cells:
        first, *others = jax.tree.leaves(x)
        trials = self.family.split(_hide(x, first != 0))[0] if others else None
        zero, positive = (mask.astype(first.dtype) for mask in (first == 0, first > 0))
        return _Cells(self.inner.view(_without_zeros(x)), zero, positive, trials)

    def _ways_to_zero(self, x: _Cells) -> tuple[Array, Array]:
        """(k, d, t or 1) the log probabilities of an extra zero, and of one from the inner family."""
        extra, rest = (part[..., None] for part in self.params.extra.log_probs)
        return extra, rest + _at_zero(self.family, self.params.inner, x.trials)[0]

    def log_prob(self, x: _Cells) -> Array:
        log_zero = jnp.logaddexp(*self._ways_to_zero(x))
        zeros = log_zero[..., 0] @ x.zero if x.trials is None else jnp.sum(log_zero * x.zero, 1)
        return self.inner.log_prob(x.inner) + self.params.extra.log_probs[1] @ x.positive + zeros

    def sums(self, x: _Cells, q: Array) -> Stats:
        sums = {"inner": self.inner.sums(x.inner, q), "zeros": q @ x.zero.T}
        if x.trials is None:
            return sums
        extra, drawn = self._ways_to_zero(x)
        weights = q[:, None] * x.zero * jax.nn.sigmoid(drawn - extra)
        moments = _at_zero(self.family, self.params.inner, x.trials)[1]
        return sums | {"drawn": weights.sum(-1), "drawn_moments": [jnp.sum(weights * m, -1) for m in moments]}

    def statistics(self, sums: Stats) -> Stats:
        """The inner family's, of the positive cells, with the weight of the "zeros"."""
        return self.inner.statistics(sums["inner"]) | {name: sums[name] for name in sums.keys() - {"inner"}}

    def rounding_error(self) -> Array | float:
        return self.inner.rounding_error()


class ZeroInflated(Columnwise):
    """In each column, 0 with probability `inflation` (k, d), and otherwise a draw from `family` (Lambert, 1992).

    The other values are those of the family. `prior`, `fixed` and `missing` may be given to either of the two, and
    the prior is the family's. With a continuous family every 0 is an extra one, which makes a hurdle model.

    Attributes:
        family: `Poisson`, `NegativeBinomial`, `Binomial`, `Exponential`, `Gamma`, `LogNormal` or `Beta`.
    """

    family: CellFamily

    def __post_init__(self) -> None:
        inner = self.family
        if not getattr(inner, "inflatable", False):
            raise ValueError(
                "ZeroInflated takes a family of counts or positive numbers: Poisson(), NegativeBinomial(), "
                f"Binomial(), Exponential(), Gamma(), LogNormal() or Beta(), not {inner!r}."
            )
        Family.__post_init__(self)
        twice = {*(self.fixed or ())} & {*(inner.fixed or ())}
        if twice or (self.prior is not None and inner.prior is not None):
            raise ValueError(f"{min(twice, default='prior')} is given twice: to ZeroInflated and to its family.")
        self._set(
            family=inner.replace(prior=None, fixed=None, missing=False),
            prior=inner.prior if self.prior is None else self.prior,
            fixed={**(inner.fixed or {}), **(self.fixed or {})} or None,
            missing=self.missing or inner.missing,
        )
        super().__post_init__()

    @property
    def domains(self) -> dict[str, Domain]:  # type: ignore[override]
        return {"inflation": PROBABILITY, **self.family.domains}

    @property
    def prior_types(self) -> tuple[type, ...]:  # type: ignore[override]
        return self.family.prior_types

    @property
    def most_repeats(self) -> int:  # type: ignore[override]
        return 48 if self.family.discrete else self.family.most_repeats

    @property
    def inner(self) -> CellFamily:
        """The family with its options. It sees the zeros as missing cells."""
        fixed = {name: value for name, value in (self.fixed or {}).items() if name != "inflation"}
        return self.family.replace(prior=self.prior, fixed=fixed or None, missing=True)

    # The step.

    def kernel(self, params: ZeroInflatedParams) -> Kernel:
        return ZeroInflatedKernel(self.inner, params, self.inner.kernel(params.inner))

    def fast_kernel(self, params: ZeroInflatedParams, log_weights: Array, precise: bool) -> tuple[Kernel, Array] | None:
        offer = self.inner.fast_kernel(params.inner, log_weights, precise)
        return None if offer is None else (ZeroInflatedKernel(self.inner, params, offer[0]), offer[1])

    def log_base(self, x: Tree) -> Array | None:
        return self.inner.log_base(_without_zeros(x))

    def maximize(self, about: ZeroInflatedParams, stats: Stats) -> Estimate:
        """Some of the zeros were drawn from the inner family, and join its statistics. The others are extra."""
        zeros, positive = stats["zeros"], stats["seen"]
        if not self.family.discrete:
            best, drawn = self.inner.maximize(about.inner, stats), jnp.zeros_like(zeros)
        elif "drawn" in stats:
            best, drawn = self._refit(about, stats, stats["drawn"], stats["drawn_moments"]), stats["drawn"]
        else:
            best, drawn = self._maximize_counts(about, stats)
        total = zeros + positive
        logits = log_shares(zeros - drawn, total) - log_shares(positive + drawn, total)
        extra = BinaryParams(jnp.where(total > 1e-30 * stats["count"].sum(), logits, about.extra.logits))
        moved = self.is_free("inflation", zeros.shape) & (abs(extra.probs - about.inflation) > epsilon(zeros) ** 0.5)
        rough = best.rough | (moved.any() if "drawn" in stats else False)
        return best.replace(params=ZeroInflatedParams(extra, best.params), rough=rough)

    def _refit(self, about: ZeroInflatedParams, stats: Stats, drawn: Array, moments: list[Array]) -> Estimate:
        """The inner family's M-step, with this weight of zeros and their sums of moments."""
        totals = [own + more for own, more in zip(stats["moments"], moments, strict=True)]
        best = self.inner.maximize(about.inner, stats | {"seen": stats["seen"] + drawn, "moments": totals})
        return best.replace(params=self.inner.constrain(best.params, len(drawn)))

    def _maximize_counts(self, about: ZeroInflatedParams, stats: Stats) -> tuple[Estimate, Array]:
        """The inner estimate and the weight of its zeros, where all the zeros of a column are alike.

        The best free inflation leaves to the inner family just the zeros that it expects beside the positive counts.
        Unlike EM's own update, that reaches an inflation of 0 at once, and can leave it.
        """
        zeros, free = stats["zeros"], self.is_free("inflation", stats["zeros"].shape)
        moments = [moment[..., 0] for moment in _at_zero(self.family, about.inner)[1]]

        def refit(drawn: Array) -> Estimate:
            return self._refit(about, stats, drawn, [drawn * moment for moment in moments])

        def expected(inner: Tree) -> Array:
            log_zero = _at_zero(self.family, inner)[0][..., 0]
            odds = jnp.exp(log_zero) / jnp.maximum(-jnp.expm1(log_zero), epsilon(zeros) ** 2)
            return jnp.where(free, stats["seen"] * odds, zeros * jax.nn.sigmoid(log_zero - about.extra.logits))

        def newton(_: int, drawn: Array) -> Array:
            gap, slope = with_slope(lambda drawn: expected(refit(drawn).params) - drawn, drawn)
            return jnp.clip(drawn + gap / jnp.maximum(-slope, epsilon(zeros)), 0, zeros)

        drawn = jnp.minimum(expected(about.inner), zeros)
        if self.family.linear:  # with sufficient statistics, the weight that reproduces itself gives the maximum
            drawn = jnp.where(free, lax.fori_loop(0, 6, newton, 0 * zeros), drawn)
        best = refit(drawn)
        after = jnp.minimum(expected(best.params), zeros)
        moved = jnp.any(abs(after - drawn) > epsilon(zeros) ** 0.5 * (zeros + stats["seen"]))
        return best.replace(rough=best.rough | moved), after

    def log_prior(self, params: ZeroInflatedParams) -> Array | float:
        return self.inner.log_prior(params.inner)

    def width(self, x: Tree, k: int) -> int:
        first, *others = jax.tree.leaves(x)
        return self.inner.width(x, k) + first.shape[1] * (2 * k if others else 2)

    # Observations.

    def read(self, x: Any) -> Any:
        return self.family.read(x)

    def observe(self, x: Tree, dtype: Any) -> Tree:
        return self.family.observe(x, dtype)

    def in_support(self, x: Tree) -> Array:
        return self.family.in_support(x) | (jax.tree.leaves(x)[0] == 0)

    def faults(self, x: Tree) -> Faults:
        return Family.faults(self, x) | self.inner.faults(x if self.family.discrete else _without_zeros(x))

    def expectation(self, params: ZeroInflatedParams) -> Array:
        return params.rest * self.family.expectation(params.inner)

    def marginals(self, params: ZeroInflatedParams, given: Tree) -> Marginals:
        law = self.family.marginals(params.inner, given)

        def cdf(x: Array) -> Array:
            own = law.cdf(x)
            return jnp.where(x < 0, 0, jnp.where(own < 1, params.inflation + params.rest * own, 1))

        variance = params.rest * (law.variance + params.inflation * law.mean**2)
        return law.replace(mean=params.rest * law.mean, variance=variance, cdf=cdf)

    def sample(self, params: ZeroInflatedParams, z: Array, key: Array, given: Tree) -> Tree:
        which, what = jax.random.split(key)
        (first, *others), structure = jax.tree.flatten(self.family.sample(params.inner, z, what, given))
        first = jnp.where(jax.random.bernoulli(which, params.inflation[z]), 0, first)
        return jax.tree.unflatten(structure, [first, *others])

    def given(self, x: Tree) -> Tree:
        return self.family.given(x)

    def impute(self, params: ZeroInflatedParams, x: Tree, q: Array) -> Tree:
        if (trials := self.given(x)) is None:
            return super().impute(params, x, q)
        return self.read((jnp.where(jnp.isnan(x[0]), trials * (q @ self.expectation(params)), x[0]), trials))

    def measured(self, x: Tree) -> Tree:
        return self.family.measured(_without_zeros(x))

    # Starts.

    def blank(self, x: Tree, weights: Array, k: int, key: Array) -> ZeroInflatedParams:
        return ZeroInflatedParams(
            Bernoulli().blank(x, weights, k, key), self.inner.blank(_without_zeros(x), weights, k, key)
        )

    def loosen(self, params: ZeroInflatedParams) -> ZeroInflatedParams:
        return ZeroInflatedParams(Bernoulli().loosen(params.extra), self.inner.loosen(params.inner))

    def points(self, x: Tree) -> Array:
        """A zero says nothing of the inner family. With several columns, the pattern of zeros counts too."""
        first, points = jax.tree.leaves(x)[0], self.family.points(_without_zeros(x))
        return points if first.shape[1] == 1 else jnp.column_stack([points, jnp.sign(first)])

    # Parameters.

    def params(self, values: Values, k: int) -> ZeroInflatedParams:
        stored = {"inflation_complement": "complement", "inflation": "probs"}
        check_names({name: None for name in values if "complement" not in name}, self.domains, "ZeroInflated")
        PROBABILITY.check("inflation", values["inflation"])
        inner = self.inner.params({name: value for name, value in values.items() if name not in stored}, k)
        like = jax.tree.leaves(inner)[0]
        if (shape := np.shape(values["inflation"])) != like.shape:
            raise ValueError(f"inflation must have the shape of the other values, {like.shape}, not {shape}.")
        extra = Bernoulli().params({stored[name]: value for name, value in values.items() if name in stored}, k)
        return ZeroInflatedParams(BinaryParams(extra.logits.astype(like.dtype)), inner)

    def stored_values(self, params: ZeroInflatedParams) -> Values:
        own = {"inflation": params.inflation, "inflation_complement": params.rest}
        return own | self.family.stored_values(params.inner)

    # Distances.

    def information(self, params: ZeroInflatedParams) -> ZeroInflatedParams:
        inner = jax.tree.map(lambda amount: params.rest * amount, self.inner.information(params.inner))
        return ZeroInflatedParams(Bernoulli().information(params.extra), inner)

    def standardize(self, about: ZeroInflatedParams, change: ZeroInflatedParams) -> ZeroInflatedParams:
        extra = Bernoulli().standardize(about.extra, change.extra)
        return ZeroInflatedParams(extra, self.inner.standardize(about.inner, change.inner))

    def unstandardize(self, about: ZeroInflatedParams, step: ZeroInflatedParams) -> ZeroInflatedParams:
        extra = Bernoulli().unstandardize(about.extra, step.extra)
        return ZeroInflatedParams(extra, self.inner.unstandardize(about.inner, step.inner))

    def squared_length(self, about: ZeroInflatedParams, change: ZeroInflatedParams, shares: Array) -> Array:
        seen = jax.tree.map(lambda step: step * jnp.sqrt(about.rest), change.inner)
        extra = Bernoulli().squared_length(about.extra, change.extra, shares)
        return extra + self.inner.squared_length(about.inner, seen, shares)


def _hide(x: Tree, hidden: Array) -> Tree:
    return jax.tree.map(lambda leaf: jnp.where(hidden, jnp.nan, leaf), x)


def _without_zeros(x: Tree) -> Tree:
    return _hide(x, jax.tree.leaves(x)[0] == 0)


def _at_zero(family: CellFamily, params: Tree, cells: Tree = None) -> tuple[Array, list[Array]]:
    """(k, d, t or 1) the log probability of a zero and its moments. Only a family with trials needs the `cells`."""
    params = jax.tree.map(lambda leaf: leaf[..., None], params)
    zeros = jnp.zeros_like(jax.tree.leaves(params)[0])
    if not family.discrete:
        return zeros - jnp.inf, []
    cells = zeros[0] if cells is None else cells
    return family.cell_log_prob(params, jax.tree.map(lambda leaf: leaf[None], cells)), [*family.moments(params, cells)]
