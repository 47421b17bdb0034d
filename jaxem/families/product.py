# PLACEHOLDER
Product = None
