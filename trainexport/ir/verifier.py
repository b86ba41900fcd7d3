"""Checks that a graph is well formed."""

import itertools
from collections.abc import Iterable

from trainexport.ir import sizes
from trainexport.ir.graph import ITEM_SIZE, Graph, Ref, Size, Special, Value, bare_dims
from trainexport.ir.printing import type_text


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def require_known(expressions: Iterable[int | str], dims: Iterable[str]) -> None:
    for expression in expressions:
        if isinstance(expression, str) and (unknown := sizes.names(expression).difference(dims)):
            raise ValueError(f"{expression!r} uses the undefined dimension {min(unknown)!r}")


def check_graph(graph: Graph, effects: bool = False) -> None:
    """Raise ValueError unless every name is defined once, and before it is used.

    With ``effects`` a node may have no result, as a backend's kernel that only raises or writes has none.
    """
    tensors: set[str] = set()
    dims: set[str] = set()

    def define(values: list[Value]) -> None:
        for value in values:
            if value.name in tensors or value.name in dims:
                raise ValueError(f"{value.name!r} is defined twice")
            (dims if value.shape is None else tensors).add(value.name)
            for _, name in bare_dims(value):
                if name in tensors:
                    raise ValueError(f"{name!r} is both a tensor and a dimension")
                dims.add(name)
        for value in values:
            require_known(value.dims, dims)

    require(all(port.value.shape is not None for port in graph.inputs), "an input is not a tensor")
    define([port.value for port in graph.inputs])
    for node in graph.nodes:
        if not (values := node.values()) and not effects:
            raise ValueError(f"{node.op!r} has no result")
        for atom in node.atoms():
            if isinstance(atom, Ref):
                if atom.name not in tensors:
                    raise ValueError(f"{node.op!r} reads the undefined value {atom.name!r}")
            elif isinstance(atom, Size):
                require_known([atom.expression], dims)
            elif isinstance(atom, Special):
                _check_special(atom)
        define(values)
    for port in graph.outputs:
        require(port.value in tensors, f"the output {port.key!r} is undefined")
    for ports in (graph.inputs, graph.outputs):
        require(len({(port.role, port.key) for port in ports}) == len(ports), "an input or output is listed twice")


def check_rewrite(before: Graph, after: Graph) -> None:
    """Raise ValueError unless ``after`` is well formed and can be called in the place of ``before``."""
    check_graph(after, effects=True)
    kept = {port.key for port in after.inputs if port.role == "state"}
    for old, new in itertools.zip_longest(_ports(before, kept), _ports(after, kept), fillvalue="nothing"):
        require(old == new, f"{old} became {new}")


def _ports(graph: Graph, state: set[str]) -> list[str]:
    """The inputs and outputs in words. Of the inputs that are state, only those with these keys count."""
    values = graph.values()
    inputs = [port for port in graph.inputs if port.role != "state" or port.key in state]
    found = [f"the {port.role} input {port.key!r}: {type_text(port.value)}" for port in inputs]
    return found + [f"the {port.role} result {port.key!r}: {type_text(values[port.value])}" for port in graph.outputs]


def _check_special(atom: Special) -> None:
    if atom.kind == "dtype":
        require(atom.text in ITEM_SIZE, f"{atom.text!r} is not a dtype")
    elif atom.kind == "float":
        require(atom.text in ("inf", "-inf", "nan"), f"{atom.text!r} is not inf, -inf or nan")
    else:
        complex(atom.text)
