# PLACEHOLDER
NormalInverseWishart = None
