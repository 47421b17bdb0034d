"""Criteria, selection, errors and conditioning. They know `fit` and the steps."""
