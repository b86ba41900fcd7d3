"""The private torch names behind fake tensors with symbolic sizes. Running an artifact needs none of them."""

from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import symbolic_shapes


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv(duck_shape=False), allow_non_fake_inputs=True)


def new_size(mode: Any, name: str, example: int, low: int, high: int | None) -> torch.SymInt:
    """A symbolic size. Tracing takes every size to be at least 2."""
    source = ConstantSource(name)
    symbol = mode.shape_env.create_symbol(example, source, symbolic_shapes.DimDynamic.DYNAMIC)
    size: torch.SymInt = mode.shape_env.create_symintnode(symbol, hint=example, source=source)
    torch._check(size >= low)
    if high is not None:
        torch._check(size <= high)
    return size
