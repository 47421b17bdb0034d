# PLACEHOLDER
FactorAnalyzer = None
