"""Branches: tracing each way through the user's code, and joining the traces into one graph."""
