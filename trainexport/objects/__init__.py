"""The user's Python objects as a tree of routes, which a build reads and into which ``copy_to`` writes."""
