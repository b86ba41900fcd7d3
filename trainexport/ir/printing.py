"""A stored graph as lines of Python, annotated with shapes and layers. Imports no torch."""

from collections.abc import Iterator

from trainexport.ir import sizes
from trainexport.ir.graph import Argument, Constant, Graph, Node, Ref, Size, Special, Value, shape_text
from trainexport.ir.walker import Walker


def plain(text: str) -> str:
    """Text from a model, with whatever could end a comment or steer a terminal spelt out."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def type_text(value: Value) -> str:
    return value.dtype + ("" if value.shape is None else plain(shape_text(value.shape)))


class Printer(Walker[str]):
    """A writer of one graph as a function. State is read from a mapping called ``state``."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[str] = []
        self._place: tuple[str, str] | None = None

    def dimension(self, name: str, tensor: str, axis: int) -> str:
        self._lines.append(f"{name} = {tensor}.shape[{axis}]")
        return name

    def argument(self, argument: Argument) -> str:
        """A value goes by its name even if it is undefined, so that a faulty graph can be read too."""
        return argument.name if isinstance(argument, Ref) else super().argument(argument)

    def size(self, size: Size) -> str:
        return sizes.rename(size.expression, str)

    def constant(self, constant: Constant) -> str:
        if not isinstance(constant, Special):
            return repr(constant)
        return f"torch.{constant.text}" if constant.kind == "dtype" else f"{constant.kind}({constant.text!r})"

    def sequence(self, items: list[str]) -> str:
        return f"[{', '.join(items)}]"

    def split(self, node: Node, arguments: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        """The arguments to print by position, and those to print by name."""
        return list(arguments.values())[:1], dict(list(arguments.items())[1:])

    def returns_sequence(self, node: Node) -> bool:
        return len(node.results) > 1

    def call(self, node: Node, arguments: dict[str, str]) -> list[str]:
        if self._place != (node.phase, node.layer):
            self._place = (node.phase, node.layer)
            self._lines += ["", f"# {node.phase}: {plain(node.layer)}" if node.layer else f"# {node.phase}"]
        args, kwargs = self.split(node, arguments)
        line = f"{plain(node.op)}({', '.join([*args, *(f'{plain(k)}={v}' for k, v in kwargs.items())])})"
        names = [value.name if value else "_" for value in node.results]
        if names:
            targets = f"({names[0]},)" if len(names) == 1 and self.returns_sequence(node) else ", ".join(names)
            line = f"{targets} = {line}  # {', '.join(map(type_text, node.values()))}"
        self._lines.append(line)
        return names

    def function(self, name: str, graph: Graph, *more_parameters: str) -> str:
        for port in graph.inputs:
            if port.role == "state":
                self._lines.append(f"{port.value.name} = state[{port.key!r}]  # {type_text(port.value)}")
            self.bind(port.value, port.value.name)
        for node in graph.nodes:
            self.visit(node)
        parameters = [f"{p.value.name},  # {plain(p.key)}: {type_text(p.value)}" for p in graph.arguments()]
        head = [f"    {line}" for line in ("state,", *parameters, *more_parameters)]
        body = [f"    {line}".rstrip() for line in (*self._lines, "", *_returned(graph))]
        return "\n".join([f"def {name}(", *head, "):", *body, ""])


def _returned(graph: Graph) -> Iterator[str]:
    """A return statement: the outputs by role and key, and the state that changed by key."""
    by_role: dict[str, list[str]] = {}
    for port in graph.outputs:
        by_role.setdefault(port.role, []).append(f"{port.key!r}: {port.value},")
    changed = by_role.pop("state", [])
    yield "return {"
    for role, items in by_role.items():
        yield from (f"    {role!r}: {{", *(f"        {item}" for item in items), "    },")
    yield from ("}, {", *(f"    {item}" for item in changed), "}")


def listing(name: str, graph: Graph) -> str:
    """The graph as a function, for reading."""
    return Printer().function(name, graph)
