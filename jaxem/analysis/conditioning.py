# PLACEHOLDER
condition = impute = marginal = None
