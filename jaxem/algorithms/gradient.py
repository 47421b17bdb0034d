# PLACEHOLDER
Gradient = None
