# PLACEHOLDER
LinearRegression = None
