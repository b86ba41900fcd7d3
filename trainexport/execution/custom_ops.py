"""The ``trainexport.*`` operators as torch operators, so that a trace records each as one node."""

from collections.abc import Callable
from typing import Any

import torch

from trainexport.execution import operators
from trainexport.ops.definitions import DEFINITIONS, OPTIMIZERS

_LIBRARY = torch.library.Library("trainexport", "DEF")


def _drawn(dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    return lambda key, site, size, p=None: key.new_empty(size, dtype=dtype)


def _updated(op: str) -> Callable[..., list[torch.Tensor]]:
    def shapes(*args: Any) -> list[torch.Tensor]:
        given = zip(operators.resolve(op).arguments, args, strict=True)
        updated = [value for name, value in given if name not in ("grad", "step", "lr", "momentum")]
        return [torch.empty_like(value) for value in updated if isinstance(value, torch.Tensor)]

    return shapes


# Shapes alone, where running the definition on fake tensors would be slow or would constrain a size.
_SHAPES: dict[str, Callable[..., Any]] = {
    "trainexport.uniform": _drawn(torch.float32),
    "trainexport.bernoulli": _drawn(torch.bool),
}
_SHAPES |= {op: _updated(op) for op in OPTIMIZERS}

for _op, _function in DEFINITIONS.items():
    _LIBRARY.define(operators.definition_schema(_op))
    _LIBRARY.impl(_op.partition(".")[2], _function, "CPU")
    torch.library.register_fake(_op.replace(".", "::"), _SHAPES.get(_op, _function), lib=_LIBRARY)

ops: Any = torch.ops.trainexport
