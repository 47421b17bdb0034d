# PLACEHOLDER
LogisticRegression = PoissonRegression = None
