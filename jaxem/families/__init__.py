"""Component distributions, one a file. Each knows only the core."""
