"""The protocol of models whose hidden variable picks one of k components."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, Self

from jax import Array

from jaxem.data.arrays import Data
from jaxem.data.rows import Rows
from jaxem.numerics.metric import Preconditioner
from jaxem.numerics.pytree import Node, Tree, static
from jaxem.protocols.family import Family
from jaxem.protocols.model import Model, Statistics, Update
from jaxem.protocols.starts import Observations, Starts


class Terms(Node):
    """The parts of the free energy, which is `weights + components.sum() - entropy + prior`.

    Attributes:
        weights: The cross-entropy of q against the distribution of the hidden variable.
        components: (k,) each component's mean of -q · log p(x | z).
        entropy: The mean entropy of q.
        prior: -log p(θ) over the total weight.
    """

    weights: Array
    components: Array
    entropy: Array
    prior: Array

    @property
    def total(self) -> Array:
        return self.weights + self.components.sum(-1) - self.entropy + self.prior


class ComponentModel(Model, abc.ABC):
    """k components of a family, and a distribution over which one is at work.

    The parameters have the fields `mixing`, for that distribution, and `components`.
    """

    family: Family
    k: int = static()

    capacities: ClassVar[tuple[int, ...]] = ()
    """The values that a plain call may pad k to."""

    has_values = True
    sequential = True  # as for an HMM; `RowwiseModel`, the base of mixtures, sets it to False

    @property
    def num_components(self) -> int:
        return self.k

    @property
    def num_fitted(self) -> int:
        """How many components the family fits: k, or more if each of k states has several.

        A background is not counted. It comes after them in arrays with an entry for each component.
        """
        return self.k

    @property
    @abc.abstractmethod
    def can_widen(self) -> bool:
        """Whether the model can be given a larger k with `num_active` components, and `take` can undo that."""

    @property
    @abc.abstractmethod
    def interchangeable(self) -> bool:
        """Whether nothing but the parameters tells one component from another, so that more can be added."""

    @property
    def iterative(self) -> bool:
        return not self.exact

    # The steps.

    @abc.abstractmethod
    def m_step(self, params: Tree, rows: Rows) -> Update:
        """The M-step for the q that `rows` hold."""

    @abc.abstractmethod
    def value_and_gradient(self, params: Tree, rows: Rows, at: Tree, **options: Any) -> tuple[Array, Tree]:
        """The weighted total of Σ q log p(x, z) at `params`, and its gradient.

        q is the one that `rows` hold, or else the posterior under the parameters `at`. If `at` is None, the function
        is the log-likelihood.
        """

    @abc.abstractmethod
    def log_shares(self, params: Tree) -> Array:
        """(k,) logs of the shares that the components are expected to have, at least roughly."""

    def log_posterior(self, params: Tree, rows: Rows) -> Array:
        """The log of each observation's posterior probabilities, with the components on the last axis."""
        raise ValueError(f"{type(self).__name__} has no log_posterior.")

    @abc.abstractmethod
    def predict(self, params: Tree, rows: Rows) -> Array:
        """The most probable value of each row's hidden variable."""

    @abc.abstractmethod
    def terms(self, params: Tree, rows: Rows) -> Terms:
        """The parts of F, for the q that `rows` hold."""

    @abc.abstractmethod
    def check_q(self, q: Tree, rows: Rows) -> Tree:
        """A user's q as arrays of the right type. Raises `ValueError` for a wrong shape."""

    # Coordinates that are free of the data's units.

    @abc.abstractmethod
    def centred(self, rows: Rows) -> Self:
        """This model with the statistics of its iterative parts taken about the mean of these rows."""

    @abc.abstractmethod
    def preconditioner_from(self, about: Tree, stats: Statistics) -> Preconditioner:
        """Coordinates around `about`, from the statistics of a `centred` model."""

    @abc.abstractmethod
    def ruler(
        self, about: Tree, rows: Rows, preconditioner: Preconditioner | None = None
    ) -> Callable[[Tree, Array], Array]:
        """See `Model.ruler`. A `preconditioner` that is already known saves a pass."""

    def unstandardize(self, about: Tree, step: Tree) -> Tree:
        """As `Preconditioner.unwhiten`, as far as that is possible without the data."""
        return step.replace(components=self.family.unstandardize(about.components, step.components))

    # Starts.

    @property
    @abc.abstractmethod
    def starts(self) -> Starts:
        """The methods with which the search makes and scores starts."""

    def family_for(self, rows: Rows) -> Family | None:
        """The family with any priors that it takes from all the rows, for every run of one fit; or None."""
        return None

    @abc.abstractmethod
    def variances(self, rows: Rows) -> Tree:
        """The data's variance in each column of `Family.measured`, nested as `rows.floor`."""

    @abc.abstractmethod
    def observations(self, rows: Rows) -> Observations:
        """What the search assigns to components: a mixture's rows, or the time steps of all sequences."""

    @abc.abstractmethod
    def blank(self, rows: Rows, key: Array) -> Tree:
        """Rough parameters on the scale of the data."""

    def start(self, rows: Rows, key: Array) -> Tree:
        return self.blank(rows, key)

    # Parameters.

    @abc.abstractmethod
    def params(self, **values: Any) -> Tree:
        """Parameters from their natural values."""

    @abc.abstractmethod
    def take(self, params: Tree, index: Array) -> Tree:
        """The components at `index`, in that order."""

    @abc.abstractmethod
    def sample(self, params: Tree, n: int, key: Array, given: Tree) -> tuple[Tree, Array]:
        """n draws of `(x, z)`."""

    def given(self, data: Data) -> Tree:
        """What `sample` must be given to draw the rows that `observe` returned anew."""
        return self.family.given(data.x)
