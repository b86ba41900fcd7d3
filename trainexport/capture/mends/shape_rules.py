"""The results' shapes, for operators whose own rules in ATen would pin every size, or take no symbolic one."""

from collections.abc import Callable

import torch
from torch import Tensor

from trainexport._torch import tracing

aten = torch.ops.aten


def _like_first(first: Tensor, *_: object, **__: object) -> Tensor:
    return first.new_empty(first.shape)


def _with_mask(first: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
    return _like_first(first), first.new_empty(first.shape, dtype=torch.bool)


RULES: dict[str, Callable[..., object]] = {
    "aten._standard_gamma_grad.default": _like_first,
    "aten._dirichlet_grad.default": _like_first,
    "aten.fake_quantize_per_tensor_affine_cachemask.default": _with_mask,
    "aten.fake_quantize_per_channel_affine_cachemask.default": _with_mask,
    "aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default": _with_mask,
}


def install() -> None:
    """From now on, traces use these rules."""
    for op, rule in RULES.items():
        _, name, overload = op.split(".")
        tracing.add_shape_rule(getattr(getattr(aten, name), overload), rule)
