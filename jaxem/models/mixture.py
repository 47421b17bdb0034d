"""Finite mixtures: each row comes from one of k components."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxem.core.chart import Chart, Informed, Patch
from jaxem.core.data import Data
from jaxem.core.family import Faults, Values, check_names
from jaxem.core.gate import Gate
from jaxem.core.latent import Guide, Units
from jaxem.core.linear import Weighting, centred
from jaxem.core.model import Statistics, Update
from jaxem.core.names import NamedParams
from jaxem.core.pytree import Tree, cast, float_type, static
from jaxem.core.rows import Rows
from jaxem.models import labels
from jaxem.models.counting import num_active_params
from jaxem.models.held import constrain_components
from jaxem.models.mixture_options import as_family, checked_options
from jaxem.models.mixture_passes import MixturePasses
from jaxem.models.weights import ConstantGate, WeightParams

_OUTLIERS = 0.1  # the background's least share in a start


class MixtureParams(NamedParams):
    mixing: Any
    components: Any

    @property
    def value_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("weights" if type(self.mixing) is WeightParams else "gate", "components")

    @property
    def weights(self) -> Array:
        """(k,) mixing weights, and the background's after them."""
        if "weights" not in self.value_names:
            raise AttributeError("With a gate the weights depend on the row. Its parameters are params.gate.")
        return self.mixing.weights

    @property
    def gate(self) -> Tree:
        """The gate's parameters."""
        if "gate" not in self.value_names:
            raise AttributeError("This mixture has no gate. Its mixing weights are params.weights.")
        return self.mixing


