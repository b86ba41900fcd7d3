"""Direct translations of operators. Importing a module enters its rules in the table."""

from trainexport.backends.onnx.rules import (  # noqa: F401
    convolution,
    indexing,
    layers,
    loss_head,
    packed,
    pointwise,
    pooling,
    reductions,
    shapes,
)
from trainexport.backends.onnx.rules.registry import find

__all__ = ["find"]
