"""Families whose one value is probabilities that sum to 1."""
