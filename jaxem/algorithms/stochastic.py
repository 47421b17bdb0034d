# PLACEHOLDER
Stochastic = None
