# PLACEHOLDER
Annealed = None
