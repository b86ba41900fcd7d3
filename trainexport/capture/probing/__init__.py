"""Eager calls of the model before it is traced, to find what a graph could not keep."""
