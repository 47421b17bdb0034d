"""Pytrees, control flow, small linear algebra, the metric and the inner solver. Knows only JAX."""
