"""Pass: small parameters are joined end to end, and updated as one.

An update is a dozen ONNX nodes, and for a small tensor it is the count of nodes that takes the time.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Node, Ref, Value
from trainexport.ir.matcher import Matcher
from trainexport.ops.definitions.optimizers import OPTIMIZERS

_BY_ELEMENT = {op for op, optimizer in OPTIMIZERS.items() if optimizer.is_elementwise}
_SMALL = 1024  # elements. For more, joining and cutting cost what the nodes would
_COMMIT = "trainexport.commit"


def _own_operands(node: Node, values: Mapping[str, Value]) -> list[str]:
    """The arguments that are the parameter's own. The others are scalars."""
    return [name for name, each in node.args.items() if isinstance(each, Ref) and values[each.name].dims]


def _pack(members: Sequence[Node], build: Builder) -> None:
    """Append the nodes that join the members' operands, update them, and cut the results apart."""
    build.at = first = replace(members[0], layer="")
    lengths = tuple(int(node.result.dims[0]) for node in members)

    def whole(like: Value) -> Value:
        return Value("packed", like.dtype, (sum(lengths), *like.dims[1:]))

    joined = {}
    for name in _own_operands(first, build.values):
        parts = tuple(Ref(node.ref(name)) for node in members)
        joined[name] = build.value("aten.cat.default", {"tensors": parts}, whole(build.operand(name)))
    update = build.add(first.op, {**first.args, **joined}, *map(whole, first.values()))
    for position, value in enumerate(update.values()):
        cut = build.instead("aten.split_with_sizes.default", {"self": value, "split_sizes": lengths})
        build.nodes.append(replace(cut, results=tuple(node.results[position] for node in members)))


def pack_updates(graph: Graph) -> Graph:
    """Needs commits whose results only the outputs read. Ensures that they come last, after the packed updates."""
    build, users = Builder(graph), Matcher(graph).users
    groups: dict[bytes, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op not in _BY_ELEMENT or not all(node.results) or not node.result.dims:
            continue
        committed = all(user.op == _COMMIT for value in node.values() for user in users[value.name])
        if committed and 0 < node.result.size({}) <= _SMALL:
            own = {name: build.values[node.ref(name)].dtype for name in _own_operands(node, build.values)}
            groups[msgspec.json.encode((node.op, node.result.dims[1:], node.args | own))].append(node)
    packs = [members for members in groups.values() if len(members) > 1]
    taken = {id(node) for members in packs for node in members}
    body = [node for node in graph.nodes if id(node) not in taken and node.op != _COMMIT]
    for members in packs:
        _pack(members, build)
    return replace(graph, nodes=(*body, *build.nodes, *(node for node in graph.nodes if node.op == _COMMIT)))
