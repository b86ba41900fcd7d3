"""Saving, comparing and restoring all that a model can reach in Python."""
