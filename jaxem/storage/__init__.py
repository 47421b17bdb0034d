"""Fitted models as files. docs/files.md describes the format."""

from jaxem.storage.fits import load, save

__all__ = ["load", "save"]
