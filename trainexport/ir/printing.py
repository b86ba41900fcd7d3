"""A stored graph as lines of Python, annotated with shapes and layers. Imports no torch."""

from collections.abc import Callable, Iterator

from trainexport.ir import sizes
from trainexport.ir.graph import Argument, Graph, Node, Ref, Size, Special, Value, bare_dims, shape_text

# Gives a node's printed arguments, by name, as positional and keyword ones.
Split = Callable[[Node, dict[str, str]], tuple[list[str], dict[str, str]]]


def plain(text: str) -> str:
    """Text from a model, with whatever could end a comment or steer a terminal spelt out."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def type_text(value: Value) -> str:
    return value.dtype + ("" if value.shape is None else plain(shape_text(value.shape)))


def _argument(argument: Argument) -> str:
    if isinstance(argument, tuple):
        return f"[{', '.join(map(_argument, argument))}]"
    if isinstance(argument, Ref):
        return argument.name
    if isinstance(argument, Size):
        return sizes.rename(argument.expression, str)
    if isinstance(argument, Special):
        return f"torch.{argument.text}" if argument.kind == "dtype" else f"{argument.kind}({argument.text!r})"
    return repr(argument)


def _first_by_position(node: Node, args: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    return list(args.values())[:1], dict(list(args.items())[1:])


def _bindings(value: Value, known: set[str]) -> Iterator[str]:
    known.add(value.name)
    for axis, name in bare_dims(value):
        if name not in known:
            known.add(name)
            yield f"{name} = {value.name}.shape[{axis}]"


def body(
    graph: Graph, split: Split = _first_by_position, is_sequence: Callable[[Node], bool] = lambda node: False
) -> Iterator[str]:
    """The statements between a graph's arguments and its return. State is read from a mapping called ``state``."""
    known: set[str] = set()
    for port in graph.inputs:
        if port.role == "state":
            yield f"{port.value.name} = state[{port.key!r}]  # {type_text(port.value)}"
        yield from _bindings(port.value, known)
    place = None
    for node in graph.nodes:
        if place != (place := (node.phase, node.layer)):
            yield ""
            yield f"# {node.phase}{': ' + plain(node.layer) if node.layer else ''}"
        args, kwargs = split(node, {name: _argument(argument) for name, argument in node.args.items()})
        call = f"{plain(node.op)}({', '.join([*args, *(f'{plain(k)}={v}' for k, v in kwargs.items())])})"
        targets = ", ".join(value.name if value else "_" for value in node.results)
        targets = f"({targets},)" if len(node.results) == 1 and is_sequence(node) else targets
        yield f"{targets} = {call}  # {', '.join(map(type_text, node.values()))}"
        for value in node.values():
            yield from _bindings(value, known)


def returned(graph: Graph) -> Iterator[str]:
    """A return statement: the outputs by role and key, and the state that changed by key."""
    by_role: dict[str, list[str]] = {}
    for port in graph.outputs:
        by_role.setdefault(port.role, []).append(f"{port.key!r}: {port.value},")
    changed = by_role.pop("state", [])
    yield "return {"
    for role, items in by_role.items():
        yield from (f"    {role!r}: {{", *(f"        {item}" for item in items), "    },")
    yield from ("}, {", *(f"    {item}" for item in changed), "}")


def function(name: str, graph: Graph, statements: Iterator[str], last_parameter: str = "") -> str:
    parameters = [f"{port.value.name},  # {plain(port.key)}: {type_text(port.value)}" for port in graph.arguments()]
    head = ["state,", *parameters, *[last_parameter] * bool(last_parameter)]
    lines = [f"def {name}(", *(f"    {line}" for line in head), "):"]
    return "\n".join([*lines, *(f"    {line}".rstrip() for line in (*statements, "", *returned(graph)))]) + "\n"


def listing(name: str, graph: Graph) -> str:
    """The graph as a function, for reading."""
    return function(name, graph, body(graph))
