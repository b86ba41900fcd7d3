"""Scheduling: optimizer nodes as calls of torch's fused, in-place kernels, many parameters at a time."""

from collections.abc import Callable, Sequence

import msgspec

from trainexport import ops
from trainexport.ir.graph import Argument, Node, Ref

FUSED_ADAM = ops.declare_kernel("fused_adam")
FUSED_SGD = ops.declare_kernel("fused_sgd")
ON_COPIES = ops.declare_kernel("fused_on_copies", fresh=True)

_KERNELS = {"trainexport.adam": FUSED_ADAM, "trainexport.sgd": FUSED_SGD}
# For each kernel, the arguments that it updates.
_UPDATED = {FUSED_ADAM: ("param", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"), FUSED_SGD: ("param", "momentum_buffer")}


def updated(node: Node) -> list[str]:
    """The arguments of which an optimizer's node gives new values, in the order of its results."""
    return [name for name in _UPDATED[_KERNELS[node.op]] if node.args[name] is not None]


def is_fusible(node: Node) -> bool:
    return node.op in _KERNELS and all(node.results) and node.result.dtype in ("float32", "float64")


def _batches(nodes: Sequence[Node]) -> list[list[Node]]:
    """The sets of nodes that differ in their tensors alone."""
    batches: dict[bytes, list[Node]] = {}
    for node in nodes:
        shared = node.args | dict.fromkeys((*updated(node), "grad"), "a tensor")
        batches.setdefault(msgspec.json.encode((node.op, node.result.dtype, shared)), []).append(node)
    return list(batches.values())


def _joined_arguments(batch: Sequence[Node]) -> dict[str, Argument]:
    lists = {name: tuple(Ref(node.ref(name)) for node in batch) for name in (*updated(batch[0]), "grad")}
    return {**batch[0].args, **lists}


def _in_runs(nodes: Sequence[Node], join: Callable[[list[Node]], Node], may_pass: bool) -> list[Node]:
    """The nodes, with each run of optimizers' nodes joined. If it ``may_pass``, a run goes on past unrelated nodes."""
    found: list[Node] = []
    run: list[Node] = []
    made: set[str] = set()
    for node in nodes:
        if not made.isdisjoint(node.reads()) or not (may_pass or is_fusible(node)):
            found += map(join, _batches(run))
            run, made = [], set()
        if is_fusible(node):
            run.append(node)
            made.update(value.name for value in node.values())
            made.update(() if may_pass else map(node.ref, updated(node)))
        else:
            found.append(node)
    return [*found, *map(join, _batches(run))]


def fuse(writes: Sequence[Node]) -> list[Node]:
    """The writes, with optimizers' nodes as calls that update their operands in place."""
    return _in_runs(
        writes, lambda batch: Node(_KERNELS[batch[0].op], _joined_arguments(batch), (), "update"), may_pass=False
    )


def fuse_on_copies(work: Sequence[Node]) -> list[Node]:
    """The same for updates whose results are needed before anything may be written, as a GAN's first one is."""

    def join(batch: list[Node]) -> Node:
        results = tuple(node.results[position] for position in range(len(batch[0].results)) for node in batch)
        args = _joined_arguments(batch)
        args |= {"kernel": _KERNELS[batch[0].op], "updated": tuple(updated(batch[0]))}
        return Node(ON_COPIES, args, results, "update")

    return _in_runs(work, join, may_pass=True)
