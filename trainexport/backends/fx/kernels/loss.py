"""The output projection, cross-entropy and their gradients, a few rows at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainexport.analysis.loss_head import Gradient
from trainexport.backends.fx.kernels.products import large_product
from trainexport.backends.fx.passes.chunked_loss import LINEAR_CROSS_ENTROPY, chunk_rows
from trainexport.execution.operators import implements


@implements(LINEAR_CROSS_ENTROPY)
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, wanted: Sequence[Gradient]
) -> tuple[Tensor, ...]:
    """The mean loss of ``hidden @ weight + bias``, and then each gradient that is ``wanted``."""
    rows, classes = hidden.shape[0], weight.shape[1]
    counted = (target != ignore_index).unsqueeze(1)
    labels, count = target.unsqueeze(1) * counted, counted.sum()
    shares = counted.to(hidden.dtype) / count.clamp(min=1)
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
            elif kind == "transposed":
                result.addmm_(grad.t(), part * scale, beta=1 if start else 0)
            else:
                result.addmm_((scale if kind == "bias" else part * scale).t(), grad, beta=1 if start else 0)
        del logits, grad  # before the next chunk's are made
    return picked.masked_fill_(~counted, 0.0).sum() / count, *(found[kind] for kind in wanted)
