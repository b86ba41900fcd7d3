"""Passes that choose kernels and layouts for one target, and the steps that make a schedule. None needs torch."""
