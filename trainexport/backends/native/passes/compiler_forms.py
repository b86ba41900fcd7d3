"""Pass, for the native path on the CPU: operators in the form that Inductor makes the best loops of."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trainexport import ops
from trainexport._torch import running
from trainexport.analysis.loss_head import MANY_CLASSES, Gradient
from trainexport.backends.fx.kernels.products import large_product
from trainexport.execution.operators import F, implements
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Node
from trainexport.passes.chunked_loss import LINEAR_CROSS_ENTROPY

Condition = Callable[[Node, Builder], bool]

_TINY_MATRIX, _SHORT_SIDE = 512, 128  # elements
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715
_FORMS: dict[str, tuple[str, Condition | None]] = {}


def _form(name: str, of: str, when: Condition | None = None) -> Callable[[F], F]:
    """Declare the kernel ``name``, which has the arguments and results of the operator ``of``, and stands for it."""
    kernel = ops.declare_kernel(name)
    _FORMS[of] = kernel, when
    return implements(kernel)


def _trains_on_images(node: Node, build: Builder) -> bool:
    shape = build.operand("input").dims
    is_affine = node.args["weight"] is not None and node.args.get("bias", True) is not None
    is_training = node.args.get("training") or node.args.get("train")
    is_large = len(shape) == 4 and all(isinstance(size, int) and size >= 8 for size in shape[1:])
    return is_affine and bool(is_training) and is_large


def _is_tanh(node: Node, build: Builder) -> bool:
    return node.args.get("approximate") == "tanh"


@_form("sigmoid_gelu", of="aten.gelu.default", when=_is_tanh)
def sigmoid_gelu(self: Tensor, approximate: str) -> Tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which costs a third as much."""
    return self * torch.sigmoid(self * (_LINEAR + _CUBIC * self * self))


@_form("sigmoid_gelu_backward", of="aten.gelu_backward.default", when=_is_tanh)
def sigmoid_gelu_backward(grad_output: Tensor, self: Tensor, approximate: str) -> Tensor:
    # From the other side, so that Inductor computes the gate again, and does not keep the forward's in memory.
    rest = torch.sigmoid(self * (-_LINEAR - _CUBIC * self * self))
    return grad_output * (1 - rest) * (1 + self * rest * (_LINEAR + 3 * _CUBIC * self * self))


@_form("hardtanh_backward", of="aten.hardtanh_backward.default")
def hardtanh_backward(grad_output: Tensor, self: Tensor, min_val: float, max_val: float) -> Tensor:
    """This and the next two are as ATen's kernels have them. Inductor's own forms differ at NaN or at -0.0."""
    return torch.where((self > min_val) & (self < max_val), grad_output, 0.0)


@_form("hardswish_backward", of="aten.hardswish_backward.default")
def hardswish_backward(grad_output: Tensor, self: Tensor) -> Tensor:
    return torch.where(self <= -3, 0.0, torch.where(self >= 3, grad_output, grad_output * (self / 3 + 0.5)))


@_form("inverse_root", of="aten.pow.Tensor_Scalar", when=lambda node, _: node.args["exponent"] == -0.5)
def inverse_root(self: Tensor, exponent: float) -> Tensor:
    return self.rsqrt()


def _rows(images: Tensor) -> Tensor:
    """``[rows, width, channels]``. Summing each row first reads the images once, in order, on every thread."""
    return images.permute(0, 2, 3, 1).flatten(0, 1)


def _as_images(rows: Tensor, like: Tensor) -> Tensor:
    return rows.reshape(like.shape[0], *like.shape[2:], like.shape[1]).permute(0, 3, 1, 2)


@_form("batch_norm_by_rows", of="aten._native_batch_norm_legit_functional.default", when=_trains_on_images)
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
    statistics = ((running_mean, mean), (running_var, squares / (count - 1)))
    output = _as_images((rows - mean) * (scale * weight) + bias, input)
    return output, mean, scale, *(old * (1 - momentum) + new * momentum for old, new in statistics)


@_form("batch_norm_backward_by_rows", of="aten.native_batch_norm_backward.default", when=_trains_on_images)
def batch_norm_backward_by_rows(
    grad_out: Tensor, input: Tensor, weight: Tensor, save_mean: Tensor, save_invstd: Tensor, **unused: object
) -> tuple[Tensor, ...]:
    grads, centred = _rows(grad_out), _rows(input) - save_mean
    total, along = grads.sum(1).sum(0), (grads * centred).sum(1).sum(0) * save_invstd
    count = grads.shape[0] * grads.shape[1]
    found = (grads - total / count - centred * (along * save_invstd / count)) * (save_invstd * weight)
    return _as_images(found, input), along, total


def _has_few_classes(node: Node, build: Builder) -> bool:
    return int(build.operand("weight").dims[1]) < MANY_CLASSES


@_form("whole_linear_cross_entropy", of=LINEAR_CROSS_ENTROPY, when=_has_few_classes)
def whole_linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, wanted: Sequence[Gradient]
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


def _is_over_dynamic_axes(node: Node, build: Builder) -> bool:
    shape = build.operand("self").dims
    return "dtype" not in node.args and bool(shape) and any(isinstance(shape[n], str) for n in node.integers("dim"))


@_form("short_sum", of="aten.sum.dim_IntList", when=_is_over_dynamic_axes)
def short_sum(self: Tensor, dim: list[int], keepdim: bool = False) -> Tensor:
    """A sum of dynamic length stays accurate by chunks, which allocate. For a short one, float64 costs less."""
    terms = math.prod(self.shape[axis] for axis in dim)
    if isinstance(terms, int) or running.likely_size(terms) > _SHORT_SIDE:
        return self.sum(dim, keepdim)
    return self.sum(dim, keepdim, dtype=torch.float64).float()


@_form("product", of="aten.mm.default")
def product(self: Tensor, mat2: Tensor) -> Tensor:
    """With a tiny matrix among the three, plain loops end before a call of the BLAS has begun."""
    sizes = (*self.shape, mat2.shape[1])
    static = [size for size in sizes if isinstance(size, int)]
    small = any(math.prod(pair) <= _TINY_MATRIX for pair in itertools.combinations(static, 2))
    small = small and max(static) <= _SHORT_SIDE
    return short_sum(self.unsqueeze(2) * mat2, [1]) if small else self @ mat2


@_form("product_then_bias", of="aten.addmm.default", when=lambda node, _: not node.args.keys() & {"alpha", "beta"})
def product_then_bias(self: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    """addmm first copies the bias into every row. As an addition, it joins the loop that comes next."""
    return product(mat1, mat2) + self


def compiler_forms(graph: Graph) -> Graph:
    """Ensures that each float32 node that has a form here calls it."""
    build = Builder(graph)

    def rule(node: Node) -> list[Node] | None:
        if node.op not in _FORMS or node.values()[0].dtype != "float32":
            return None
        kernel, suits = _FORMS[node.op]
        return [build.instead(kernel, node.args)] if suits is None or suits(node, build) else None

    return build.rewrite(rule)
