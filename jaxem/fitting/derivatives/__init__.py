"""Derivatives of a fit: of its fixed point, or of its steps."""
