# PLACEHOLDER
summary = None
