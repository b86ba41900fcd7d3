"""Passes from a stored graph to a stored graph, which serve every backend."""
