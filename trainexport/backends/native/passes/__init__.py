"""Passes that prepare a graph for Inductor."""
