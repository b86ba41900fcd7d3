"""Going through a graph in order, to run it, print it or translate it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Generic, TypeVar

from trainexport.ir.graph import Argument, Constant, Graph, Node, Ref, Size, Value, bare_dims

T = TypeVar("T")


class Walker(ABC, Generic[T]):
    """A walk that binds values and dimensions, and evaluates arguments.

    A subclass says what stands for each: a ``T`` is a tensor or a number to an interpreter, and a piece of source to a
    printer. ``scope`` holds one for each value and dimension so far.
    """

    def __init__(self, scope: dict[str, T] | None = None) -> None:
        self.scope = {} if scope is None else scope

    @abstractmethod
    def dimension(self, name: str, tensor: T, axis: int) -> T:
        """The dimension ``name``, which first appears on this axis of the tensor."""

    @abstractmethod
    def size(self, size: Size) -> T:
        """A size expression, whose names are in ``scope``."""

    @abstractmethod
    def constant(self, constant: Constant) -> T:
        """An argument that depends on no value or dimension."""

    @abstractmethod
    def sequence(self, items: list[T]) -> T:
        """An argument that is a list."""

    @abstractmethod
    def call(self, node: Node, arguments: dict[str, T]) -> Iterable[T]:
        """One item for each of ``node.results``. Where that has None, the item is ignored."""

    def argument(self, argument: Argument) -> T:
        if isinstance(argument, Ref):
            return self.scope[argument.name]
        if isinstance(argument, tuple):
            return self.sequence([self.argument(item) for item in argument])
        return self.size(argument) if isinstance(argument, Size) else self.constant(argument)

    def bind(self, value: Value, found: T) -> None:
        """Define a value, and the dimensions that first appear in its shape."""
        self.scope[value.name] = found
        for axis, name in bare_dims(value):
            if name not in self.scope:
                self.scope[name] = self.dimension(name, found, axis)

    def visit(self, node: Node) -> None:
        """Evaluate a node's arguments, call it, and bind its results."""
        results = self.call(node, {name: self.argument(argument) for name, argument in node.args.items()})
        for value, found in zip(node.results, results, strict=True):
            if value is not None:
                self.bind(value, found)

    def walk(self, graph: Graph, inputs: Iterable[T]) -> list[T]:
        """The graph's outputs. Inputs and outputs include state."""
        for port, found in zip(graph.inputs, inputs, strict=True):
            self.bind(port.value, found)
        for node in graph.nodes:
            self.visit(node)
        return [self.scope[port.value] for port in graph.outputs]
