"""Pass: a GELU that is spelt out in arithmetic, as GPT-2's is, becomes one operator, and so does its backward.

It is recognised by its values and not by its spelling. Only smooth operators are followed, so agreement on a
grid in float64 means that the functions are the same.
"""

from collections.abc import Iterator

import torch
from msgspec.structs import replace

from trainexport.execution import interpreter
from trainexport.ir.builder import Builder, Operands
from trainexport.ir.graph import Graph, Input, Node, Output, Ref, Size, Value
from trainexport.ir.matcher import Matcher

_SMOOTH = ("mul", "add", "sub", "rsub", "neg", "div", "pow", "tanh", "tanh_backward", "erf", "exp")
_MIN_NODES, _MAX_NODES = 4, 23
_GRID = torch.cat([torch.linspace(-6, 6, 97, dtype=torch.float64), torch.tensor([-30.0, 30.0])])
_GRADS = (_GRID * 7).cos()


def _is_smooth(node: Node) -> bool:
    plain = not any(isinstance(atom, Size) for atom in node.atoms()) and "rounding_mode" not in node.args
    return node.op.split(".")[1] in _SMOOTH and plain and node.result.dtype in ("float32", "float64")


def _on_grid(name: str) -> Value:
    return Value(name, "float64", (len(_GRID),))


class _Finder:
    """A search for GELUs. It must see the nodes in order, so that it knows a forward before its backward."""

    def __init__(self, graph: Graph) -> None:
        self.match = Matcher(graph)
        self.position = {name: position for position, name in enumerate(self.match.values)}
        self.inside: dict[str, tuple[str, str]] = {}  # each value within a GELU, with that GELU's input and kind

    def _regions(self, last: Node) -> Iterator[tuple[list[Node], set[str]]]:
        """Ever larger sets of smooth nodes that end in ``last``, each with the values that it reads from outside."""
        nodes, outside = [last], set(last.reads())
        while len(nodes) < _MAX_NODES:
            makers = [self.match.producers[name] for name in outside if name in self.match.producers]
            smooth = [node for node in makers if _is_smooth(node) and node.phase == last.phase]
            if not smooth:
                return
            latest = max(smooth, key=lambda node: self.position[node.result.name])
            nodes = [latest, *nodes]
            outside = (outside - {latest.result.name}) | set(latest.reads())
            if len(nodes) >= _MIN_NODES:
                yield nodes, outside

    def _evaluate(self, nodes: list[Node], given: dict[str, torch.Tensor]) -> torch.Tensor | None:
        """The last node's result on the grid. None if a given value has another type, as a broadcast one has."""
        result = nodes[-1].result
        if any(self.match.values[name].type != result.type for name in given):
            return None
        ordered = sorted(nodes, key=lambda node: self.position[node.result.name])
        graph = Graph(
            tuple(Input("batch", name, _on_grid(name)) for name in given),
            tuple(replace(node, results=(_on_grid(node.result.name),)) for node in ordered),
            (Output("output", "result", result.name),),
        )
        return interpreter.run(graph, list(given.values()), _GRID.device)[0]

    def forward(self, last: Node) -> Operands | None:
        """The arguments of the ``gelu`` that equals this node, if one does."""
        for nodes, outside in self._regions(last):
            if len(outside) != 1:
                continue
            (x,) = outside
            found = self._evaluate(nodes, {x: _GRID})
            for kind in ("tanh", "none"):
                if _agree(found, torch.nn.functional.gelu(_GRID, approximate=kind)):
                    self.inside |= dict.fromkeys([x, *(node.result.name for node in nodes[:-1])], (x, kind))
                    return {"self": Ref(x), "approximate": kind}
        return None

    def backward(self, last: Node) -> Operands | None:
        """The arguments of the ``gelu_backward`` that equals this node, if one does."""
        for nodes, outside in self._regions(last):
            grads, gelus = outside - self.inside.keys(), {self.inside[name] for name in outside if name in self.inside}
            if len(grads) == len(gelus) == 1:
                grad, (x, kind) = grads.pop(), gelus.pop()
                saved = [name for name, gelu in self.inside.items() if gelu == (x, kind) and name != x]
                earlier = [self.match.producers[name] for name in saved]
                found = self._evaluate([*earlier, *nodes], {x: _GRID, grad: _GRADS})
                if _agree(found, torch.ops.aten.gelu_backward(_GRADS, _GRID, approximate=kind)):
                    return {"grad_output": Ref(grad), "self": Ref(x), "approximate": kind}
        return None


def _agree(found: torch.Tensor | None, expected: torch.Tensor) -> bool:
    return found is not None and torch.allclose(found, expected, rtol=1e-7, atol=1e-8)


def recognise_gelu(graph: Graph) -> Graph:
    """Needs nothing. Ensures that arithmetic which ends in a product and equals a GELU is one ``gelu`` node."""
    if not Matcher(graph).nodes("aten.tanh.default", "aten.erf.default"):
        return graph
    finder, build = _Finder(graph), Builder(graph)

    def rule(node: Node) -> list[Node] | None:
        if not _is_smooth(node) or len(node.reads()) < 2:
            return None
        if node.op.startswith("aten.mul.") and (operands := finder.forward(node)):
            return [build.instead("aten.gelu.default", operands)]
        if node.op.startswith("aten.add.") and finder.inside and (operands := finder.backward(node)):
            return [build.instead("aten.gelu_backward.default", operands)]
        return None

    return build.rewrite(rule)
