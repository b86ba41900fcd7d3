"""Every private torch name that the kernels for a GPU rely on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.cuda import jiterator

_aten = torch.ops.aten

efficient_attention = _aten._scaled_dot_product_efficient_attention.default
efficient_attention_backward = _aten._scaled_dot_product_efficient_attention_backward.default
flash_attention = _aten._scaled_dot_product_flash_attention.default
flash_attention_backward = _aten._scaled_dot_product_flash_attention_backward.default
batch_norm = _aten._batch_norm_impl_index.default
batch_norm_backward = _aten._batch_norm_impl_index_backward.default
flatten_recurrent_weights = _aten._cudnn_rnn_flatten_weight.default
recurrent = _aten._cudnn_rnn.default
recurrent_backward = _aten._cudnn_rnn_backward.default
log_softmax_backward = _aten._log_softmax_backward_data.default


def for_each(name: str, with_scalar: bool = False) -> Callable[..., Any]:
    """The operator that does ``torch.NAME`` to each tensor of a list.

    Its usual binding would read a scalar tensor on the host, and so wait for the GPU.
    """
    return getattr(_aten, f"_foreach_{name}").Tensor if with_scalar else getattr(torch, f"_foreach_{name}")


def compile_elementwise(code: str, outputs: int, **defaults: float) -> Callable[..., Any]:
    """A kernel from a C++ function template, which NVRTC compiles at its first call. That needs no CUDA toolkit.

    All its tensors are cast to one dtype. With several outputs, the function takes them last, by reference.
    """
    if outputs == 1:
        return jiterator._create_jit_fn(code, **defaults)
    return jiterator._create_multi_output_jit_fn(code, outputs, **defaults)


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index]


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """A context in which the GPU's own generator starts from this seed. Afterwards it is as it was."""
    generator = _generator(device)
    before = generator.get_state()
    try:
        generator.manual_seed(seed)
        yield
    finally:
        generator.set_state(before)
