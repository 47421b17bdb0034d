# PLACEHOLDER
Categorical = None
