# PLACEHOLDER
bootstrap = likelihood_ratio_test = None
