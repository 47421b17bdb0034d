# PLACEHOLDER
Gamma = None
