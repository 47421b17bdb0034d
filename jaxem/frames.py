# PLACEHOLDER
encode = family_for = None
