"""Facts about a graph: aliasing, cost and memory."""
