"""What a family, a gate, a model and an algorithm must provide. A contributor reads these first."""
