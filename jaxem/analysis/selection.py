# PLACEHOLDER
select = None
