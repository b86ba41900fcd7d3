"""Arithmetic and memory traffic, counted from a stored graph's shapes."""

import math
from collections.abc import Mapping

from trainexport import ops
from trainexport.ir import sizes
from trainexport.ir.graph import Graph, Node, Ref, Value, bare_dims


def is_view(node: Node) -> bool:
    return ops.traits(node.op).view_of is not None


class Sizes:
    """A graph's values at given dimensions. One that depends on the data is taken to be as large as the batch."""

    def __init__(self, graph: Graph, dims: Mapping[str, int]) -> None:
        self.values = graph.values()
        names = [name for value in self.values.values() for _, name in bare_dims(value)]
        names += [name for name, value in self.values.items() if value.shape is None]
        self.dims = dict.fromkeys(names, next(iter(dims.values()), 1)) | dict(dims)

    def shape(self, value: Value) -> list[int]:
        return [int(sizes.evaluate(size, self.dims)) for size in value.dims]

    def of(self, node: Node, argument: str) -> list[int]:
        return self.shape(self.values[node.ref(argument)])

    def operands(self, node: Node) -> list[Value]:
        return [self.values[atom.name] for atom in node.atoms() if isinstance(atom, Ref)]

    def flops(self, node: Node) -> int:
        """Exact for the products inside an operator. One that has none counts one for each element."""
        row = ops.traits(node.op)
        match row.cost:
            case "free":
                return 0
            case "product":
                *_, left, _right = (name for name, each in row.parameters.items() if each.kind == "Tensor")
                return 2 * node.result.size(self.dims) * self.of(node, left)[-1]
            case "convolution":
                return _convolution(self, node)
            case "attention":
                return _attention(self, node)
            case "recurrent":
                return _recurrent(self, node)
            case "grouped":
                _, first, second = map(self.shape, self.operands(node))
                return 2 * math.prod(first) * second[-1]
            case "lookup":
                return node.result.size(self.dims)
            case "elements" | "heavy":
                return max(value.size(self.dims) for value in (*node.values(), *self.operands(node)))

    def traffic(self, node: Node) -> int:
        """The bytes of its operands and results."""
        if ops.traits(node.op).cost == "free":
            return 0
        return sum(value.bytes(self.dims) for value in (*node.values(), *self.operands(node)))


def _convolution(at: Sizes, node: Node) -> int:
    backward = "grad_output" in node.args
    output = at.of(node, "grad_output") if backward else at.shape(node.result)
    places = math.prod(at.of(node, "input") if node.args["transposed"] else output)
    # The gradients of the input and of the weight each cost as much as the forward pass.
    passes = sum(result is not None for result in node.results[:2]) if backward else 1
    return 2 * passes * places * math.prod(at.of(node, "weight")[1:])


def _attention(at: Sizes, node: Node) -> int:
    products = 5 if "grad" in node.args else 2
    return 2 * products * math.prod(at.of(node, "query")) * at.of(node, "key")[2]


def _recurrent(at: Sizes, node: Node) -> int:
    """Each matrix is applied once for each time and row. Its gradient and its operand's each cost as much."""
    weights = node.args["weights"]
    assert isinstance(weights, tuple)
    shapes = [at.shape(at.values[each.name]) for each in weights if isinstance(each, Ref)]
    passes = 2 if "grads" in node.args else 1
    return 2 * passes * math.prod(at.of(node, "input")[:2]) * sum(math.prod(each) for each in shapes if len(each) == 2)
