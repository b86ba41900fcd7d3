"""The fx backend: generated Python over torch's kernels."""
