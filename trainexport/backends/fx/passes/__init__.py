"""Passes that choose torch's kernels and layouts for one device."""
