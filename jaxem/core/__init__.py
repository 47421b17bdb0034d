"""Protocols, data, the tiled fold over rows, and small linear algebra. Knows only JAX."""
