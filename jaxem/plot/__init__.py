"""Pictures of fits. Each function draws on the matplotlib axes it is given, or on new ones, and returns them."""

from jaxem.plot.components import ellipses, pairs
from jaxem.plot.search import history, restarts

__all__ = ["ellipses", "history", "pairs", "restarts"]
