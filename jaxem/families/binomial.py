# PLACEHOLDER
Binomial = None
