"""Weights that torchao has quantised. Their integers and scales are stored as they are."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from trainexport.artifact.packed import Bits
from trainexport.capture.frozen.quantising import PackedWeight, two_in_a_byte
from trainexport.errors import BuildError

_AFFINE = ("Int8Tensor", "IntxUnpackedToInt8Tensor")  # each value is (qdata - zero_point) * scale
_ABOUT_ACTIVATIONS = ("act_quant_kwargs", "activation_quantization", "act_pre_scale")
_REMEDY = 'Quantise with Int8WeightOnlyConfig or IntxWeightOnlyConfig, or build the plain model with frozen="int4".'


def _packed(name: str, weight: Any) -> PackedWeight:
    kind = type(weight).__name__
    if kind not in _AFFINE or weight.dim() != 2:
        raise BuildError(f"{name!r} is torchao's {kind} of {weight.dim()} axes, which cannot be stored. {_REMEDY}")
    if any(getattr(weight, option, None) is not None for option in _ABOUT_ACTIVATIONS):
        raise BuildError(f"With {name!r}, torchao also changes the layer's input, which a graph would not. {_REMEDY}")
    integers, (rows, columns), (height, width) = weight.qdata.cpu(), weight.shape, weight.block_size

    def for_each_group(numbers: torch.Tensor) -> torch.Tensor:
        return numbers.cpu().float().reshape(rows // height, columns // width).repeat_interleave(height, 0)

    least, scales = int(integers.min()), for_each_group(weight.scale)
    zeros = 0 if weight.zero_point is None else for_each_group(weight.zero_point)
    codes = (integers.to(torch.int16) - least).to(torch.uint8).contiguous()
    bits: Bits = 4 if int(codes.max()) < 16 and width % 2 == 0 else 8
    if bits == 4:
        codes = two_in_a_byte(codes)
    return PackedWeight({"codes": codes, "scales": scales, "minimums": (least - zeros) * scales}, bits, weight.shape)


def _require_same_product(name: str, weight: torch.Tensor, values: torch.Tensor) -> None:
    """The build checks against these values, so they must be what torchao's own layer computes with."""
    rows = torch.randn(4, values.shape[1], generator=torch.Generator().manual_seed(0)).to(values.dtype)
    theirs, ours = F.linear(rows.to(weight.device), weight).cpu().float(), F.linear(rows, values).float()
    if (theirs - ours).norm() > max(1e-4, 4 * torch.finfo(values.dtype).eps) * ours.norm():
        raise BuildError(f"torchao does more with {name!r} than multiply by its rounded values. {_REMEDY}")


@contextlib.contextmanager
def as_plain(module: object) -> Iterator[dict[int, PackedWeight]]:
    """A context in which plain parameters stand in for torchao's. It gives their packed forms, by their ids."""
    found: dict[int, PackedWeight] = {}
    stand_ins: dict[int, nn.Parameter] = {}
    if not isinstance(module, nn.Module):
        yield found
        return
    with contextlib.ExitStack() as undo:
        for name, weight in list(module.named_parameters(remove_duplicate=False)):
            if not type(weight).__module__.startswith("torchao."):
                continue
            if id(weight) not in stand_ins:
                packed = _packed(name, weight)
                plain = stand_ins[id(weight)] = nn.Parameter(packed.values(weight.dtype), requires_grad=False)
                _require_same_product(name, weight, plain)
                found[id(plain)] = packed
            path, _, attribute = name.rpartition(".")
            undo.callback(setattr, module.get_submodule(path), attribute, weight)
            setattr(module.get_submodule(path), attribute, stand_ins[id(weight)])
        yield found
