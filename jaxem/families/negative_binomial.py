# PLACEHOLDER
NegativeBinomial = None
