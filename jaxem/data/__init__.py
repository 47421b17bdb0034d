"""From what users pass to tiles of checked rows, and the fold over those."""
