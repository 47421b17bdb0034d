# PLACEHOLDER
Sparse = None
