"""The ``trainexport.*`` operators as torch operators, so that a trace records each as one node."""

from collections.abc import Callable
from typing import Any

import torch

from trainexport.lowering import operators
from trainexport.lowering.definitions import DEFINITIONS

_LIBRARY = torch.library.Library("trainexport", "DEF")


def _drawn(dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    return lambda key, site, size, p=None: key.new_empty(size, dtype=dtype)


# Shapes alone, where running the definition on fake tensors would be slow or would constrain a size.
_SHAPES = {"trainexport.uniform": _drawn(torch.float32), "trainexport.bernoulli": _drawn(torch.bool)}

for _op, _function in DEFINITIONS.items():
    _LIBRARY.define(operators.definition_schema(_op))
    _LIBRARY.impl(_op.partition(".")[2], _function, "CPU")
    torch.library.register_fake(_op.replace(".", "::"), _SHAPES.get(_op, _function), lib=_LIBRARY)

ops: Any = torch.ops.trainexport
