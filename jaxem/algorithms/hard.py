# PLACEHOLDER
Hard = None
