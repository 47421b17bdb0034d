# PLACEHOLDER
load = save = None
