"""Scheduling: optimizer nodes as calls of torch's fused, in-place kernels, many parameters at a time."""

from collections.abc import Mapping, Sequence

import msgspec

from trainexport import ops
from trainexport.ir.graph import Node, Ref

FUSED_ADAM = ops.declare_kernel("fused_adam")
FUSED_SGD = ops.declare_kernel("fused_sgd")

_KERNELS = {"trainexport.adam": FUSED_ADAM, "trainexport.sgd": FUSED_SGD}
# For each kernel, the arguments that it updates, and those that it reads as Python numbers.
_UPDATED = {FUSED_ADAM: ("param", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"), FUSED_SGD: ("param", "momentum_buffer")}
_HOST_SCALARS = {FUSED_ADAM: ("lr", "momentum"), FUSED_SGD: ("lr", "momentum", "step")}


def _updated(node: Node) -> list[str]:
    return [name for name in _UPDATED[_KERNELS[node.op]] if node.args[name] is not None]


def can_fuse(node: Node, destination: Mapping[str, str]) -> bool:
    """Whether each of the node's results is written to the very state that it was computed from."""
    if node.op not in _KERNELS or node.result.dtype not in ("float32", "float64"):
        return False
    updated = [node.ref(name) for name in _updated(node)]
    return [destination.get(value.name) if value else None for value in node.results] == updated


def fuse(nodes: Sequence[Node]) -> list[Node]:
    """One write for each set of nodes that differ in their tensors alone."""
    batches: dict[bytes, list[Node]] = {}
    for node in nodes:
        shared = node.args | dict.fromkeys((*_updated(node), "grad"), "a tensor")
        batches.setdefault(msgspec.json.encode((node.op, node.result.dtype, shared)), []).append(node)
    writes = []
    for batch in batches.values():
        lists = {name: tuple(Ref(node.ref(name)) for node in batch) for name in (*_updated(batch[0]), "grad")}
        writes.append(Node(_KERNELS[batch[0].op], {**batch[0].args, **lists}, (), "update"))
    return writes


def host_scalars(write: Node) -> dict[str, str]:
    """The values that a write reads on the host, by the name of the argument."""
    return {name: write.ref(name) for name in _HOST_SCALARS.get(write.op, ())}
