# PLACEHOLDER
CustomModel = None
