"""Stand-ins, while tracing, for the torch functions that a trace would get wrong or stop at."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainexport._torch import autograd, dispatch, modules, optim, reading, tracing
from trainexport.capture import failures
from trainexport.capture.mends import ctc, determinants, loss_scaling, packing, recurrent, size_branches, statistics
from trainexport.capture.mends.distributions import require
from trainexport.errors import BuildError

aten = torch.ops.aten


def assign_data(tensor: Tensor, value: Tensor) -> None:
    """``tensor.data = value``, which a trace would drop."""
    with torch.no_grad(), autograd.keeping_version(tensor):
        if not reading.share_memory(tensor, value):
            tensor.set_(value.detach())  # type: ignore[call-overload]


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Traced as it is, it gives a row of zeros for a class that is out of range, where eager raises."""
    if num_classes == -1:
        raise BuildError("one_hot without num_classes has a width that depends on the data. Pass num_classes.")
    require((tensor >= 0) & (tensor < num_classes), f"one_hot needs classes from 0 to {num_classes - 1}")
    return (tensor.unsqueeze(-1) == torch.arange(num_classes)).long()


def renormalize_rows(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """``embedding_renorm_``, which has no functional form."""
    with torch.no_grad():
        used = torch.zeros(weight.shape[0], dtype=torch.bool).index_fill(0, ids.reshape(-1).long(), True)
        norms = torch.linalg.vector_norm(weight, norm_type, 1)
        return weight.mul_(torch.where(used & (norms > max_norm), max_norm / (norms + 1e-7), 1.0).unsqueeze(1))


def embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, max_norm: float | None = None,
    norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Tensor:  # fmt: skip
    """``F.embedding``, with ``max_norm`` in operators that can be traced. Its gradient is always dense."""
    if max_norm is not None:
        renormalize_rows(weight, input, max_norm, norm_type)
    return F.embedding(input, weight, padding_idx, scale_grad_by_freq=scale_grad_by_freq)


def embedding_bag(
    input: Tensor, weight: Tensor, offsets: Tensor | None = None, max_norm: float | None = None, norm_type: float = 2,
    scale_grad_by_freq: bool = False, mode: str = "mean", sparse: bool = False,
    per_sample_weights: Tensor | None = None, include_last_offset: bool = False, padding_idx: int | None = None,
) -> Tensor:  # fmt: skip
    """A lookup and a reduction. The fused operator's backward has sizes that depend on the data."""
    rows = embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(-1)
    counted = torch.ones_like(input, dtype=torch.bool) if padding_idx is None else input != padding_idx % len(weight)
    if offsets is None:
        bags, bag = input.shape[0], torch.arange(input.shape[0]).unsqueeze(1).expand_as(input).flatten()
    else:
        ordered = (offsets[0] == 0) & (offsets.diff() >= 0).all() & (offsets[-1] <= input.shape[0])
        aten._assert_async.msg(ordered, "the offsets of an EmbeddingBag must rise from 0 to at most the input's length")
        bags = offsets.shape[0] - int(include_last_offset)
        bag = torch.bucketize(torch.arange(input.shape[0]), offsets, right=True) - 1
        counted, bag = counted & (bag < bags), bag.clamp(max=bags - 1)
    rows, counted = rows.flatten(0, -2), counted.reshape(-1, 1)
    zeros = rows.new_zeros(bags, rows.shape[1])
    counts = zeros[:, :1].index_add(0, bag, counted.to(rows.dtype))
    if mode == "max":
        spread, rows = bag.unsqueeze(1).expand_as(rows), rows.masked_fill(~counted, float("-inf"))
        return (zeros - float("inf")).scatter_reduce(0, spread, rows, "amax").masked_fill(counts == 0, 0.0)
    total = zeros.index_add(0, bag, rows.masked_fill(~counted, 0.0))
    return total if mode == "sum" else total / counts.clamp(min=1)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """torch's own backward pass takes only fixed sizes."""
    axes = []
    for length in size[2:]:
        offsets = (2 * torch.arange(length) - (length - 1)).to(theta.dtype)
        axes.append(offsets / (torch.sym_max(length - 1, 1) if align_corners else length))
    places = torch.meshgrid(*axes, indexing="ij")
    points = torch.stack([*places[::-1], torch.ones_like(places[0])], -1).flatten(0, -2)
    return torch.bmm(points.expand(theta.shape[0], -1, -1), theta.transpose(1, 2)).unflatten(1, size[2:])


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """torch's own backward pass pins the sizes."""
    values, chosen = torch.broadcast_tensors(input, mask)
    return values.flatten()[chosen.flatten()]


def to_sparse(*args: object, **kwargs: object) -> NoReturn:
    """A trace would lose the gradient that goes through it."""
    raise BuildError(f"It makes a sparse tensor. {failures.DENSE_ONLY}")


def cumulative_batch_norm(layer: Any, tensor: Tensor) -> Tensor:
    """BatchNorm with ``momentum=None``, whose own forward reads the batch count as a Python number."""
    if not layer.training:
        return type(layer).forward(layer, tensor)
    mean, variance = torch.zeros_like(layer.running_mean), torch.zeros_like(layer.running_var)
    found = F.batch_norm(tensor, mean, variance, layer.weight, layer.bias, True, 1.0, layer.eps)
    share = layer.num_batches_tracked.add_(1).reciprocal().to(mean.dtype)
    layer.running_mean.lerp_(mean, share)
    layer.running_var.lerp_(variance, share)
    return found


@contextlib.contextmanager
def mending_layers(module: nn.Module) -> Iterator[None]:
    """A context in which the layers that need a stand-in have one."""
    with contextlib.ExitStack() as stack:
        for layer in module.modules():
            stock = type(layer).forward is modules.BatchNorm.forward and "forward" not in vars(layer)
            if stock and layer.track_running_stats and layer.momentum is None:
                layer.forward = functools.partial(cumulative_batch_norm, layer)
                stack.callback(delattr, layer, "forward")
        yield


def deep_copy(tensor: Tensor, memo: dict[int, object]) -> Tensor:
    """``copy.deepcopy``, which would go for the tensor's memory."""
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, nn.Parameter):
        tracing.mark_as_parameter(copy)
    return copy


