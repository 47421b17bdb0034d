# PLACEHOLDER
Exponential = None
