# PLACEHOLDER
Online = None
