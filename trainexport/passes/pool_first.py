"""Pass: max pooling goes before a ReLU, which then has a fraction of the elements, forward and backward."""

from msgspec.structs import replace

from trainexport.analysis.tiling import POOL, UNPOOL
from trainexport.ir import edit
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Node, Ref
from trainexport.ir.matcher import Matcher

_GATE = "aten.threshold_backward.default"


def pool_before_relu(graph: Graph) -> Graph:
    """Needs nothing. Ensures that a ReLU which only a max pooling and its backward read comes after that pooling.

    The indices differ only in windows with nothing positive, whose gradient is zero either way.
    """
    match, build = Matcher(graph), Builder(graph)
    changes: list[tuple[Node, list[Node]]] = []
    for relu in match.nodes("aten.relu.default"):
        active = relu.result.name
        readers = match.readers(active, POOL) or match.readers(active, POOL, UNPOOL, _GATE)
        if readers is None:
            continue
        pool, *backward = readers
        if not match.read_only_by(pool.values()[1].name, *backward[:1]):
            continue
        before = {active: relu.ref("self")}
        if backward:
            unpool, gate = backward
            if match.users[unpool.result.name] != [gate] or gate.args["threshold"] != 0 or gate.ref("self") != active:
                continue
            gated = build.fresh(replace(pool.result, name=gate.result.name))
            args = gate.args | {"grad_output": unpool.args["grad_output"], "self": Ref(pool.result.name)}
            unpool = edit.redirect(unpool, before | {unpool.ref("grad_output"): gated.name})
            changes.append((gate, [replace(gate, args=args, results=(gated,)), replace(unpool, results=gate.results)]))
        pooled = build.fresh(pool.result)
        first = replace(edit.redirect(pool, before), results=(pooled, *pool.results[1:]))
        changes.append((pool, [first, replace(relu, args={"self": Ref(pooled.name)}, results=(pool.result,))]))
    return edit.splice(graph, changes)
