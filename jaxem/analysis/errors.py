# PLACEHOLDER
standard_errors = None
