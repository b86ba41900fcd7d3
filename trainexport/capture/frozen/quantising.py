"""Rounding a frozen matrix to fewer bits.

The integer schemes give each group of neighbours in a row its least value and a scale that reaches its greatest.
With 4 bits that is the scheme of llama.cpp's Q4_1. torch's row-wise quantisers do the rounding, with each group
as one of their rows.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from trainexport.artifact.packed import Bits
from trainexport.ops.definitions.packed import unpack

BITS: dict[str, Bits] = {"bfloat16": 16, "int8": 8, "int4": 4}
_GROUP = {4: 32, 8: 64}
_FEWEST_COLUMNS = 32
_LARGEST = 6e4  # a 4-bit group has its minimum in float16
_BLOCK = 1 << 22  # elements that are rounded at one time


@dataclass(frozen=True)
class PackedWeight:
    """A parameter's ``parts``, by the arguments of ``unpack`` that take them."""

    parts: dict[str, Tensor]
    bits: Bits
    shape: torch.Size

    def values(self, dtype: torch.dtype) -> Tensor:
        ranges, columns = (self.parts.get("scales"), self.parts.get("minimums")), self.shape[1:].numel()
        return unpack(self.parts["codes"], *ranges, self.bits, columns, dtype).view(self.shape)


def can_shrink(weight: Tensor, bits: Bits) -> bool:
    """Whether it is a matrix, or a stack of them, that these bits make smaller and whose values they can hold."""
    if not weight.is_floating_point() or weight.dim() < 2 or len(weight) < 2 or not weight.numel():
        return False
    if bits == 16:
        return weight.element_size() > 2
    low, high = weight.aminmax()
    return weight.shape[1:].numel() >= max(_FEWEST_COLUMNS, _GROUP[bits] // 2 + 1) and bool(
        low > -_LARGEST and high < _LARGEST
    )


def two_in_a_byte(codes: Tensor) -> Tensor:
    """Rows of 4-bit codes as ``unpack`` takes them."""
    first, second = codes.chunk(2, 1)
    return first | second << 4


def _rounded_rows(rows: Tensor, bits: Bits) -> list[Tensor]:
    """A last group that is too short is filled up with the row's last value, which leaves its range as it is."""
    group = _GROUP[bits]
    groups = F.pad(rows.cpu().float(), (0, -rows.shape[1] % group), mode="replicate").reshape(-1, group)
    if bits == 4:
        fused, dtype = torch.ops.quantized.embedding_bag_4bit_prepack(groups), torch.float16
    else:
        fused, dtype = torch.ops.quantized.embedding_bag_byte_prepack(groups), torch.float32
    codes, scales, minimums = fused.split([group * bits // 8, dtype.itemsize, dtype.itemsize], 1)
    codes = codes.reshape(len(rows), -1)
    if bits == 4:  # torch puts neighbours into one byte
        codes = two_in_a_byte(torch.stack([codes & 15, codes >> 4], -1).flatten(1))
    return [codes, *(each.clone().contiguous().view(dtype).reshape(len(rows), -1) for each in (scales, minimums))]


def quantised(weight: Tensor, bits: Bits) -> PackedWeight:
    matrix = weight.detach().flatten(1)
    if bits == 16:
        return PackedWeight({"codes": matrix.to("cpu", torch.bfloat16).contiguous()}, bits, weight.shape)
    blocks = [_rounded_rows(rows, bits) for rows in matrix.split(max(_BLOCK // matrix.shape[1], 1))]
    parts = map(torch.cat, zip(*blocks, strict=True))
    return PackedWeight(dict(zip(("codes", "scales", "minimums"), parts, strict=True)), bits, weight.shape)
