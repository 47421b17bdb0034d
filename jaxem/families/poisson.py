# PLACEHOLDER
Poisson = None
