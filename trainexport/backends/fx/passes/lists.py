"""Passes, for a GPU: the update works on lists of tensors, with one launch for all parameters and not one for each."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from trainexport import ops
from trainexport.backends.fx.passes import fused_update
from trainexport.backends.fx.passes.host_scalars import host_values, is_decided_by_data
from trainexport.backends.fx.target import Target
from trainexport.ir.graph import Argument, Graph, Node, Ref, Special, Value
from trainexport.ir.matcher import Matcher

# It calls ``operator`` once for each position of the arguments that are ``listed``. Its results are each first one,
# then each second one, and so on.
ON_LISTS = ops.declare_kernel("on_lists")

_BY_ELEMENT = """add.Tensor add.Scalar sub.Tensor sub.Scalar mul.Tensor mul.Scalar div.Tensor div.Scalar neg.default
    abs.default sgn.default sqrt.default rsqrt.default reciprocal.default maximum.default minimum.default lerp.Scalar
    addcmul.default addcdiv.default clamp.default pow.Tensor_Scalar"""
_ELEMENTWISE = frozenset(f"aten.{name}" for name in _BY_ELEMENT.split())
_FACTORS = {"aten.mul.Tensor": "other", "aten.div.Tensor": "other", "aten.addcmul.default": "tensor2"}  # may be scalars
_SUM = "aten.sum.default"
_NORM = "aten.linalg_vector_norm.default"
_SHARED = ("step", "lr", "momentum")  # an optimizer's tensors that are not one parameter's own


def _own_arguments(node: Node, values: Mapping[str, Value], fused: set[int]) -> list[str]:
    """The arguments that become lists. There are none if the node cannot join others."""
    operands = {name: values[each.name] for name, each in node.args.items() if isinstance(each, Ref)}
    if ops.traits(node.op).optimizer:
        return [] if id(node) in fused else [name for name in operands if name not in _SHARED]
    first = operands.get("self")
    if node.phase != "update" or first is None or not first.dims or not first.dtype.startswith(("float", "bfloat")):
        return []
    if node.op == _NORM:
        return ["self"] if node.args.keys() <= {"self", "ord"} else []
    own = [name for name, value in operands.items() if value.type == first.type]
    others = operands.keys() - own
    is_scaled = others == {_FACTORS.get(node.op)} and not any(operands[name].dims for name in others)
    fits = node.op in _ELEMENTWISE and node.result.type == first.type and (not others or is_scaled)
    return own if fits else []


def _joined(members: Sequence[Node], own: list[str]) -> Node:
    first = members[0]
    lists: dict[str, Argument] = {name: tuple(Ref(node.ref(name)) for node in members) for name in own}
    results = tuple(node.results[position] for position in range(len(first.results)) for node in members)
    return Node(ON_LISTS, {"operator": first.op, "listed": tuple(own), **first.args, **lists}, results, "update")


def _by_levels(nodes: Sequence[Node]) -> list[list[Node]]:
    """Each node needs only those of earlier levels."""
    levels: dict[int, list[Node]] = defaultdict(list)
    made_at: dict[str, int] = {}
    for node in nodes:
        level = max((made_at[name] + 1 for name in node.reads() if name in made_at), default=0)
        levels[level].append(node)
        made_at |= {value.name: level for value in node.values()}
    return [levels[level] for level in sorted(levels)]


def finite_by_norms(graph: Graph) -> Graph:
    """Ensures that the test for finite gradients takes norms, which have a kernel for lists, and not sums."""
    match, norms = Matcher(graph), {}
    for test in match.nodes("aten.lt.Scalar"):
        magnitudes = match.source(match.source(test, "self", _SUM), "self", "aten.abs.default")
        stack = match.source(magnitudes, "self", "aten.stack.default")
        if not (magnitudes and stack and test.args["other"] == Special("float", "inf") and test.phase == "update"):
            continue
        chain = [stack, magnitudes, match.producers[test.ref("self")], test]
        if not all(match.read_only_by(node.result.name, reader) for node, reader in itertools.pairwise(chain)):
            continue
        for name in stack.reads():
            node = match.made_by(name, _SUM)
            if node and match.read_only_by(name, stack) and match.operand(node, "self").dtype == node.result.dtype:
                norms[id(node)] = replace(node, op=_NORM, args={"self": node.args["self"], "ord": 1})
    return replace(graph, nodes=tuple(norms.get(id(node), node) for node in graph.nodes))


def join_into_lists(graph: Graph, target: Target) -> Graph:
    """Ensures that like nodes of the update are one kernel. The optimizers' nodes that remain suit a fused kernel."""
    values, host = graph.values(), host_values(graph, target)
    updates = filter(fused_update.is_fusible, graph.nodes)
    fused = {id(node) for node in updates if host.issuperset(node.ref(name) for name in _SHARED)}
    nodes: list[Node] = []
    for _, run in itertools.groupby(graph.nodes, key=lambda node: node.phase == "update" or id(node)):
        steps = list(run)
        if any(is_decided_by_data(node, values) for node in steps):  # a size is known only after its node
            levels = [[node] for node in steps]
        else:
            levels = _by_levels(steps)
        for level in levels:
            groups: dict[bytes, tuple[list[str], list[Node]]] = {}
            for node in level:
                if not (own := _own_arguments(node, values, fused)):
                    nodes.append(node)
                    continue
                kinds = {name: (values[node.ref(name)].dtype, not values[node.ref(name)].dims) for name in own}
                groups.setdefault(msgspec.json.encode((node.op, node.args | kinds)), (own, []))[1].append(node)
            for own, members in groups.values():
                is_alone = len(members) == 1 and not ops.traits(members[0].op).optimizer
                nodes.append(members[0] if is_alone else _joined(members, own))
    return replace(graph, nodes=tuple(nodes))
