# PLACEHOLDER
LogNormal = None
