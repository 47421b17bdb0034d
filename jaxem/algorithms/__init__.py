"""Variants of EM, one a file. They know the model protocol, never a family."""
