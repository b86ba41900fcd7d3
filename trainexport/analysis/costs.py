"""Arithmetic and memory traffic, counted from a stored graph's shapes."""

import math
from collections.abc import Callable, Mapping

from trainexport.ir import sizes
from trainexport.ir.graph import Graph, Node, Ref, Value, bare_dims

_VIEWS = """
    t transpose permute reshape expand unsqueeze squeeze select slice split split_with_sizes unbind diagonal unfold
    view view_as_real view_as_complex contiguous
""".split()
_FREE = frozenset({"commit"})  # a backend writes state in place
_MATRICES = {"mm": "self", "bmm": "self", "mv": "self", "addmm": "mat1", "addmv": "mat", "baddbmm": "batch1"}


def operator_name(node: Node) -> str:
    return [*node.op.split("."), node.op][1]


def is_view(node: Node) -> bool:
    return operator_name(node) in _VIEWS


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
        """Exact for products, convolutions and attention. Any other operator counts one for each element."""
        name, count = operator_name(node), _COUNTS.get(operator_name(node))
        if name in _VIEWS or name in _FREE:
            return 0
        if name in _MATRICES:
            return 2 * node.result.size(self.dims) * self.of(node, _MATRICES[name])[-1]
        if count:
            return count(self, node)
        touched = node.values() if name in ("embedding", "index", "gather") else [*node.values(), *self.operands(node)]
        return max(value.size(self.dims) for value in touched)

    def traffic(self, node: Node) -> int:
        """The bytes of its operands and results."""
        if is_view(node) or operator_name(node) in _FREE:
            return 0
        return sum(value.bytes(self.dims) for value in (*node.values(), *self.operands(node)))


def _convolution(at: Sizes, node: Node) -> int:
    backward = "grad_output" in node.args
    output = at.of(node, "grad_output") if backward else at.shape(node.result)
    once = 2 * math.prod(at.of(node, "input") if node.args["transposed"] else output)
    return once * math.prod(at.of(node, "weight")[1:]) * (sum(map(bool, node.results[:2])) if backward else 1)


def _attention(at: Sizes, node: Node) -> int:
    return (10 if "grad" in node.args else 4) * math.prod(at.of(node, "query")) * at.of(node, "key")[2]


_COUNTS: dict[str, Callable[[Sizes, Node], int]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution,
    "attention": _attention,
    "attention_backward": _attention,
}
