"""Component distributions. They know the family protocol, never a model."""
