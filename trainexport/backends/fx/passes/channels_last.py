"""Pass, for the CPU: images go through convolutions with their channels innermost.

Normalisation and pooling keep that layout, and are several times faster in it.
"""

import torch
from msgspec.structs import replace

from trainexport import ops
from trainexport.artifact.manifest import Manifest
from trainexport.execution import operators
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node, Ref

_CONVOLUTIONS = ("aten.convolution.default", "aten.convolution_backward.default")
_CHANNELS_INNERMOST = ops.declare_kernel("channels_innermost", view_of="tensor")
_IN_LAYOUT_OF = ops.declare_kernel("in_layout_of", view_of="tensor")


@operators.implements(_CHANNELS_INNERMOST)
def channels_innermost(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


@operators.implements(_IN_LAYOUT_OF)
def in_layout_of(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """BatchNorm's backward leaves its fast path if its operands' layouts differ."""
    return channels_innermost(tensor) if other.stride(1) == 1 else tensor


def channels_last(graph: Graph) -> Graph:
    if not any(node.op in _CONVOLUTIONS for node in graph.nodes):
        return graph
    values, namer = graph.values(), edit.Namer(edit.names_in(graph))
    converted: dict[str, str] = {}

    def rule(node: Node) -> list[Node] | None:
        if node.op not in (*_CONVOLUTIONS, "aten.native_batch_norm_backward.default"):
            return None
        if len((image := values[node.ref("input")]).dims) != 4:
            return None
        if node.op not in _CONVOLUTIONS:
            grad = replace(values[node.ref("grad_out")], name=namer(node.ref("grad_out")))
            copy = replace(
                node,
                op=_IN_LAYOUT_OF,
                args={"tensor": node.args["grad_out"], "other": node.args["input"]},
                results=(grad,),
            )
            return [copy, replace(node, args=node.args | {"grad_out": Ref(grad.name)})]
        copies = []
        if image.name not in converted:
            converted[image.name] = namer(image.name)
            result = replace(image, name=converted[image.name])
            copies.append(replace(node, op=_CHANNELS_INNERMOST, args={"tensor": Ref(image.name)}, results=(result,)))
        return [*copies, replace(node, args=node.args | {"input": Ref(converted[image.name])})]

    return edit.rewrite(graph, rule)


def state_to_convert(graph: Graph, manifest: Manifest) -> tuple[str, ...]:
    """The convolutions' weights, with the optimizer's tensors for them: a fused update needs one layout for all."""
    read = {node.args["weight"] for node in graph.nodes if node.op in _CONVOLUTIONS}
    weights = {p.key: p.value.shape for p in graph.inputs if Ref(p.value.name) in read and len(p.value.dims) == 4}
    owners = {key: key if state.keys else key.split("/", 2)[-1] for key, state in manifest.state.items()}
    return tuple(key for key, state in manifest.state.items() if weights.get(owners[key]) == state.shape)
