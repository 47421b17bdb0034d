"""A flat density on a box."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxem.families.columnwise.base import REAL, Columnwise
from jaxem.numerics.checks import as_floats, check_names
from jaxem.numerics.control import is_concrete
from jaxem.numerics.pytree import Params, Stats, zeros_like
from jaxem.protocols.distribution import Marginals
from jaxem.protocols.family import Estimate, Kernel, Values


class UniformParams(Params):
    """(k, d) copies of the family's box, which `constrain` holds."""

    low: Array
    high: Array

    value_names = ("low", "high")


class Uniform(Columnwise):
    """The density 1 / Π (high − low) on a given box: a component for outliers (Banfield and Raftery, 1993).

    It has nothing to fit. Its values are `low` and `high` (k, d).

    Attributes:
        low, high: Numbers, or one for each column.
    """

    low: Any
    high: Any

    params_type = UniformParams
    domains: ClassVar = {"low": REAL, "high": REAL}
    support = "between low and high"

    def __post_init__(self) -> None:
        if self.fixed:
            raise ValueError("Uniform has nothing to fix: its box is always held at low and high.")
        super().__post_init__()
        if is_concrete((self.low, self.high)):
            width = np.subtract(self.high, self.low, dtype=float)
            if width.ndim > 1 or not np.all(np.isfinite(width) & (width > 0)):
                raise ValueError(
                    f"Uniform needs finite numbers or vectors with low < high, not {self.low}, {self.high}."
                )
        self._set(low=as_floats(self.low), high=as_floats(self.high))

    def box(self, like: Array) -> UniformParams:
        """The box in the shape and type of an array with the columns last."""
        if any(end.size not in (1, like.shape[-1]) for end in (self.low, self.high)):
            raise ValueError(
                f"Uniform's low and high must be numbers, or have one entry for each of {like.shape[-1]} columns."
            )
        return UniformParams(*(jnp.broadcast_to(end, like.shape).astype(like.dtype) for end in (self.low, self.high)))

    def log_density(self, x: Array) -> Array:
        """(t,) for a (d, t) tile: -inf outside the box, and with NaN cells left out."""
        box = self.box(x[:, 0])
        low, high = box.low[:, None], box.high[:, None]
        return jnp.where(jnp.isnan(x), 0, jnp.where((x < low) | (x > high), -jnp.inf, -jnp.log(high - low))).sum(0)

    def draw(self, key: Array, like: Array) -> Array:
        """Rows of the shape and type of an (n, d) array."""
        box = self.box(like)
        return jax.random.uniform(key, like.shape, like.dtype, box.low, box.high)

    def kernel(self, params: UniformParams) -> Kernel:
        return UniformKernel(self, params)

    def maximize(self, about: UniformParams, stats: Stats) -> Estimate:
        return Estimate(about)

    def in_support(self, x: Array) -> Array:
        box = self.box(x)
        return (x >= box.low) & (x <= box.high)

    def expectation(self, params: UniformParams) -> Array:
        return (params.low + params.high) / 2

    def marginals(self, params: UniformParams, given: None) -> Marginals:
        mean, low, width = self.expectation(params), params.low, params.high - params.low
        return Marginals.continuous(mean, width**2 / 12, lambda x: (x - low) / width, low, params.high)

    def sample(self, params: UniformParams, z: Array, key: Array, given: None) -> Array:
        return self.draw(key, params.low[z])

    def blank(self, x: Array, weights: Array, k: int, key: Array) -> UniformParams:
        return self.box(jnp.zeros((k, x.shape[1]), x.dtype))

    def params(self, values: Values, k: int) -> UniformParams:
        """Values may be left out, if the box has an entry for each column. Those given must be the box."""
        check_names(values, self.domains, "Uniform", complete=False)
        given = {name: as_floats(value) for name, value in values.items()}
        ends = [self.low, self.high, *given.values()]
        box = self.box(jnp.zeros(jnp.broadcast_shapes((k, 1), *(end.shape for end in ends)), jnp.result_type(*ends)))
        for name, value in given.items():
            if is_concrete((box, value)) and not np.allclose(value, getattr(box, name), atol=0):
                raise ValueError(f"{name} is set by the family, to {getattr(self, name)}, so it cannot be {value}.")
        return box

    def constrain(self, params: UniformParams, k: int) -> UniformParams:
        return self.box(params.low)

    def is_free(self, name: str, shape: tuple[int, ...]) -> Array:
        return jnp.zeros(shape, bool)

    def information(self, params: UniformParams) -> UniformParams:
        return zeros_like(params)


class UniformKernel(Kernel):
    family: Uniform
    params: UniformParams

    def log_prob(self, x: Array) -> Array:
        return jnp.tile(self.family.log_density(x), (len(self.params.low), 1))

    def sums(self, x: Array, q: Array) -> Stats:
        return {"count": q.sum(-1)}
