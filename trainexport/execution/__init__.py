"""A stored graph's operators as torch functions, and running a graph node by node."""
