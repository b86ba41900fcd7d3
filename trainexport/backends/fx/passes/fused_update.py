"""Scheduling: optimizer nodes as calls of torch's fused, in-place kernels, many parameters at a time."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from trainexport import ops
from trainexport.ir.graph import Node, Ref

FUSED_ADAM = ops.declare_kernel("fused_adam")
FUSED_SGD = ops.declare_kernel("fused_sgd")
_HOST_SCALARS = ("lr", "momentum", "host_step")  # the arguments that the kernels read as Python numbers


class _Fusion(NamedTuple):
    """An optimizer's kernel, the arguments that it updates, and its name for the argument ``step``."""

    kernel: str
    updated: tuple[str, ...]
    step: str


_FUSIONS = {
    "trainexport.adam": _Fusion(FUSED_ADAM, ("param", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"), "step"),
    "trainexport.sgd": _Fusion(FUSED_SGD, ("param", "momentum_buffer"), "host_step"),
}


def can_fuse(node: Node, destination: Mapping[str, str]) -> bool:
    """Whether each of the node's results is written to the very state that it was computed from."""
    if node.op not in _FUSIONS or node.result.dtype not in ("float32", "float64"):
        return False
    updated = [node.ref(name) for name in _FUSIONS[node.op].updated if node.args[name] is not None]
    return [destination.get(value.name) if value else None for value in node.results] == updated


def fuse(nodes: Sequence[Node]) -> list[Node]:
    """One write for each set of nodes that differ in their tensors alone."""
    batches: dict[bytes, list[Node]] = {}
    for node in nodes:
        lists = (*_FUSIONS[node.op].updated, "grad")
        shared = {name: value is None if name in lists else value for name, value in node.args.items()}
        batches.setdefault(msgspec.json.encode((node.op, node.result.dtype, shared)), []).append(node)
    writes = []
    for batch in batches.values():
        kernel, updated, step = _FUSIONS[batch[0].op]
        args = {step if name == "step" else name: value for name, value in batch[0].args.items()}
        for name in (*updated, "grad"):
            if args[name] is not None:
                args[name] = tuple(Ref(node.ref(name)) for node in batch)
        writes.append(Node(kernel, args, (), "update"))
    return writes


def host_scalars(write: Node) -> dict[str, str]:
    """The values that a write reads on the host, by the name of the argument."""
    return {name: write.ref(name) for name in _HOST_SCALARS if name in write.args}
