"""The ``trainexport.*`` operators as torch operators, so that a trace records each as one node."""

from collections.abc import Callable
from typing import Any

import torch

from trainexport._torch import library
from trainexport.ops import describe
from trainexport.ops.definitions import DEFINITIONS, OPTIMIZERS


def _drawn(dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    return lambda key, site, size, p=None: key.new_empty(size, dtype=dtype)


def _updated(op: str) -> Callable[..., list[torch.Tensor]]:
    def shapes(*args: object) -> list[torch.Tensor]:
        given = zip(describe(op).parameters, args, strict=True)
        updated = [value for name, value in given if name == "param" or name in OPTIMIZERS[op].slots]
        return [torch.empty_like(value) for value in updated if isinstance(value, torch.Tensor)]

    return shapes


# Shapes alone, where running the definition on fake tensors would be slow or would constrain a size.
_SHAPES: dict[str, Callable[..., object]] = {
    "trainexport.uniform": _drawn(torch.float32),
    "trainexport.bernoulli": _drawn(torch.bool),
}
_SHAPES |= {op: _updated(op) for op in OPTIMIZERS}

for _op, _function in DEFINITIONS.items():
    library.define(describe(_op).name, _function, _SHAPES.get(_op, _function))

ops: Any = torch.ops.trainexport
