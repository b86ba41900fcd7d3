"""Running either side in float64, to tell rounding from error."""

from typing import Any

import torch

from trainexport._torch import tracing

_WIDER = {
    torch.float16: torch.float64, torch.bfloat16: torch.float64, torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}  # fmt: skip
# These read bits, or have kernels for float32 alone.
_AS_THEY_ARE = ("view.dtype", "fake_quant", "fused_moving_avg", "trainexport.uniform")


def widen(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    return value.to(_WIDER[value.dtype]) if isinstance(value, torch.Tensor) and value.dtype in _WIDER else value


class InFloat64(tracing.TorchDispatchMode):
    """Widens every operand and every dtype that is asked for, so that ``.float()`` and autocast round nothing."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or any(word in str(func) for word in _AS_THEY_ARE):
            return func(*args, **kwargs)
        written = 1 if func._schema.is_mutable else 0
        rest, kwargs = tracing.pytree.tree_map(widen, (args[written:], kwargs))
        found = func(*args[:written], *rest, **kwargs)
        return found if written else tracing.pytree.tree_map(widen, found)
