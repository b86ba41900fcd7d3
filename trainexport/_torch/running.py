"""Every private torch name that loading and running an artifact relies on."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

_C: Any = torch._C
Schema = torch.FunctionSchema
EXTENSION_FILE: str = _C.__file__

_ABOVE_KERNELS = _C.DispatchKeySet(_C.DispatchKey.AutogradFunctionality)
for _key in ("AutogradOther", "AutogradNestedTensor", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA"):
    _ABOVE_KERNELS = _ABOVE_KERNELS | _C.DispatchKeySet(getattr(_C.DispatchKey, _key))

fused_adam: Callable[..., None] = torch._fused_adam_
fused_adamw: Callable[..., None] = torch._fused_adamw_
fused_sgd: Callable[..., None] = torch._fused_sgd_
autocast_is_on: Callable[[], bool] = _C._is_any_autocast_enabled
function_mode_is_on: Callable[[], bool] = _C._is_torch_function_mode_enabled
no_function_modes: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction
copy_each: Callable[..., object] = torch._foreach_copy_
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def kernels_only() -> AbstractContextManager[None]:
    """A context in which operators skip autograd and the caller's autocast.

    Unlike ``inference_mode``, it leaves results as ordinary tensors.
    """
    return _C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS)


def onednn_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left, right.t(), None, "none", [], "")


def likely_size(size: int | torch.SymInt) -> int:
    """The size or, while a compiler traces, the example's. It assumes nothing, so it may decide only about speed."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def schema_of(overload: torch._ops.OpOverload) -> Schema:
    return overload._schema


def direct_call(overload: Callable[..., Any]) -> Callable[..., Any]:
    """An ATen overload without its Python wrapper."""
    assert isinstance(overload, torch._ops.OpOverload)
    return overload._op


def python_binding(name: str) -> Callable[..., Any]:
    """The generated binding behind ``torch.NAME``, which parses arguments faster than ``torch.ops`` does."""
    return next(getattr(home, name) for home in (_C._VariableFunctions, _C._nn, _C.TensorBase) if hasattr(home, name))


def load_native(path: str, device_index: int) -> Any:
    """An AOTInductor package, opened without importing Inductor or looking for a compiler."""
    return _C._aoti.AOTIModelPackageLoader(path, "model", True, 1, device_index)


def epoch_of(scheduler: Any) -> int:
    """A ChainedScheduler keeps no count of its own."""
    return int(scheduler.last_epoch) if hasattr(scheduler, "last_epoch") else epoch_of(scheduler._schedulers[0])


def refresh_last_lr(scheduler: torch.optim.lr_scheduler.LRScheduler) -> None:
    """Make ``get_last_lr`` give the rates that the optimizer has now."""
    scheduler._last_lr = [copy.deepcopy(group["lr"]) for group in scheduler.optimizer.param_groups]


def has_fast_bfloat16() -> bool:
    """Whether this processor multiplies in bfloat16 itself. oneDNN also says so of those on which it emulates that."""
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return bool(torch.cpu._is_avx512_bf16_supported())
    return torch.backends.mkldnn.is_available() and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
