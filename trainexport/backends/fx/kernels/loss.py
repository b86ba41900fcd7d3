"""The output projection, cross-entropy and their gradients, a part at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trainexport.analysis.loss_head import MANY_CLASSES, Gradient
from trainexport.backends.fx.kernels.cuda import loss as gpu_loss
from trainexport.backends.fx.kernels.products import large_product
from trainexport.execution.operators import implements
from trainexport.ops.definitions.packed import unpack
from trainexport.passes.chunked_loss import BLOCK_CLASSES, LINEAR_CROSS_ENTROPY, PACKED_CROSS_ENTROPY, chunk_rows

Results = tuple[Tensor, ...]


def _on_counted_rows(
    kernel: Callable[[Tensor, Tensor], Results], hidden: Tensor, target: Tensor, ignored: int, wanted: Sequence[str]
) -> Results:
    """The kernel without the rows whose label is ignored. One that is not finite stays, as it spoils eager's gradients.

    On a GPU, finding those rows would make the host wait.
    """
    if not hidden.is_cpu:
        return kernel(hidden, target)
    kept = ((target != ignored) | ~hidden.sum(1).isfinite()).nonzero().squeeze(1)
    if len(kept) == len(target):
        return kernel(hidden, target)
    loss, *gradients = kernel(hidden.index_select(0, kept), target.index_select(0, kept))
    if "hidden" in wanted:
        position = wanted.index("hidden")
        gradients[position] = hidden.new_zeros(hidden.shape).index_copy_(0, kept, gradients[position])
    return loss, *gradients


def _labels(target: Tensor, ignore_index: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """As columns: whether each row counts, a class for it that exists, and its share of the mean."""
    counted = (target != ignore_index).unsqueeze(1)
    return counted, target.unsqueeze(1).long() * counted, counted.to(dtype) / counted.sum().clamp(min=1)


@implements(LINEAR_CROSS_ENTROPY)
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, wanted: Sequence[Gradient]
) -> Results | Tensor:
    """The mean loss of ``hidden @ weight + bias``, and then each gradient that is ``wanted``."""

    def kernel(rows: Tensor, labels: Tensor) -> Results:
        return _by_rows(rows, weight, bias, labels, ignore_index, wanted)

    if not hidden.is_cpu:
        found = gpu_loss.by_rows(hidden, weight, bias, target, ignore_index, wanted)
        return found if wanted else found[0]
    if weight.shape[1] < MANY_CLASSES:
        return kernel(hidden, target)
    found = _on_counted_rows(kernel, hidden, target, ignore_index, wanted)
    return found if wanted else found[0]


def _by_rows(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, wanted: Sequence[Gradient]
) -> Results:
    rows, classes = hidden.shape[0], weight.shape[1]
    counted, labels, shares = _labels(target, ignore_index, hidden.dtype)
    picked, step = hidden.new_empty(rows, 1), chunk_rows(rows, classes * hidden.element_size())
    shapes = {"hidden": hidden.shape, "weight": weight.shape, "transposed": weight.shape[::-1], "bias": (1, classes)}
    found = {kind: hidden.new_empty(shapes[kind]) if rows else hidden.new_zeros(shapes[kind]) for kind in wanted}
    for start in range(0, rows, step):
        length = min(step, rows - start)
        part, label, share = (each.narrow(0, start, length) for each in (hidden, labels, shares))
        logits = large_product(part, weight, bias)
        logits.sub_(logits.amax(1, keepdim=True))
        own = logits.gather(1, label)
        total = logits.exp_().sum(1, keepdim=True)
        torch.sub(total.log(), own, out=picked.narrow(0, start, length))
        # The gradient is `grad * scale`. Scaling the narrow matrices saves a pass over the wide one.
        grad, scale = logits.scatter_add_(1, label, -total), share / total
        for kind, result in found.items():
            if kind == "hidden":
                torch.mul(large_product(grad, weight.t()), scale, out=result.narrow(0, start, length))
                continue
            narrow = scale if kind == "bias" else part * scale
            factors = (grad.t(), narrow) if kind == "transposed" else (narrow.t(), grad)
            if length == rows:
                found[kind] = large_product(*factors)
            else:
                result.addmm_(*factors, beta=1 if start else 0)
        del logits, grad  # before the next chunk's are made
    return picked.masked_fill_(~counted, 0.0).sum() / counted.sum(), *(found[kind] for kind in wanted)


@implements(PACKED_CROSS_ENTROPY)
def packed_cross_entropy(
    hidden: Tensor, codes: Tensor, scales: Tensor | None, minimums: Tensor | None, bits: int, bias: Tensor | None,
    target: Tensor, ignore_index: int, wanted: Sequence[Gradient],
) -> Results | Tensor:  # fmt: skip
    """The same with a packed weight of one row for each class. Only the gradient of ``hidden`` can be wanted."""

    def weight_rows(classes: slice | Tensor) -> Tensor:
        ranges = [None if each is None else each[classes] for each in (scales, minimums)]
        return unpack(codes[classes], ranges[0], ranges[1], bits, hidden.shape[1], hidden.dtype)

    def kernel(rows: Tensor, labels: Tensor) -> Results:
        return _by_classes(rows, weight_rows, len(codes), bias, labels, ignore_index, bool(wanted))

    found = _on_counted_rows(kernel, hidden, target, ignore_index, wanted)
    return found if wanted else found[0]


def _by_classes(
    hidden: Tensor, weight_rows: Callable[[slice | Tensor], Tensor], classes: int, bias: Tensor | None, target: Tensor,
    ignore_index: int, has_gradient: bool,
) -> Results:  # fmt: skip
    """A softmax in one pass. The sums so far are relative to the largest logit so far, and shrink when that grows.

    A row's gradient is the mean of the weight's rows under the softmax, less the row of its label.
    """
    counted, labels, shares = _labels(target, ignore_index, hidden.dtype)
    top = hidden.new_full(labels.shape, torch.finfo(hidden.dtype).min)
    own, total, mixed = torch.zeros_like(top), torch.zeros_like(top), hidden.new_zeros(hidden.shape)
    for start in range(0, classes, BLOCK_CLASSES):
        block = slice(start, start + BLOCK_CLASSES)
        weight = weight_rows(block)
        logits = large_product(hidden, weight.t(), None if bias is None else bias[block])
        own = torch.where(labels >= start, logits.gather(1, (labels - start).clamp_(0, len(weight) - 1)), own)
        before, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
        shrink, odds = (before - top).exp_(), logits.sub_(top).exp_()
        total = total * shrink + odds.sum(1, keepdim=True)
        if has_gradient:
            mixed.mul_(shrink).add_(large_product(odds, weight))
    loss = (total.log() - (own - top)).masked_fill_(~counted, 0.0).sum() / counted.sum()
    return (loss, mixed.div_(total).sub_(weight_rows(labels.squeeze(1))).mul_(shares)) if has_gradient else (loss,)
