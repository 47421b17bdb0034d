"""Families whose columns are independent given the component."""
