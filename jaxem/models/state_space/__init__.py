"""Linear Gaussian state-space models."""

from jaxem.models.state_space.model import StateSpace

__all__ = ["StateSpace"]
