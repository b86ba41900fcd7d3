"""Running either side in float64, to tell rounding from error."""

from typing import Any

import torch

from trainexport._torch import dispatch

_WIDER = {
    torch.float16: torch.float64, torch.bfloat16: torch.float64, torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}  # fmt: skip
# These read bits, or have kernels for float32 alone.
_AS_THEY_ARE = ("view.dtype", "fake_quant", "fused_moving_avg", "trainexport.uniform")


def widen(value: Any) -> Any:
    """A floating-point tensor or dtype in 64 bits. Any other operand stays as it is."""
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    return value.to(_WIDER[value.dtype]) if isinstance(value, torch.Tensor) and value.dtype in _WIDER else value


class InFloat64(dispatch.OperatorMode):
    """Widens every operand and every dtype that is asked for, so that ``.float()`` and autocast round nothing."""

    def intercept(self, operator: dispatch.Overload, args: dispatch.Args, kwargs: dispatch.Kwargs) -> object:
        if operator.overloadpacket is torch.ops.aten.to:  # a cast without autograd, which counts as a view
            with self:
                return operator.decompose(*args, **kwargs)
        if operator.is_view or any(word in str(operator) for word in _AS_THEY_ARE):
            return operator(*args, **kwargs)
        written = 1 if dispatch.is_mutable(operator) else 0  # it must write to the operand itself, not to a wider copy
        rest, wide_kwargs = dispatch.map_leaves(widen, (args[written:], kwargs))
        found = operator(*args[:written], *rest, **wide_kwargs)
        return found if written else dispatch.map_leaves(widen, found)
