"""The casts of CUDA's autocast, for CPU tensors.

The lists are those of ``ATen/autocast_mode.h``. An operator that the CPU's autocast knows keeps torch's own kernel:
that casts as CUDA's does, or else to float32.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from trainexport._torch import dispatch

Policy = Literal["lower", "float32", "float32 by default", "widest"]
_C: Any = torch._C
_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU)
_BELOW_AUTOCAST = _C._dispatch_keyset_full_after(_C.DispatchKey.AutocastCPU)

OPERATORS: dict[Policy, str] = {
    "lower": """
        _convolution.deprecated _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
        conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm
        baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
        rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention
    """,
    "float32": """
        acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
        pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim
        nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
        hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
        multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits
        dist pdist cdist renorm logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
        _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
        _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
    """,
    "float32 by default": """
        prod prod.dim_int prod.dim_Dimname softmax.int softmax.Dimname log_softmax.int log_softmax.Dimname cumprod
        cumprod.dimname cumsum cumsum.dimname linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord sum
        sum.dim_IntList sum.dim_DimnameList norm.Scalar norm.ScalarOpt_dim norm.names_ScalarOpt_dim
    """,
    "widest": "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add",
}


def _is_eligible(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype is not torch.float64


def _dtype_for(
    policy: Policy, operator: dispatch.Overload, args: dispatch.Args, kwargs: dispatch.Kwargs
) -> torch.dtype | None:
    """What a call's operands are cast to, if anything."""
    lower = torch.get_autocast_dtype("cpu")
    if policy == "lower":
        return lower
    if policy == "widest":
        found = {each.dtype for each in dispatch.tensors_in((args, kwargs)) if _is_eligible(each)}
        return lower if found == {lower} else torch.float32
    if policy == "float32 by default" and dispatch.by_name(operator, args, kwargs).get("dtype") is not None:
        return None
    return torch.float32


def _kernel(
    policy: Policy, operator: dispatch.Overload, applies: Callable[[], bool], keys: Any, /, *args: Any, **kwargs: Any
) -> object:
    with _C.DisableTorchFunction():  # the function modes have seen this call
        if not applies():
            return operator.redispatch(keys & _BELOW_AUTOCAST, *args, **kwargs)
        with _C._ExcludeDispatchKeyGuard(_AUTOCAST):
            if dtype := _dtype_for(policy, operator, args, kwargs):
                args, kwargs = dispatch.map_leaves(lambda v: v.to(dtype) if _is_eligible(v) else v, (args, kwargs))
            return operator(*args, **kwargs)


def _is_cast_only_on_cuda(name: str) -> bool:
    """Each torch release lacks a few of the listed operators, or does not cast them."""
    has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, f"aten::{name}")
    return _C._dispatch_has_kernel(f"aten::{name}") and has_kernel("AutocastCUDA") and not has_kernel("AutocastCPU")


@contextlib.contextmanager
def casting_as_cuda(applies: Callable[[], bool]) -> Iterator[None]:
    """A context in which the CPU's autocast also makes CUDA's casts, whenever ``applies()``."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for policy, names in OPERATORS.items():
            for name in filter(_is_cast_only_on_cuda, names.split()):
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                kernel = functools.partial(_kernel, policy, operator, applies)
                library.impl(name, kernel, "AutocastCPU", with_keyset=True)
        yield
