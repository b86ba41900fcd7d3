"""Direct translations of ATen operators. Importing a module enters its rules in the table."""

from trainexport.backends.onnx.rules import convolution, indexing, layers, pointwise, pooling, reductions, shapes
from trainexport.backends.onnx.rules.registry import find

__all__ = ["convolution", "find", "indexing", "layers", "pointwise", "pooling", "reductions", "shapes"]
