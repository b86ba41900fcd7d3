"""Pass: a GELU that is spelt out in arithmetic, as GPT-2's is, becomes one operator, and so does its backward.

It is recognised by its values and not by its spelling. Only smooth operators are followed, so agreement on a
grid in float64 means that the functions are the same.
"""

import torch
from msgspec.structs import replace

from trainexport.execution import interpreter
from trainexport.ir import edit
from trainexport.ir.graph import Argument, Graph, Node, Ref, Size

_SMOOTH = ("mul", "add", "sub", "rsub", "neg", "div", "pow", "tanh", "tanh_backward", "erf", "exp")
_MAX_NODES = 24
_GRID = torch.cat([torch.linspace(-6, 6, 97, dtype=torch.float64), torch.tensor([-30.0, 30.0])])
_GRADS = (_GRID * 7).cos()


def _is_smooth(node: Node) -> bool:
    plain = not any(isinstance(atom, Size) for atom in node.atoms()) and "rounding_mode" not in node.args
    return node.op.split(".")[1] in _SMOOTH and plain and node.result.dtype in ("float32", "float64")


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.producers, self.values = graph.producers(), graph.values()
        self.order = {id(node): position for position, node in enumerate(graph.nodes)}
        self.inside: dict[str, tuple[str, str]] = {}  # each value within a GELU, with that GELU's input and kind

    def _regions(self, last: Node) -> list[tuple[list[Node], set[str]]]:
        """Ever larger sets of smooth nodes that end in ``last``, each with the values that it reads from outside."""
        nodes, outside, found = [last], set(last.reads()), []
        while len(nodes) < _MAX_NODES:
            found.append((nodes[::-1], set(outside)))
            made = [self.producers[name] for name in outside if name in self.producers]
            latest = max(made, key=lambda node: self.order[id(node)], default=None)
            while latest and not (_is_smooth(latest) and latest.phase == last.phase):
                made.remove(latest)
                latest = max(made, key=lambda node: self.order[id(node)], default=None)
            if latest is None:
                break
            nodes.append(latest)
            outside = outside - {latest.result.name} | set(latest.reads())
        return found

    def _evaluate(self, nodes: list[Node], scope: dict[str, torch.Tensor], like: Node) -> torch.Tensor | None:
        if any(replace(self.values[name], name="_") != replace(like.result, name="_") for name in scope):
            return None
        for node in sorted(nodes, key=lambda node: self.order[id(node)]):
            shapeless = replace(node, results=(replace(node.result, shape=()),))  # the grid has none of its sizes
            interpreter.run_node(shapeless, scope, _GRID.device)
        return scope[like.result.name]

    def forward(self, node: Node) -> Node | None:
        for nodes, outside in self._regions(node):
            if (
                len(outside) == 1
                and len(nodes) > 3
                and (found := self._evaluate(nodes, dict.fromkeys(outside, _GRID), node)) is not None
            ):
                for kind in ("tanh", "none"):
                    if torch.allclose(found, torch.nn.functional.gelu(_GRID, approximate=kind), 1e-7, 1e-8):
                        self.inside |= {
                            name: (min(outside), kind) for name in (*outside, *(n.result.name for n in nodes[:-1]))
                        }
                        return replace(
                            node, op="aten.gelu.default", args={"self": Ref(min(outside)), "approximate": kind}
                        )
        return None

    def backward(self, node: Node) -> Node | None:
        for nodes, outside in self._regions(node):
            grads, gelus = outside - self.inside.keys(), {self.inside[name] for name in outside if name in self.inside}
            if len(grads) == len(gelus) == 1 and len(nodes) > 3:
                ((x, kind),), (grad,) = gelus, grads
                saved = [self.producers[name] for name, own in self.inside.items() if own == (x, kind) and name != x]
                found = self._evaluate([*saved, *nodes], {x: _GRID, grad: _GRADS}, node)
                expected = torch.ops.aten.gelu_backward(_GRADS, _GRID, approximate=kind)
                if found is not None and torch.allclose(found, expected, 1e-7, 1e-8):
                    args: dict[str, Argument] = {"grad_output": Ref(grad), "self": Ref(x), "approximate": kind}
                    return replace(node, op="aten.gelu_backward.default", args=args)
        return None


def recognise_gelu(graph: Graph) -> Graph:
    if not any(node.op in ("aten.tanh.default", "aten.erf.default") for node in graph.nodes):
        return graph
    finder = _Finder(graph)

    def rule(node: Node) -> list[Node] | None:
        name = node.op.split(".")[1]
        if name not in ("mul", "add") or not _is_smooth(node) or len(node.reads()) < 2:
            return None
        found = finder.forward(node) if name == "mul" else finder.backward(node) if finder.inside else None
        return [found] if found else None

    return edit.rewrite(graph, rule)
