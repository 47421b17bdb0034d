# PLACEHOLDER
StudentT = None
