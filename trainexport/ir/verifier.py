"""Checks that a graph is well formed."""

from collections.abc import Iterable

from trainexport.ir import sizes
from trainexport.ir.graph import ITEM_SIZE, Graph, Ref, Size, Special, Value, bare_dims


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def require_known(expressions: Iterable[int | str], dims: Iterable[str]) -> None:
    for expression in expressions:
        if isinstance(expression, str) and (unknown := sizes.names(expression).difference(dims)):
            raise ValueError(f"{expression!r} uses the undefined dimension {min(unknown)!r}")


def check_graph(graph: Graph) -> None:
    """Raise ValueError unless every name is defined once, and before it is used."""
    tensors: set[str] = set()
    dims: set[str] = set()

    def define(values: list[Value]) -> None:
        for value in values:
            require(value.name not in tensors and value.name not in dims, f"{value.name!r} is defined twice")
            (dims if value.shape is None else tensors).add(value.name)
            for _, name in bare_dims(value):
                require(name not in tensors, f"{name!r} is both a tensor and a dimension")
                dims.add(name)
        for value in values:
            require_known(value.dims, dims)

    require(all(port.value.shape is not None for port in graph.inputs), "an input is not a tensor")
    define([port.value for port in graph.inputs])
    for node in graph.nodes:
        require(node.values(), f"{node.op!r} has no result")
        for atom in node.atoms():
            if isinstance(atom, Ref):
                require(atom.name in tensors, f"{node.op!r} reads the undefined value {atom.name!r}")
            elif isinstance(atom, Size):
                require_known([atom.expression], dims)
            elif isinstance(atom, Special):
                _check_special(atom)
        define(node.values())
    for port in graph.outputs:
        require(port.value in tensors, f"the output {port.key!r} is undefined")
    for ports in (graph.inputs, graph.outputs):
        require(len({(port.role, port.key) for port in ports}) == len(ports), "an input or output is listed twice")


def _check_special(atom: Special) -> None:
    if atom.kind == "dtype":
        require(atom.text in ITEM_SIZE, f"{atom.text!r} is not a dtype")
    elif atom.kind == "float":
        require(atom.text in ("inf", "-inf", "nan"), f"{atom.text!r} is not inf, -inf or nan")
    else:
        complex(atom.text)
