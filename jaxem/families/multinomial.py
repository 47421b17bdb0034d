# PLACEHOLDER
Multinomial = None
