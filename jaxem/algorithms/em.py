"""Plain EM (Dempster, Laird and Rubin, 1977)."""

from jaxem.numerics.control import compiled
from jaxem.protocols.algorithm import Algorithm, State, after_em_steps
from jaxem.protocols.model import Model, Prepared


class EM(Algorithm):
    """A full E-step and a full M-step, in one pass over the data."""

    whole_passes = True

    @compiled()
    def step(self, model: Model, state: State, rows: Prepared) -> State:
        return after_em_steps(model, state, model.update(state.params, rows), rows)
