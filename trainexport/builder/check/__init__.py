"""Replaying a new artifact beside eager PyTorch, before anyone can use it."""
