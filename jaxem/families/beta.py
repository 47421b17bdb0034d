# PLACEHOLDER
Beta = None
