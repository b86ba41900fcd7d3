"""Passes that prepare a graph for ONNX Runtime."""
