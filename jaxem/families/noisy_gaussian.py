# PLACEHOLDER
NoisyGaussian = None
