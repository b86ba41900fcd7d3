"""Pass: max pooling goes before a ReLU, which then has a fraction of the elements, forward and backward."""

from msgspec.structs import replace

from trainexport.analysis.tiling import POOL, UNPOOL
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node, Ref

_GATE = "aten.threshold_backward.default"


def pool_before_relu(graph: Graph) -> Graph:
    """The indices differ only in windows with nothing positive, whose gradient is zero either way."""
    users, namer = edit.users(graph), edit.Namer(edit.names_in(graph))
    returned = {port.value for port in graph.outputs}
    changed: dict[int, list[Node]] = {}
    for relu in (node for node in graph.nodes if node.op == "aten.relu.default" and node.result.name not in returned):
        readers = users[relu.result.name]
        if [node.op for node in readers] not in ([POOL], [POOL, UNPOOL, _GATE]):
            continue
        pool, *backward = readers
        before = {relu.result.name: relu.ref("self")}
        indices = pool.values()[1].name
        if indices in returned or users[indices] != backward[:1]:
            continue
        if backward:
            unpool, gate = backward
            if (
                users[unpool.result.name] != [gate]
                or gate.args["threshold"] != 0
                or gate.ref("self") != relu.result.name
            ):
                continue
            gated = replace(pool.result, name=namer(gate.result.name))
            args = gate.args | {"grad_output": unpool.args["grad_output"], "self": Ref(pool.result.name)}
            unpool = edit.redirect(unpool, before | {unpool.ref("grad_output"): gated.name})
            changed[id(gate)] = [replace(gate, args=args, results=(gated,)), replace(unpool, results=gate.results)]
        pooled = replace(pool.result, name=namer(pool.result.name))
        changed[id(pool)] = [
            replace(edit.redirect(pool, before), results=(pooled, *pool.results[1:])),
            replace(relu, args={"self": Ref(pooled.name)}, results=(pool.result,)),
        ]
    return edit.rewrite(graph, lambda node: changed.get(id(node))) if changed else graph
