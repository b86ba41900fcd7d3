"""Optimizer nodes as calls of torch's fused, in-place kernels, many parameters at a time.

The kernels here change nothing yet: each adds its call to a list of writes.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import msgspec
import torch
from torch import Tensor

from trainexport._torch import running
from trainexport.execution import operators
from trainexport.ir.graph import Argument, Node, Ref

Writes = list[Callable[[], object]]  # calls of torch's own functions, with no Python in them
# The scalars that the kernels take as Python numbers.
HOST_SCALARS = ("lr", "momentum", "host_step")


def _in_layout(grads: Sequence[Tensor], params: Sequence[Tensor]) -> list[Tensor]:
    """Fused kernels pair elements by their order in memory, so other strides would give a wrong update silently."""
    return [g if g.stride() == p.stride() else torch.empty_like(p).copy_(g) for g, p in zip(grads, params, strict=True)]


def fused_adam(
    param: Sequence[Tensor], grad: Sequence[Tensor], exp_avg: Sequence[Tensor], exp_avg_sq: Sequence[Tensor],
    max_exp_avg_sq: Sequence[Tensor] | None, step: Tensor, lr: Tensor, momentum: Tensor,
    beta2: float, eps: float, weight_decay: float, decoupled_weight_decay: bool, maximize: bool, writes: Writes,
) -> None:  # fmt: skip
    steps = [step if step.is_cpu else step.float()] * len(param)
    write = functools.partial(
        running.fused_adamw if decoupled_weight_decay else running.fused_adam,
        param, _in_layout(grad, param), exp_avg, exp_avg_sq, max_exp_avg_sq or (), steps,
        lr=lr.item(), beta1=momentum.item(), beta2=beta2, weight_decay=weight_decay, eps=eps,
        amsgrad=max_exp_avg_sq is not None, maximize=maximize,
    )  # fmt: skip
    writes.append(write)


def fused_sgd(
    param: Sequence[Tensor], grad: Sequence[Tensor], momentum_buffer: Sequence[Tensor] | None, host_step: Tensor,
    lr: Tensor, momentum: Tensor, dampening: float, weight_decay: float, nesterov: bool, maximize: bool, writes: Writes,
) -> None:  # fmt: skip
    beta = momentum.item() if momentum_buffer else 0.0
    write = functools.partial(
        running.fused_sgd,
        param, _in_layout(grad, param), momentum_buffer if beta else (), weight_decay=weight_decay, momentum=beta,
        lr=lr.item(), dampening=dampening, nesterov=nesterov, maximize=maximize, is_first_step=host_step.item() == 1,
    )  # fmt: skip
    writes.append(write)


_FUSED = {
    "trainexport.adam": (operators.kernel(fused_adam), ("param", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"), "step"),
    "trainexport.sgd": (operators.kernel(fused_sgd), ("param", "momentum_buffer"), "host_step"),
}


def can_fuse(node: Node, destination: Mapping[str, str]) -> bool:
    """Whether each of the node's results is written to the very state that it was computed from."""
    if node.op not in _FUSED or node.result.dtype not in ("float32", "float64"):
        return False
    updated = [node.ref(name) for name in _FUSED[node.op][1] if node.args[name] is not None]
    return [value and destination.get(value.name) for value in node.results] == updated


def fuse(nodes: Sequence[Node], writes: Ref) -> list[Node]:
    """One kernel call for each set of nodes that differ in their tensors alone."""
    batches: dict[bytes, list[Node]] = {}
    for node in nodes:
        lists = (*_FUSED[node.op][1], "grad")
        shared = {name: value is None if name in lists else value for name, value in node.args.items()}
        batches.setdefault(msgspec.json.encode((node.op, node.result.dtype, shared)), []).append(node)
    calls = []
    for batch in batches.values():
        op, updated, step = _FUSED[batch[0].op]
        args: dict[str, Argument] = {step if name == "step" else name: value for name, value in batch[0].args.items()}
        for name in (*updated, "grad"):
            args[name] = args[name] and tuple(Ref(node.ref(name)) for node in batch)
        calls.append(Node(op, args | {"writes": writes}, (), "update"))
    return calls
