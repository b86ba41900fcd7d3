"""The output projection, cross-entropy and their gradients on a GPU: eager's own kernels, on large chunks of rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainexport._torch import cuda_kernels
from trainexport.analysis.loss_head import Gradient
from trainexport.passes.chunked_loss import chunk_rows

CHUNK_BYTES = 512 << 20  # each chunk reads the whole weight, and adds to its whole gradient
_MEAN, _SUM = 1, 2


def by_rows(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, wanted: Sequence[Gradient]
) -> tuple[Tensor, ...]:
    """The mean loss of ``hidden @ weight + bias``, and then each gradient that is ``wanted``."""
    aten, rows, classes = torch.ops.aten, hidden.shape[0], weight.shape[1]
    step = chunk_rows(rows, classes * hidden.element_size(), CHUNK_BYTES)
    count, one = (target != ignore_index).sum(dtype=hidden.dtype), hidden.new_ones(())
    shapes = {"hidden": hidden.shape, "weight": weight.shape, "transposed": weight.shape[::-1], "bias": (1, classes)}
    found, losses = {kind: hidden.new_empty(shapes[kind]) for kind in wanted}, []
    for start in range(0, max(rows, 1), step):
        part, labels = (each.narrow(0, start, min(step, rows - start)) for each in (hidden, target))
        log_odds = (part @ weight if bias is None else torch.addmm(bias, part, weight)).log_softmax(1)
        losses.append(aten.nll_loss_forward(log_odds, labels, None, _SUM, ignore_index)[0])
        if not wanted:
            continue
        grad = aten.nll_loss_backward(one, log_odds, labels, None, _MEAN, ignore_index, count)
        grad = cuda_kernels.log_softmax_backward(grad, log_odds, 1, hidden.dtype)
        for kind, result in found.items():
            if kind == "hidden":
                torch.mm(grad, weight.t(), out=result.narrow(0, start, len(part)))
            else:
                left = part.new_ones(len(part), 1) if kind == "bias" else part
                factors = (grad.t(), left) if kind == "transposed" else (left.t(), grad)
                result.addmm_(*factors, beta=1 if start else 0)
        del log_odds, grad  # before the next chunk's are made
    return sum(losses[1:], losses[0]) / count, *found.values()
