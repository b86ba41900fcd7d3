"""Frozen weights that are stored small: each is unpacked where it is used, and anew for each use.

So the backward pass never keeps the forward pass's copy, and only one weight at a time exists at its full size.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from trainexport import ops
from trainexport.ir import edit
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Input, Node, Special, Value

_CAST, _EMBEDDING = "aten._to_copy.default", "aten.embedding.default"


@dataclass(frozen=True)
class StoredWeight:
    """``parts`` has the state that holds a weight, by the arguments of ``unpack`` that take it."""

    parts: dict[str, Input]
    bits: int


def _unpacked(build: Builder, parts: Mapping[str, Value], bits: int, like: Value) -> Value:
    given = {name: parts.get(name) for name in ("codes", "scales", "minimums")}
    options = {"bits": bits, "columns": like.dims[-1], "dtype": Special("dtype", like.dtype)}
    return build.value(ops.UNPACK, {**given, **options}, like)


def _whole(build: Builder, weight: Value, stored: StoredWeight) -> Value:
    rows = int(weight.dims[0])
    parts = {name: port.value for name, port in stored.parts.items()}
    matrix = _unpacked(build, parts, stored.bits, replace(weight, shape=(rows, weight.size({}) // rows)))
    if matrix.dims == weight.dims:
        return matrix
    return build.value("aten.reshape.default", {"self": matrix, "shape": weight.dims}, weight)


def _looked_up(build: Builder, stored: StoredWeight) -> Value:
    """The result of the embedding in hand. Only its own rows are unpacked."""
    ids, parts = build.operand("indices"), {}
    for name, port in stored.parts.items():
        rows = replace(port.value, shape=(*ids.dims, port.value.dims[1]))
        parts[name] = build.value(_EMBEDDING, {"weight": port.value, "indices": ids}, rows)
    return _unpacked(build, parts, stored.bits, build.at.result)


def unpack_where_used(graph: Graph, weights: Mapping[str, StoredWeight]) -> Graph:
    """The graph that reads the parts of these weights, which go by their keys, in place of the weights themselves."""
    stored = {p.value.name: weights[p.key] for p in graph.inputs if p.role == "state" and p.key in weights}
    if not stored:
        return graph
    parts = [port for each in stored.values() for port in each.parts.values() if port not in graph.inputs]
    build = Builder(replace(graph, inputs=(*parts, *graph.inputs)))
    derived: dict[str, Node] = {}  # views and casts of the weights, which would keep a copy alive as well

    def afresh(name: str) -> str:
        if name in stored:
            return _whole(build, build.values[name], stored[name]).name
        source = with_own_copies(derived[name])
        results = tuple(build.fresh(value) if value else None for value in source.results)
        build.nodes.append(replace(source, results=results, phase=build.at.phase, layer=build.at.layer))
        return build.nodes[-1].values()[source.values().index(build.values[name])].name

    def with_own_copies(node: Node) -> Node:
        names = [name for name in dict.fromkeys(node.reads()) if name in stored or name in derived]
        return edit.redirect(node, {name: afresh(name) for name in names})

    def rule(node: Node) -> list[Node] | None:
        if node.op == _EMBEDDING and node.ref("weight") in stored:
            _looked_up(build, stored[node.ref("weight")])
            return [replace(build.nodes.pop(), results=node.results)]
        base = "self" if node.op == _CAST else ops.traits(node.op).view_of
        if base and (node.ref(base) in stored or node.ref(base) in derived):
            derived.update((value.name, node) for value in node.values())
        return [with_own_copies(node)]

    rewritten = build.rewrite(rule)
    build.nodes = []  # an output that is one of the weights is unpacked at the end
    build.at = graph.nodes[-1]
    returned = {port.value: afresh(port.value) for port in graph.outputs if port.value in stored}
    inputs = build.graph.inputs
    return edit.prune(Graph(inputs, (*rewritten.nodes, *build.nodes), edit.redirect_outputs(graph.outputs, returned)))
