"""Pass, for the native path on the CPU: operators in the form that Inductor makes the best loops of."""

import math

import torch
from msgspec.structs import replace
from torch import Tensor

from trainexport.artifact import edit
from trainexport.artifact.graph import Graph, Node
from trainexport.lowering import operators

_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def _gate(x: Tensor) -> Tensor:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which costs a third as much."""
    return torch.sigmoid(x * (_LINEAR + _CUBIC * x * x))


def sigmoid_gelu(self: Tensor, approximate: str) -> Tensor:
    return self * _gate(self)


def sigmoid_gelu_backward(grad_output: Tensor, self: Tensor, approximate: str) -> Tensor:
    # From the other side, so that Inductor computes the gate again, and does not keep the forward's in memory.
    rest = torch.sigmoid(self * (-_LINEAR - _CUBIC * self * self))
    return grad_output * (1 - rest) * (1 + self * rest * (_LINEAR + 3 * _CUBIC * self * self))


_FORMS = {
    "aten.gelu.default": operators.kernel(sigmoid_gelu),
    "aten.gelu_backward.default": operators.kernel(sigmoid_gelu_backward),
}


def compiler_forms(graph: Graph) -> Graph:
    def rule(node: Node) -> list[Node] | None:
        suits = node.op in _FORMS and node.args.get("approximate") == "tanh" and node.result.dtype == "float32"
        return [replace(node, op=_FORMS[node.op])] if suits else None

    return edit.rewrite(graph, rule)
