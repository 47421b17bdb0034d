"""Latent-variable models. They know the family protocol, never a family."""