def _program_embedding(
    weight: Tensor, ids: Tensor, padding_idx: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Tensor:
    return embedding(ids, weight, None if padding_idx < 0 else padding_idx, None, 2.0, by_frequency, sparse)


def _program_embedding_bag(
    weight: Tensor, ids: Tensor, offsets: Tensor, by_frequency: bool = False, mode: int = 0, sparse: bool = False,
    *rest: Any,
) -> tuple[Tensor | None, ...]:  # fmt: skip
    reduction = ("sum", "mean", "max")[mode]
    return embedding_bag(ids, weight, offsets, None, 2.0, by_frequency, reduction, sparse, *rest), None, None, None


_STAND_INS: dict[Callable, Callable] = {
    Tensor.data.__set__: assign_data,  # type: ignore[attr-defined]
    Tensor.__deepcopy__: deep_copy,
    optim.unscale_gradients: loss_scaling.unscale,
    optim.update_loss_scale: loss_scaling.update_scale,
    F.affine_grid: affine_grid,
    aten.affine_grid_generator.default: affine_grid,
    **dict.fromkeys((torch.masked_select, Tensor.masked_select, aten.masked_select.default), masked_select),
    **dict.fromkeys((Tensor.to_sparse, Tensor.to_sparse_csr, Tensor.to_sparse_csc), to_sparse),
    F.one_hot: one_hot,
    aten.one_hot.default: one_hot,
    F.embedding: embedding,
    aten.embedding.default: _program_embedding,
    aten.embedding_renorm_.default: renormalize_rows,
    F.embedding_bag: embedding_bag,
    aten.embedding_bag.default: _program_embedding_bag,
    aten.embedding_bag.padding_idx: _program_embedding_bag,
    **ctc.STAND_INS,
    **determinants.STAND_INS,
    **packing.STAND_INS,
    **recurrent.STAND_INS,
    **size_branches.STAND_INS,
    **statistics.STAND_INS,
}


class StandIns(TorchFunctionMode):
    """A context that calls the stand-ins.

    Where the model reaches its own tensors by a list or a closure, it swaps in the ``traced`` ones, given by id.
    """

    def __init__(self, traced: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._traced = traced

    def swap(self, value: Any) -> Any:
        """What the trace uses in a value's place."""
        if type(value) is list or type(value) is tuple:
            return type(value)(map(self.swap, value))
        if not isinstance(value, Tensor) or tracing.is_traced(value):
            return value
        if id(value) in self._traced:
            return self._traced[id(value)]
        with dispatch.outside_modes():  # not the model's, so a constant: backward must not reach it
            return value.detach().cpu() if value.requires_grad or not value.is_cpu else value

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        swapped = {name: self.swap(value) for name, value in (kwargs or {}).items()}
        with failures.blaming(func):
            return _STAND_INS.get(func, func)(*map(self.swap, args), **swapped)
