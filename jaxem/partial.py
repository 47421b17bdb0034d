# PLACEHOLDER
partial_m_step = None
