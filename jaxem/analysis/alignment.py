# PLACEHOLDER
align = None
