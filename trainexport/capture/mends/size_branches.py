"""Stand-ins for the functions whose C++ reads sizes, so that a trace would hold only for some of them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainexport._torch import fakes
from trainexport.capture.decisions.decider import decider

_MOST_ROWS_WITHOUT_PRODUCT = 25
_BY_SIZE = "use_mm_for_euclid_dist_if_necessary"


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _BY_SIZE) -> Tensor:
    """With many rows eager uses a matrix product, which rounds very differently near a distance of 0."""
    if p == 2 and compute_mode == _BY_SIZE and min(x1.dim(), x2.dim()) >= 2:
        first, second = (each.shape[-2] > _MOST_ROWS_WITHOUT_PRODUCT for each in (x1, x2))
        many: Any = fakes.is_always_true(first) or fakes.is_always_true(second) or first | second
        if isinstance(many, torch.SymBool) and (answer := decider().truth_of_sizes(many)) is not None:
            many = answer
        uses_product = fakes.depends_on_data(many) or many
        compute_mode = "use_mm_for_euclid_dist" if uses_product else "donot_use_mm_for_euclid_dist"
    return torch.cdist(x1, x2, p, compute_mode)


class _PerChannelQuantised(torch.autograd.Function):
    """torch's own backward pass takes only fixed sizes."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, *options: object) -> Tensor:
        found, ctx.is_in_range = torch.ops.aten.fake_quantize_per_channel_affine_cachemask.default(input, *options)
        return found

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad * ctx.is_in_range, None, None, None, None, None


def fake_quantize_per_channel(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    return _PerChannelQuantised.apply(input, scale, zero_point, axis, quant_min, quant_max)


def _with_like_sizes(usual: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A loss's target says what size the data must have given its input, as after ``pad_packed_sequence``."""

    def loss(input: Tensor, target: Tensor, *args: object, **kwargs: object) -> Tensor:
        if input.dim() == target.dim() + 1 >= 2 and fakes.depends_on_data(input):
            for axis, size in zip((0, *range(2, input.dim())), target.shape, strict=True):
                if fakes.depends_on_data(input.shape[axis]) and not fakes.is_always_true(input.shape[axis] == size):
                    fakes.assume(input.shape[axis] == size)
                    input = input.index_select(axis, torch.arange(size))  # so that the graph has one name for both
        return usual(input, target, *args, **kwargs)

    return loss


STAND_INS: dict[Callable, Callable] = {
    torch.cdist: cdist,
    torch.fake_quantize_per_channel_affine: fake_quantize_per_channel,
    **{usual: _with_like_sizes(usual) for usual in (F.cross_entropy, F.nll_loss)},
}
