"""Multivariate normal components."""
