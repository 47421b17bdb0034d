# PLACEHOLDER
VonMisesFisher = None
