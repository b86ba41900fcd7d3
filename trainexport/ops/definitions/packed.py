"""Reading a frozen matrix that is stored in fewer bits."""

import torch
from torch import Tensor


def unpack(
    codes: Tensor, scales: Tensor | None, minimums: Tensor | None, bits: int, columns: int, dtype: torch.dtype
) -> Tensor:
    """Rows of ``columns`` values, along the last axis. With 16 bits the codes are the values themselves.

    Otherwise a row is cut into as many equal groups as it has scales, and a value is its code times its group's scale,
    plus its group's minimum. With 4 bits, the bytes' low halves hold the first half of a row's codes, and their high
    halves the rest. ONNX Runtime would take many times as long to part neighbours that shared a byte.
    """
    if scales is None or minimums is None:
        return codes.to(dtype, copy=True)
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], -1)
    values = codes.unflatten(-1, (scales.shape[-1], -1)).float()
    values.mul_(scales.float().unsqueeze(-1)).add_(minimums.float().unsqueeze(-1))
    return values.flatten(-2)[..., :columns].to(dtype).contiguous()
