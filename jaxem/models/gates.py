# PLACEHOLDER
CustomGate = GroupGate = LinearGate = None
