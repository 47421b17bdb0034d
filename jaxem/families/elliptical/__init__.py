"""Relatives of the normal distribution: heavy tails, factors, and known noise."""
