# PLACEHOLDER
Incremental = None
