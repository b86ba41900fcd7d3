"""Passes, for a GPU: BatchNorm and recurrent layers run on cuDNN where eager's would."""

from msgspec.structs import replace

from trainexport import ops
from trainexport.analysis import aliasing
from trainexport.backends.fx.target import Target
from trainexport.ir import edit
from trainexport.ir.builder import FULL, Builder
from trainexport.ir.graph import Argument, Graph, Node, Ref
from trainexport.ir.matcher import Matcher

COPIES = ops.declare_kernel("copies")
BATCH_NORM = ops.declare_kernel("cuda_batch_norm")
BATCH_NORM_BACKWARD = ops.declare_kernel("cuda_batch_norm_backward")
RECURRENT = ops.declare_kernel("cudnn_recurrent", cost="recurrent")
RECURRENT_BACKWARD = ops.declare_kernel("cudnn_recurrent_backward", cost="recurrent")

_STATISTICS = ("running_mean", "running_var")


def bind_batch_norm(graph: Graph) -> Graph:
    """Ensures that BatchNorm calls the kernel that torch chooses, which writes to copies of the statistics.

    All that are state are copied in one launch. The first saved result is whatever that kernel's backward needs.
    """
    build, match, changes = Builder(graph), Matcher(graph), []
    inputs, copied = {port.value.name for port in graph.inputs}, []
    for node in match.nodes("aten._native_batch_norm_legit_functional.default"):
        if not all(node.results) or not node.args["training"] or not inputs.issuperset(map(node.ref, _STATISTICS)):
            continue
        _, mean, scale, *statistics = node.values()
        readers = match.only_readers([mean.name, scale.name], "aten.native_batch_norm_backward.default")
        if readers is None or {value.dtype for value in statistics} != {"float32"}:
            continue
        copies = {name: build.fresh(match.operand(node, name)) for name in _STATISTICS}
        copied += [(Ref(node.ref(name)), copy) for name, copy in copies.items()]
        args = node.args | {name: Ref(copy.name) for name, copy in copies.items()}
        changes.append((node, [replace(node, op=BATCH_NORM, args=args)]))
        changes += [(reader, [replace(reader, op=BATCH_NORM_BACKWARD)]) for reader in readers]
    if not copied:
        return graph
    sources, copies_made = zip(*copied, strict=True)
    copy = Node(COPIES, {"tensors": sources}, copies_made, "forward")
    return edit.splice(replace(graph, nodes=(copy, *graph.nodes)), changes)


def _without_zeros(match: Matcher, tensors: Argument) -> Argument:
    """The list, with None for each tensor that is only zeros. The kernels then need no launch to make it."""

    def is_zeros(name: str) -> bool:
        node = match.producers.get(name)
        base = node and aliasing.viewed(node)
        return is_zeros(base) if base else node is not None and node.op == FULL and node.args["fill_value"] == 0

    assert isinstance(tensors, tuple)
    return tuple(None if isinstance(each, Ref) and is_zeros(each.name) else each for each in tensors)


def bind_recurrent(graph: Graph, target: Target) -> Graph:
    """Ensures that a layer without lengths calls cuDNN, if it has at most one backward: that uses up what was saved."""
    match, changes = Matcher(graph), []
    for node in match.nodes("trainexport.recurrent"):
        if not target.has_cudnn or node.args.get("lengths") or node.result.dtype == "bfloat16":
            continue
        first_saved = 3 if node.args["kind"] == "lstm" else 2
        saved = [value.name for value in node.values()[first_saved:]]
        readers = match.only_readers(saved, "trainexport.recurrent_backward")
        if readers is not None and len(readers) <= 1:
            state = {"state": _without_zeros(match, node.args["state"])}
            changes.append((node, [replace(node, op=RECURRENT, args=node.args | state | {"trains": bool(readers)})]))
            for reader in readers:
                grads = {"grads": _without_zeros(match, reader.args["grads"])}
                changes.append((reader, [replace(reader, op=RECURRENT_BACKWARD, args=reader.args | state | grads)]))
    return edit.splice(graph, changes)