class Mixture(MixturePasses):
    """p(x) = Σ_z weights[z] · p(x | z), with values `weights` (k,) and `components`.

    Attributes:
        family: The family of all k components; or a list with one for each, and then k may be left out.
        prior: A `Dirichlet` on the weights.
        fixed: `{"weights": w}` holds the weights that are not NaN. `{"components": values}` holds all components.
        gate: Makes the weights depend on `Data.gate`. Its values `gate` replace `weights`.
        background: `Uniform(low, high)`, a last component for outliers (Banfield and Raftery, 1993).
        num_active: Only this many of the components take part. It is traced, so one compiled fit serves
            every smaller k.
    """

    family: Any
    k: int = static(default=None)
    _: dataclasses.KW_ONLY
    prior: Any = None
    fixed: Mapping[str, Any] | None = None
    num_active: Any = None

    capacities = (10, 16, 24, 32, 48, 64)

    def __post_init__(self) -> None:
        family, k = as_family(self.family, self.k)
        self._set(family=family, k=k)
        super().__post_init__()
        self._set(fixed=checked_options(self))

    @property
    def active(self) -> Array:
        """Which components are fitted. A background is not: it has nothing to start, move or collapse."""
        return jnp.arange(self.num_components) < (self.k if self.num_active is None else self.num_active)

    @property
    def can_widen(self) -> bool:
        return self.num_active is None and self.family.alike and (self.gate is None or self.gate.alike)

    @property
    def interchangeable(self) -> bool:
        return self.gate is None and self.background is None and super().interchangeable

    @property
    def _included(self) -> Array:
        return self.active | (jnp.arange(self.num_components) == self.k)

    @property
    def mixer(self) -> Gate:
        return (self.gate or ConstantGate()).replace(
            included=None if self.num_active is None else self._included,
            prior=self.prior,
            fixed=(self.fixed or {}).get("weights"),
        )

    @property
    def _holds_components(self) -> bool:
        return "components" in (self.fixed or {})

    @property
    def exact(self) -> bool:
        return (self.family.exact or self._holds_components) and (self.gate is None or self.gate.exact)

    # Data.

    def observe(self, data: Data, dtype: Any) -> Data:
        if data.lengths is not None:
            raise ValueError("lengths are for the sequences of an HMM. To leave rows out of a mixture, use weights.")
        if self.gate is not None and data.gate is None:
            raise ValueError(f"{type(self.gate).__name__} has no inputs. Pass jaxem.Data(x, gate=inputs).")
        x = self.family.observe(data.x, dtype)
        if self.background is not None:
            self.background.observe(x, dtype)
        known = None if data.labels is None else labels.observe(data.labels, self.num_components, dtype)
        return data.replace(x=x, labels=known, gate=self.mixer.observe(data.gate, dtype))

    def row_faults(self, data: Data) -> Faults:
        faults = self.family.faults(data.x) | self.mixer.faults(data.gate)
        return faults if data.labels is None else faults | labels.faults(data.labels, self._included)

    def witnesses(self, data: Data) -> Data:
        return data.replace(x=self.family.witnesses(data.x))

    def width(self, data: Data) -> int:
        return self.family.width(data.x, self.k) + self.mixer.width(data.gate, self.num_components)

    def check_q(self, q: Tree, rows: Rows) -> Array:
        if jnp.shape(q) != (expected := (rows.size, self.num_components)):
            raise ValueError(f"q must have shape (n, k) = {expected}, but has shape {jnp.shape(q)}.")
        return jnp.asarray(q, rows.dtype)

    # The M-step.

    def maximize(self, about: MixtureParams, stats: Statistics) -> Update:
        mixing = stats.mixing or {"count": stats.components["count"]}
        params = about.replace(mixing=self.mixer.maximize(about.mixing, mixing))
        floored, rough = jnp.zeros(self.num_components, jnp.int32), jnp.array(False)
        if not self._holds_components:
            estimate = self.family.maximize(about.components, stats.components)
            params, rough = params.replace(components=estimate.params), jnp.asarray(estimate.rough)
            floored = jnp.broadcast_to(estimate.floored, self.k).astype(jnp.int32)
            floored = floored if self.background is None else jnp.append(floored, jnp.int32(0))
        return Update(
            params=self.constrain(params),
            energy=-(stats.log_likelihood + self.log_prior(about)) / stats.weight,
            noise=stats.noise / stats.weight,
            shares=mixing["count"] / mixing["count"].sum(),
            floored=floored,
            rough=rough,
        )

    def centred(self, rows: Rows) -> Self:
        if self.exact:
            return self
        data = rows.data()
        weighting = Weighting(data.weights, rows.axis_name)
        gate = self.gate and self.gate.centred(data.gate, weighting)
        return self.replace(family=centred(self.family, data.x, weighting), gate=gate)

    def chart_from(self, about: MixtureParams, stats: Statistics) -> Chart:
        patches, mixer = super().chart_from(about, stats).patches, self.mixer
        mixing = mixer.information(about.mixing, stats.mixing) if isinstance(mixer, Informed) else Patch(mixer.exact)
        return Chart(MixtureParams(mixing, Patch(exact=True) if self._holds_components else patches.components))

    # Starts and the search.

    def units(self, rows: Rows) -> Units:
        data = rows.data()
        return Units(data.x, data.weights, None if data.labels is None else labels.favourites(data.labels))

    def blank(self, rows: Rows, key: Array) -> MixtureParams:
        data = rows.data()
        mixing = self.mixer.blank(data.gate, self.num_components, rows.dtype, jax.random.fold_in(key, 1))
        return self.constrain(MixtureParams(mixing, self.family.blank(data.x, data.weights, self.k, key)))

    def guided(self, rows: Rows, guide: Guide) -> Rows:
        closed = jnp.tile(guide.closed, (len(rows.tiles.index), 1))
        weights = rows.tiles.weights if guide.weights is None else rows.tiles.weights * rows.tiled(guide.weights)
        tiled = Guide(rows.tiled(guide.owner), rows.tiled(guide.held), closed)
        return rows.replace(tiles=rows.tiles.replace(guide=tiled, weights=weights))

    def after_guide(self, params: MixtureParams, rows: Rows, key: Array) -> MixtureParams:
        if self.gate is not None:
            return params.replace(mixing=self.blank(rows, key).mixing)
        if self.background is None:
            return params
        logits = jax.nn.log_softmax(params.mixing.logits)
        return params.replace(mixing=WeightParams(logits.at[self.k].max(math.log(_OUTLIERS))))

    def loosen(self, params: MixtureParams) -> MixtureParams:
        return super().loosen(params.replace(mixing=self.mixer.loosen(params.mixing)))

    # Parameters.

    def params(self, **values: Any) -> MixtureParams:
        """Parameters from `weights` (k,) or `gate`, and `components`. Values that are fixed whole may be left out."""
        name = "weights" if self.gate is None else "gate"
        values = {**(self.fixed or {}), **values}
        check_names(values, (name, "components"), "Mixture.params")
        components = self.family.params(values["components"], self.k)
        params = MixtureParams(self.mixer.params(values[name], self.num_components), components)
        return self.constrain(cast(params, float_type(components)))

    def values(self, params: MixtureParams, stored: bool = False) -> Values:
        read = self.family.stored_values if stored else self.family.values
        return {params.value_names[0]: self.mixer.values(params.mixing), "components": read(params.components)}

    def constrain(self, params: MixtureParams) -> MixtureParams:
        components = constrain_components(self.family, self.k, params.components, self.fixed)
        return MixtureParams(self.mixer.constrain(params.mixing), components)

    def log_prior(self, params: MixtureParams) -> Array:
        components = jnp.where(self.active[: self.k], self.family.log_prior(params.components), 0).sum()
        return components.astype(dtype := float_type(params)) + jnp.asarray(self.mixer.log_prior(params.mixing), dtype)

    def num_params(self, params: MixtureParams) -> Array:
        active = None if self.num_active is None else self.active[: self.k]
        components = 0 if self._holds_components else num_active_params(self.family, params.components, active)
        return jnp.asarray(self.mixer.num_params(params.mixing) + components)

    def take(self, params: MixtureParams, index: Array) -> MixtureParams:
        """The components at `index`, in that order. A background stays last."""
        weighted = index if self.background is None else jnp.append(index, self.k)
        mixing = (self.gate or ConstantGate()).take(params.mixing, weighted)
        return MixtureParams(mixing, self.family.take(params.components, index))

    def squared_length(self, about: MixtureParams, change: MixtureParams, shares: Array) -> Array:
        mixing = self.mixer.squared_length(about.mixing, change.mixing, shares)
        return mixing + self.family.squared_length(about.components, change.components, shares[: self.k])

    def given(self, data: Data) -> Tree:
        return super().given(data) if self.gate is None else Data(super().given(data), gate=data.gate)

    def sample(self, params: MixtureParams, n: int, key: Array, given: Tree) -> tuple[Tree, Array]:
        """With a gate, `given` is its inputs, or `Data(what the family is given, gate=inputs)`."""
        (which, what), m = jax.random.split(key), self.num_components
        if self.gate is None:
            z = jax.random.choice(which, m, (n,), p=jnp.exp(self.mixer.log_shares(params.mixing, m)))
        else:
            given, inputs = (given.x, given.gate) if isinstance(given, Data) else (None, given)
            if inputs is None or any(leaf.shape[:1] != (n,) for leaf in jax.tree.leaves(inputs)):
                raise ValueError(
                    f"To sample with a gate, pass its inputs for {n} rows as given=; "
                    "or given=jaxem.Data(covariates, gate=inputs) if the family needs covariates too."
                )
            tile = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), self.gate.observe(inputs, float_type(params)))
            z = jax.random.categorical(which, self.mixer.log_weights(params.mixing, tile), axis=0)
        x = self.family.sample(params.components, jnp.minimum(z, self.k - 1), what, given)
        if self.background is not None:
            x = jnp.where((z == self.k)[:, None], self.background.draw(jax.random.fold_in(key, 2), x), x)
        return x, z
