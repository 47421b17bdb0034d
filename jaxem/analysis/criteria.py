# PLACEHOLDER
aic = bic = icl = None
