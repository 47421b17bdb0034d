"""Pictures of fits. Each function draws on the matplotlib axes it is given, or on new ones, and returns them."""

from jaxem.plot.components import ellipses, pairs
from jaxem.plot.fan import forecast
from jaxem.plot.histogram import density
from jaxem.plot.search import criterion, history, restarts
from jaxem.plot.sequence import states

__all__ = ["criterion", "density", "ellipses", "forecast", "history", "pairs", "restarts", "states"]
