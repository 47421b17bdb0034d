# PLACEHOLDER
Bernoulli = None
