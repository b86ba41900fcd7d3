"""Direct translations of ATen operators. Importing a module enters its rules in the table."""

from trainexport.builder.onnx.rules import convolution, indexing, layers, pointwise, pooling, reductions, shapes
from trainexport.builder.onnx.rules.registry import find

__all__ = ["convolution", "find", "indexing", "layers", "pointwise", "pooling", "reductions", "shapes"]
