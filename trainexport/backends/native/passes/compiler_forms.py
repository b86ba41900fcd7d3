"""Pass, for the native path on the CPU: operators in the form that Inductor makes the best loops of."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from trainexport.analysis import tiling
from trainexport.backends.fx.passes import chunked_loss
from trainexport.backends.fx.passes.onednn_products import large_product
from trainexport.execution import operators
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node, Value

_TINY_MATRIX, _SHORT_SIDE = 512, 128  # elements
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def sigmoid_gelu(self: Tensor, approximate: str) -> Tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which costs a third as much."""
    return self * torch.sigmoid(self * (_LINEAR + _CUBIC * self * self))


def sigmoid_gelu_backward(grad_output: Tensor, self: Tensor, approximate: str) -> Tensor:
    # From the other side, so that Inductor computes the gate again, and does not keep the forward's in memory.
    rest = torch.sigmoid(self * (-_LINEAR - _CUBIC * self * self))
    return grad_output * (1 - rest) * (1 + self * rest * (_LINEAR + 3 * _CUBIC * self * self))


def hardtanh_backward(grad_output: Tensor, self: Tensor, min_val: float, max_val: float) -> Tensor:
    """This and the next two are as ATen's kernels have them. Inductor's own forms differ at NaN or at -0.0."""
    return torch.where((self > min_val) & (self < max_val), grad_output, 0.0)


def hardswish_backward(grad_output: Tensor, self: Tensor) -> Tensor:
    return torch.where(self <= -3, 0.0, torch.where(self >= 3, grad_output, grad_output * (self / 3 + 0.5)))


def inverse_root(self: Tensor, exponent: float) -> Tensor:
    return self.rsqrt()


def _rows(images: Tensor) -> Tensor:
    """``[rows, width, channels]``. Summing each row first reads the images once, in order, on every thread."""
    return images.permute(0, 2, 3, 1).flatten(0, 1)


def _as_images(rows: Tensor, like: Tensor) -> Tensor:
    return rows.reshape(like.shape[0], *like.shape[2:], like.shape[1]).permute(0, 3, 1, 2)


def batch_norm_by_rows(
    input: Tensor, weight: Tensor, bias: Tensor, running_mean: Tensor, running_var: Tensor,
    training: bool, momentum: float, eps: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    rows = _rows(input)
    width, count = rows.shape[1], rows.shape[0] * rows.shape[1]
    means = rows.sum(1) / width
    within = (rows - means.unsqueeze(1)).square().sum(1)
    mean = means.mean(0)
    squares = (within + (means - mean).square() * width).sum(0)
    scale = (squares / count + eps).rsqrt()
    moved = (
        old * (1 - momentum) + new * momentum
        for old, new in ((running_mean, mean), (running_var, squares / (count - 1)))
    )
    return _as_images((rows - mean) * (scale * weight) + bias, input), mean, scale, *moved


def batch_norm_backward_by_rows(
    grad_out: Tensor, input: Tensor, weight: Tensor, save_mean: Tensor, save_invstd: Tensor, **unused: Any
) -> tuple[Tensor, ...]:
    grads, centred = _rows(grad_out), _rows(input) - save_mean
    total, along = grads.sum(1).sum(0), (grads * centred).sum(1).sum(0) * save_invstd
    count = grads.shape[0] * grads.shape[1]
    found = (grads - total / count - centred * (along * save_invstd / count)) * (save_invstd * weight)
    return _as_images(found, input), along, total


def tiled_max_pool(self: Tensor, kernel_size: Sequence[int], **unused: Any) -> tuple[Tensor, Tensor]:
    """The second result is each maximum's place in its window, as a float, which only the form below reads."""
    tiles = self.permute(0, 2, 3, 1).unflatten(2, (-1, kernel_size[-1])).unflatten(1, (-1, kernel_size[0]))
    best, *others = (cell for row in tiles.unbind(2) for cell in row.unbind(3))
    place = torch.zeros_like(best)
    for number, cell in enumerate(others, 1):
        wins = (cell > best) | (cell != cell)  # as in ATen: the first of equals, and the last NaN
        best, place = torch.maximum(best, cell), place.masked_fill(wins, number)
    return best.permute(0, 3, 1, 2), place


def tiled_max_pool_backward(grad_output: Tensor, kernel_size: Sequence[int], indices: Tensor, **unused: Any) -> Tensor:
    grad, place = (each.unsqueeze(3).unsqueeze(2) for each in (grad_output.permute(0, 2, 3, 1), indices))
    places = torch.arange(kernel_size[0] * kernel_size[-1], dtype=place.dtype).reshape(-1, 1, kernel_size[-1], 1)
    return torch.where(place == places, grad, 0.0).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def whole_linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, wanted: Sequence[str]
) -> tuple[Tensor, ...]:
    """In one piece, as a functional graph cannot add to a gradient in place. It takes one exponential, not two."""
    logits = large_product(hidden, weight, bias)
    counted, top = (target != ignore_index).unsqueeze(1), logits.amax(1, keepdim=True)
    labels, count, weights = target * counted.squeeze(1), counted.sum(), (logits - top).exp()
    # Computed apart, so that nothing reads the logits after their exponentials could take their place.
    own = (hidden * weight.t()[labels]).sum(1, keepdim=True) + (0 if bias is None else bias[labels].unsqueeze(1))
    total = weights.sum(1, keepdim=True)
    loss = torch.where(counted, total.log() + (top - own), 0.0).sum() / count
    grad, scale = weights.scatter_add(1, labels.unsqueeze(1), -total), counted / (count.clamp(min=1) * total)
    scaled = hidden * scale
    factors = {"weight": (scaled.t(), grad), "transposed": (grad.t(), scaled), "bias": (scale.t(), grad)}
    return loss, *(
        large_product(grad, weight.t()) * scale if kind == "hidden" else large_product(*factors[kind])
        for kind in wanted
    )


