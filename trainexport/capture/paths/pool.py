"""The nodes of several paths in one graph, and values that are chosen between them.

What two paths compute alike is there once. Where they apply one operator to different operands, the choice is made
between the operands and the operator runs once. So a branch on a loss's weight costs one ``where`` on a scalar, and not
a second backward pass.
"""

from collections.abc import Collection, Iterable, Mapping

import msgspec
from msgspec.structs import replace

from trainexport.capture.encode import Port
from trainexport.errors import BuildError
from trainexport.ir import edit
from trainexport.ir.builder import FULL, Operands, arguments, full_arguments
from trainexport.ir.graph import Argument, Atom, DType, Graph, Input, Node, Output, Ref, Special, Value
from trainexport.ir.printing import type_text

WHERE = "aten.where.self"
_FLAG = Value("flag", "bool", ())
_TAKE_NUMBERS_AS_TENSORS = {f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div")}
Pair = tuple[str, str]


class Pool:
    """Values go by name. ``dims`` are the names of the inputs' dimensions, which all paths share."""

    def __init__(self, dims: Iterable[str]) -> None:
        self._namer = edit.Namer(dims)
        self._inputs: dict[Port, Input] = {}
        self._nodes: dict[bytes, tuple[Node, list[str]]] = {}  # each with the names that it defines
        self.values: dict[str, Value] = {}
        self._producers: dict[str, Node] = {}
        self._rank: dict[str, float] = {}  # how late in a call a value is made, from 0 to 1
        self._defines_sizes: set[int] = set()
        self._chosen: dict[tuple[str, str, str], str] = {}

    def input(self, port: Port, like: Value) -> str:
        if port not in self._inputs:
            self._inputs[port] = Input(*port, replace(like, name=self._namer(like.name)))
            self.values[self._inputs[port].value.name] = self._inputs[port].value
        return self._inputs[port].value.name

    def _add(self, node: Node, defined: list[str], rank: float) -> list[str]:
        """The names that the node defines, or that an equal one does."""
        is_scalar = all(not value.dims for value in node.values())
        shapes = [] if len(defined) > len(node.values()) else [value and value.shape for value in node.results]
        dtypes = [value and value.dtype for value in node.results]
        identity = msgspec.json.encode((node.op, node.args, dtypes, shapes, is_scalar or node.phase))
        if identity not in self._nodes:
            self._nodes[identity] = node, defined
            self.values.update((value.name, value) for value in node.values())
            self._producers.update((value.name, node) for value in node.values())
            self._rank |= dict.fromkeys(defined, max([rank, *(self._rank.get(name, 0) for name in node.reads())]))
            if len(defined) > len(node.values()) or any(value.shape is None for value in node.values()):
                self._defines_sizes.add(id(node))
        return self._nodes[identity][1]

    def take(self, graph: Graph) -> dict[Port, str]:
        """Add a graph's nodes, and give its outputs."""
        names = {port.value.name: self.input((port.role, port.key), port.value) for port in graph.inputs}
        for position, (node, defined) in enumerate(zip(graph.nodes, edit.definitions(graph), strict=True)):
            fresh = [self._namer(name) for name in defined]
            names.update(zip(defined, fresh, strict=True))
            (renamed,) = edit.rename(Graph((), (node,), ()), names).nodes
            names.update(zip(defined, self._add(renamed, fresh, position / len(graph.nodes)), strict=True))
        return {(port.role, port.key): names[port.value] for port in graph.outputs}

    def make(self, op: str, operands: Operands, like: Value, beside: str | None = None) -> str:
        """A new value, in the phase and layer of the value that it stands ``beside``."""
        near, result = self._producers.get(beside or ""), replace(like, name=self._namer(like.name))
        node = Node(op, arguments(operands), (result,), near.phase if near else "forward", near.layer if near else "")
        return self._add(node, [result.name], 0)[0]

    def full(self, like: Value, fill: Argument) -> str:
        return self.make(FULL, full_arguments(like, fill), like)

    def cast(self, name: str, dtype: DType) -> str:
        value = self.values[name]
        operands: Operands = {"self": value, "dtype": Special("dtype", dtype)}
        return (
            name
            if value.dtype == dtype
            else self.make("aten._to_copy.default", operands, replace(value, dtype=dtype), name)
        )

    def fill_of(self, name: str) -> Argument:
        """The number that a value is everywhere, or None."""
        node = self._producers.get(name)
        if node and node.op == "aten.expand.default":
            return self.fill_of(node.ref("self"))
        return node.args["fill_value"] if node and node.op == FULL else None

    def flag(self, truth: bool) -> str:
        return self.full(_FLAG, truth)

    def negated(self, test: str) -> str:
        return self.make("aten.logical_not.default", {"self": Ref(test)}, _FLAG)

    def _choose_flag(self, test: str, first: str, second: str) -> str:
        def logical(op: str, left: str, right: str) -> str:
            return self.make(f"aten.logical_{op}.default", {"self": Ref(left), "other": Ref(right)}, _FLAG)

        match self.fill_of(first), self.fill_of(second):
            case True, False:
                return test
            case False, True:
                return self.negated(test)
            case True, _:
                return logical("or", test, second)
            case False, _:
                return logical("and", self.negated(test), second)
            case _, True:
                return logical("or", self.negated(test), first)
            case _, False:
                return logical("and", test, first)
        return logical("or", logical("and", test, first), logical("and", self.negated(test), second))

    def where(self, test: str, first: str, second: str) -> str:
        """One of two values, both of which are computed."""
        like = self.values[first]
        if like.type == _FLAG.type:
            return self._choose_flag(test, first, second)
        operands: Operands = {"condition": Ref(test), "self": Ref(first), "other": Ref(second)}
        return self.make(WHERE, operands, like, first if first in self._producers else second)

    def _operand_pair(self, node: Node, first: Atom, second: Atom) -> Pair | None:
        """Two operands that differ, as values of one type."""
        if node.op in _TAKE_NUMBERS_AS_TENSORS and node.result.dtype in ("float32", "float64"):
            like = Value("number", node.result.dtype, ())
            first, second = (
                Ref(self.full(like, each)) if type(each) in (int, float) else each for each in (first, second)
            )
        if isinstance(first, Ref) and isinstance(second, Ref):
            return (first.name, second.name) if self.values[first.name].type == self.values[second.name].type else None
        return None

    def _differences(self, first: str, second: str) -> dict[tuple[str, int], Pair] | None:
        """The operands in which two values' nodes differ, by argument and position. None if they differ in more."""
        one, other = self._producers.get(first), self._producers.get(second)
        if one is None or other is None or {id(one), id(other)} & self._defines_sizes:
            return None

        def outline(node: Node, name: str) -> object:
            results = [value and (value.type, value.name == name) for value in node.results]
            return node.op, node.phase, node.layer, {key: len(_atoms(each)) for key, each in node.args.items()}, results

        if outline(one, first) != outline(other, second):
            return None
        found = {}
        for key, argument in one.args.items():
            for position, (left, right) in enumerate(zip(_atoms(argument), _atoms(other.args[key]), strict=True)):
                if left != right or type(left) is not type(right):
                    if key == "alpha" or (pair := self._operand_pair(one, left, right)) is None:
                        return None
                    found[key, position] = pair
        return found

    def choose(
        self, test: str, first: str, second: str, zeros: tuple[Collection[str], Collection[str]] = ((), ())
    ) -> str:
        """The ``first`` value if the test is true, and else the ``second``.

        ``zeros`` are the inputs that are known to be zeros if it is true, and those that are if it is false.
        """
        if self.values[first].type != self.values[second].type:
            types = " on one side and ".join(type_text(self.values[name]) for name in (first, second))
            raise BuildError(f"It is {types} on the other.")
        waiting = [(first, second)]
        while waiting:  # a recursion would go as deep as the graph is
            left, right = waiting[-1]
            if (test, left, right) in self._chosen:
                waiting.pop()
            elif left == right or (right in zeros[0] and self.fill_of(left) == 0):
                self._chosen[test, left, right] = right
            elif left in zeros[1] and self.fill_of(right) == 0:
                self._chosen[test, left, right] = left
            elif (differences := self._differences(left, right)) is None:
                self._chosen[test, left, right] = self.where(test, left, right)
            elif unsettled := [pair for pair in differences.values() if (test, *pair) not in self._chosen]:
                waiting += unsettled
            else:
                chosen = {place: self._chosen[test, *pair] for place, pair in differences.items()}
                self._chosen[test, left, right] = self._with_operands(left, chosen)
        return self._chosen[test, first, second]

    def _with_operands(self, name: str, operands: Mapping[tuple[str, int], str]) -> str:
        """A value as its node would make it from other operands."""
        node, args = self._producers[name], {}
        for key, argument in node.args.items():
            atoms = tuple(Ref(operands[key, n]) if (key, n) in operands else a for n, a in enumerate(_atoms(argument)))
            args[key] = atoms if isinstance(argument, tuple) else atoms[0]
        results = tuple(value and replace(value, name=self._namer(value.name)) for value in node.results)
        made = replace(node, args=args, results=results)
        defined = self._add(made, [value.name for value in made.values()], self._rank[name])
        return defined[[value.name for value in node.values()].index(name)]

    def graph(self, outputs: Mapping[Port, str]) -> Graph:
        """The graph of these outputs, with its nodes in about the order of the paths' own."""
        nodes = sorted(self._nodes.values(), key=lambda pair: self._rank[pair[1][0]])
        inputs = sorted(self._inputs.values(), key=lambda port: port.role != "state")
        ports = tuple(Output(role, key, name) for (role, key), name in outputs.items())
        return edit.prune(Graph(tuple(inputs), tuple(node for node, _ in nodes), ports))


def _atoms(argument: Argument) -> tuple[Atom, ...]:
    return argument if isinstance(argument, tuple) else (argument,)
