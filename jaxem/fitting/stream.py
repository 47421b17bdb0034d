# PLACEHOLDER
fit_stream = None
