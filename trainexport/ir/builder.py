"""Making the new nodes of a pass."""

import functools
from collections.abc import Mapping

from msgspec.structs import replace

from trainexport.ir import edit
from trainexport.ir.graph import Argument, Graph, Node, Ref, Special, Value, shape_argument

FULL = "aten.full.default"
Operands = Mapping[str, Argument | Value]  # a node's arguments, in which a value stands for a reference to it


def arguments(operands: Operands) -> dict[str, Argument]:
    return {name: Ref(each.name) if isinstance(each, Value) else each for name, each in operands.items()}


def full_arguments(like: Value, fill: Argument) -> dict[str, Argument]:
    """The arguments with which ``FULL`` makes a value of this type."""
    return {"size": shape_argument(like.dims), "fill_value": fill, "dtype": Special("dtype", like.dtype)}


class Builder:
    """A maker of nodes for one graph. They gather in ``nodes``, and have the phase and layer of the node ``at``."""

    at: Node

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []

    @functools.cached_property
    def values(self) -> dict[str, Value]:
        """The graph's values and the new ones, by name."""
        return self.graph.values()

    @functools.cached_property
    def namer(self) -> edit.Namer:
        return edit.Namer(edit.names_in(self.graph))

    def operand(self, argument: str) -> Value:
        """The value that the node ``at`` takes as ``argument``."""
        return self.values[self.at.ref(argument)]

    def fresh(self, like: Value) -> Value:
        """A new value of the same type, with a name like the given one that nothing else has."""
        value = replace(like, name=self.namer(like.name))
        self.values[value.name] = value
        return value

    def add(self, op: str, operands: Operands, *results: Value) -> Node:
        """Append a node whose results are fresh values like ``results``."""
        node = Node(op, arguments(operands), tuple(map(self.fresh, results)), self.at.phase, self.at.layer)
        self.nodes.append(node)
        return node

    def value(self, op: str, operands: Operands, like: Value) -> Value:
        """Append a node with one result, and give that."""
        return self.add(op, operands, like).result

    def instead(self, op: str, operands: Operands) -> Node:
        """A node that defines the results of the node ``at`` in another way, for a rule to return."""
        return replace(self.at, op=op, args=arguments(operands))

    def rewrite(self, rule: edit.Rule) -> Graph:
        """``edit.rewrite``, with each node as ``at`` in turn. What the rule appends goes before what it returns."""

        def with_new_nodes(node: Node) -> list[Node] | None:
            self.at, self.nodes = node, []
            found = rule(node)
            return None if found is None else [*self.nodes, *found]

        return edit.rewrite(self.graph, with_new_nodes)
