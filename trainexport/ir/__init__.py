"""The graph, and the tools that every pass uses on it. Imports no torch."""
