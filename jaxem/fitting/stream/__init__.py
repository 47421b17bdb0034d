"""Fits to data that do not fit in memory."""

from jaxem.fitting.stream.fit import fit_stream

__all__ = ["fit_stream"]
