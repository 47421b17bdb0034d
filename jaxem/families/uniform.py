# PLACEHOLDER
Uniform = None
