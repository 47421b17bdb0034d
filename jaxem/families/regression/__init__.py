"""Families that model a response given covariates."""
