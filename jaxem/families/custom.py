# PLACEHOLDER
CustomFamily = None
