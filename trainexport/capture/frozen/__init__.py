"""Frozen weights during a build: storing them small, and running the model on them without a copy."""