def product(self: Tensor, mat2: Tensor) -> Tensor:
    """With a tiny matrix among the three, plain loops end before a call of the BLAS has begun."""
    sizes = (*self.shape, mat2.shape[1])
    static = [size for size in sizes if isinstance(size, int)]
    small = any(math.prod(pair) <= _TINY_MATRIX for pair in itertools.combinations(static, 2))
    small = small and max(static) <= _SHORT_SIDE
    return (self.unsqueeze(2) * mat2).sum(1) if small else self @ mat2


def product_then_bias(self: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    """addmm first copies the bias into every row. As an addition, it joins the loop that comes next."""
    return product(mat1, mat2) + self


def _is_unscaled(node: Node, values: Mapping[str, Value]) -> bool:
    return not node.args.keys() & {"alpha", "beta"}


def _is_inverse_root(node: Node, values: Mapping[str, Value]) -> bool:
    return node.args["exponent"] == -0.5


def _is_tanh(node: Node, values: Mapping[str, Value]) -> bool:
    return node.args.get("approximate") == "tanh"


def _trains_on_images(node: Node, values: Mapping[str, Value]) -> bool:
    shape = values[node.ref("input")].dims
    affine = node.args["weight"] and node.args.get("bias", True) and node.args.get("training", node.args.get("train"))
    return bool(affine) and len(shape) == 4 and all(isinstance(size, int) and size >= 8 for size in shape[1:])


_FORMS = {
    op: (operators.kernel(form), suits)
    for op, form, suits in (
        ("aten.mm.default", product, None),
        ("aten.addmm.default", product_then_bias, _is_unscaled),
        ("aten.gelu.default", sigmoid_gelu, _is_tanh),
        ("aten.gelu_backward.default", sigmoid_gelu_backward, _is_tanh),
        ("aten.hardtanh_backward.default", hardtanh_backward, None),
        ("aten.hardswish_backward.default", hardswish_backward, None),
        ("aten.pow.Tensor_Scalar", inverse_root, _is_inverse_root),
        ("aten._native_batch_norm_legit_functional.default", batch_norm_by_rows, _trains_on_images),
        ("aten.native_batch_norm_backward.default", batch_norm_backward_by_rows, _trains_on_images),
        (tiling.POOL, tiled_max_pool, None),
        (tiling.UNPOOL, tiled_max_pool_backward, None),
        (chunked_loss.LINEAR_CROSS_ENTROPY, whole_linear_cross_entropy, None),
    )
}


def compiler_forms(graph: Graph) -> Graph:
    values, tiled = graph.values(), tiling.tiled_pools(graph)

    def rule(node: Node) -> list[Node] | None:
        if node.op not in _FORMS or node.values()[0].dtype != "float32":
            return None
        if node.op in (tiling.POOL, tiling.UNPOOL) and tiling.indices_of(node) not in tiled:
            return None
        form, suits = _FORMS[node.op]
        return [replace(node, op=form)] if suits is None or suits(node, values) else None

    return edit.rewrite(graph, rule)
