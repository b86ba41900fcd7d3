"""Finding patterns of nodes in a graph."""

import functools

from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node, Ref, Value


class Matcher:
    """An index of one graph, that says what makes each value and what reads it. Its tables are made on first use."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.returned = {port.value for port in graph.outputs}

    @functools.cached_property
    def values(self) -> dict[str, Value]:
        return self.graph.values()

    @functools.cached_property
    def producers(self) -> dict[str, Node]:
        return self.graph.producers()

    @functools.cached_property
    def users(self) -> dict[str, list[Node]]:
        return edit.users(self.graph)

    @functools.cached_property
    def positions(self) -> dict[int, int]:
        """Each node's place in the graph, by its id."""
        return {id(node): position for position, node in enumerate(self.graph.nodes)}

    def nodes(self, *ops: str) -> list[Node]:
        """The nodes of these operators, in order."""
        return [node for node in self.graph.nodes if node.op in ops]

    def operand(self, node: Node, argument: str) -> Value:
        """The value that the node takes as ``argument``."""
        return self.values[node.ref(argument)]

    def made_by(self, name: str, *ops: str) -> Node | None:
        """The node that makes the value ``name``, if it is of one of these operators."""
        node = self.producers.get(name)
        return node if node is not None and node.op in ops else None

    def source(self, node: Node | None, argument: str, *ops: str) -> Node | None:
        """The node that makes a node's argument, if it is of one of these operators. None gives None, for chaining."""
        found = None if node is None else node.args.get(argument)
        return self.made_by(found.name, *ops) if isinstance(found, Ref) else None

    def readers(self, name: str, *ops: str) -> list[Node] | None:
        """The nodes that read a value, if they are of just these operators in this order, and it is no output."""
        found = self.users[name]
        return found if name not in self.returned and tuple(node.op for node in found) == ops else None

    def only_readers(self, names: list[str], op: str) -> list[Node] | None:
        """The nodes that read any of these values, each once, if all are of this operator and no value is an output."""
        found = list({id(user): user for name in names for user in self.users[name]}.values())
        return found if self.returned.isdisjoint(names) and all(node.op == op for node in found) else None

    def read_only_by(self, name: str, *nodes: Node) -> bool:
        """Whether just these nodes read a value, in this order, and it is no output."""
        return name not in self.returned and self.users[name] == list(nodes)
