"""Pass: small parameters are joined end to end, and updated as one.

An update is a dozen ONNX nodes, and for a small tensor it is the count of nodes that takes the time.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node, Ref, Value
from trainexport.ops.definitions.optimizers import OPTIMIZERS

_BY_ELEMENT = {op for op, optimizer in OPTIMIZERS.items() if optimizer.is_elementwise}
_SMALL = 4096  # elements
_COMMIT = "trainexport.commit"


def _own_operands(node: Node, values: Mapping[str, Value]) -> list[str]:
    """The arguments that are the parameter's own. The others are scalars."""
    return [name for name, each in node.args.items() if isinstance(each, Ref) and values[each.name].dims]


def _packed(members: Sequence[Node], values: Mapping[str, Value], namer: edit.Namer) -> list[Node]:
    first, lengths = replace(members[0], layer=""), tuple(int(node.result.dims[0]) for node in members)

    def whole(like: Value) -> Value:
        return Value(namer("packed"), like.dtype, (sum(lengths), *like.dims[1:]))

    joins = {
        name: replace(
            first,
            op="aten.cat.default",
            args={"tensors": tuple(node.args[name] for node in members)},
            results=(whole(values[first.ref(name)]),),
        )
        for name in _own_operands(first, values)
    }
    joined = {name: Ref(join.result.name) for name, join in joins.items()}
    update = replace(first, args=first.args | joined, results=tuple(map(whole, first.values())))
    cuts = [
        replace(
            first,
            op="aten.split_with_sizes.default",
            args={"self": Ref(value.name), "split_sizes": lengths},
            results=tuple(node.results[position] for node in members),
        )
        for position, value in enumerate(update.values())
    ]
    return [*joins.values(), update, *cuts]


def pack_updates(graph: Graph) -> Graph:
    values, users, namer = graph.values(), edit.users(graph), edit.Namer(edit.names_in(graph))
    groups: dict[bytes, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op not in _BY_ELEMENT or not all(node.results) or not node.result.dims:
            continue
        committed = all(user.op == _COMMIT for value in node.values() for user in users[value.name])
        if committed and 0 < node.result.size({}) <= _SMALL:
            own: dict[str, Any] = {name: values[node.ref(name)].dtype for name in _own_operands(node, values)}
            groups[msgspec.json.encode((node.op, node.result.dims[1:], node.args | own))].append(node)
    packs = [members for members in groups.values() if len(members) > 1]
    taken = {id(node) for members in packs for node in members}
    body = [node for node in graph.nodes if id(node) not in taken and node.op != _COMMIT]
    body += [node for members in packs for node in _packed(members, values, namer)]
    return replace(graph, nodes=(*body, *(node for node in graph.nodes if node.op == _COMMIT)))
