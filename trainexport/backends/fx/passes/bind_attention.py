"""Passes: attention runs on the device's fused kernel, where it has one for the operands."""

from msgspec.structs import replace

from trainexport import ops
from trainexport.ir import edit
from trainexport.ir.builder import Builder, Operands
from trainexport.ir.graph import Graph, Node, Size, Special, Value, shape_argument

FORWARD, BACKWARD = "trainexport.attention", "trainexport.attention_backward"
CPU_FORWARD = ops.declare_kernel("cpu_attention", cost="attention")
CPU_BACKWARD = ops.declare_kernel("cpu_attention_backward", cost="attention")
CUDA_FORWARD = ops.declare_kernel("cuda_attention", cost="attention")
CUDA_BACKWARD = ops.declare_kernel("cuda_attention_backward", cost="attention")

_CUDA_WIDTH_MULTIPLE = {"float32": 4, "float16": 8, "bfloat16": 8}
_CUDA_ROWS = 32  # the kernel pads the log-sum-exp of the rows to a multiple of this, with infinity


def bind_cpu_attention(graph: Graph) -> Graph:
    """Ensures that all attention calls the CPU's kernel."""
    kernels = {FORWARD: CPU_FORWARD, BACKWARD: CPU_BACKWARD}
    return edit.rewrite(graph, lambda node: [replace(node, op=kernels[node.op])] if node.op in kernels else None)


def bind_cuda_attention(graph: Graph) -> Graph:
    """Ensures that attention calls the memory-efficient kernel, if that takes its dtype and width.

    The kernel's log-sum-exp is padded. It is cut to size, and padded again, only where it passes between two graphs.
    """
    build = Builder(graph)
    padded: dict[str, Value] = {}

    def rule(node: Node) -> list[Node] | None:
        if node.op not in (FORWARD, BACKWARD) or not _suits_cuda(build.operand("query")):
            return None
        if node.op == BACKWARD:
            stored = build.operand("logsumexp")
            if stored.name not in padded:
                pad = (0, Size(f"-({stored.dims[2]}) % {_CUDA_ROWS}"))
                args: Operands = {"self": stored, "pad": pad, "value": Special("float", "inf")}
                padded[stored.name] = build.value("aten.constant_pad_nd.default", args, _with_padding(stored))
            return [build.instead(CUDA_BACKWARD, node.args | {"logsumexp": padded[stored.name]})]
        output, logsumexp = node.values()
        padded[logsumexp.name] = build.fresh(_with_padding(logsumexp))
        rows = shape_argument(logsumexp.dims)[2]
        cut = build.instead("aten.slice.Tensor", {"self": padded[logsumexp.name], "dim": 2, "start": 0, "end": rows})
        kernel = replace(node, op=CUDA_FORWARD, results=(output, padded[logsumexp.name]))
        return [kernel, replace(cut, results=(logsumexp,))]

    return build.rewrite(rule)


def _suits_cuda(query: Value) -> bool:
    multiple, width = _CUDA_WIDTH_MULTIPLE.get(query.dtype), query.dims[-1]
    return multiple is not None and isinstance(width, int) and width % multiple == 0


def _with_padding(logsumexp: Value) -> Value:
    batch, heads, rows = logsumexp.dims
    return replace(logsumexp, shape=(batch, heads, f"({rows}) + -({rows}) % {_CUDA_ROWS}"))
