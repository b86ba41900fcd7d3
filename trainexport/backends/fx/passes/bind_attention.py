"""Passes: attention runs on the device's fused kernel, where it has one for the operands."""

from msgspec.structs import replace

from trainexport import ops
from trainexport.backends.fx.target import Target
from trainexport.ir import edit
from trainexport.ir.builder import Builder, Operands
from trainexport.ir.graph import Graph, Node, Size, Special, Value, shape_argument
from trainexport.ir.matcher import Matcher

FORWARD, BACKWARD = "trainexport.attention", "trainexport.attention_backward"
CPU_FORWARD = ops.declare_kernel("cpu_attention", cost="attention")
CPU_BACKWARD = ops.declare_kernel("cpu_attention_backward", cost="attention")
CUDA_FORWARD = ops.declare_kernel("cuda_attention", cost="attention")
CUDA_BACKWARD = ops.declare_kernel("cuda_attention_backward", cost="attention")
ALIGNED_MASK = ops.declare_kernel("aligned_mask")

_CUDA_WIDTH_MULTIPLE = {"float32": 4, "float16": 8, "bfloat16": 8}
_CUDA_ROWS = 32  # the memory-efficient kernel pads the log-sum-exp of the rows to a multiple of this, with infinity
_AMPERE = (8, 0)  # the first compute capability with bfloat16 and flash attention
_FLASH_WIDTH = 128  # some GPUs lack the shared memory for the backward pass of wider heads


def bind_cpu_attention(graph: Graph) -> Graph:
    """Ensures that all attention calls the CPU's kernel."""
    kernels = {FORWARD: CPU_FORWARD, BACKWARD: CPU_BACKWARD}
    return edit.rewrite(graph, lambda node: [replace(node, op=kernels[node.op])] if node.op in kernels else None)


def suits_cuda(query: Value, value: Value, target: Target) -> bool:
    """Whether the memory-efficient kernel takes these."""
    multiple, widths = _CUDA_WIDTH_MULTIPLE.get(query.dtype), (query.dims[-1], value.dims[-1])
    if multiple is None or (query.dtype == "bfloat16" and target.capability < _AMPERE):
        return False
    return all(isinstance(width, int) and width % multiple == 0 for width in widths)


class CudaAttention(Builder):
    """A maker of the kernels' nodes. The flash kernel runs where it applies, and the memory-efficient one elsewhere."""

    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(graph)
        self.target = target
        self._masks: dict[tuple[object, ...], Value] = {}

    def options(self, query: Value, key: Value, value: Value, mask: Value | None, is_causal: bool) -> Operands:
        """The arguments that both directions take. A mask is made ready once, for all that use it."""
        is_plain = mask is None and (not is_causal or query.dims[2] == key.dims[2])
        is_narrow = query.dtype != "float32" and query.dims[3] == value.dims[3] and int(query.dims[3]) <= _FLASH_WIDTH
        has_flash = self.target.has_flash_attention and self.target.capability >= _AMPERE
        if mask is not None:
            if (use := (mask.name, query.dtype, key.dims[2])) not in self._masks:
                like = Value(mask.name, query.dtype, (*mask.dims[:-1], key.dims[2]))
                args: Operands = {
                    "mask": mask,
                    "columns": shape_argument(key.dims)[2],
                    "dtype": Special("dtype", like.dtype),
                }
                self._masks[use] = self.value(ALIGNED_MASK, args, like)
            mask = self._masks[use]
        operands = {"query": query, "key": key, "value": value, "mask": mask}
        return {**operands, "is_causal": is_causal, "flash": has_flash and is_plain and is_narrow}

    def saved(self, query: Value) -> dict[str, Value]:
        """New values for what the forward kernel hands to the backward one, besides its output."""
        batch, heads, rows, _ = query.dims
        padded = Value("logsumexp", "float32", (batch, heads, f"({rows}) + -({rows}) % {_CUDA_ROWS}"))
        likes = {"logsumexp": padded, "seed": Value("seed", "int64", ()), "offset": Value("offset", "int64", ())}
        return {name: self.fresh(like) for name, like in likes.items()}


def bind_cuda_attention(graph: Graph, target: Target) -> Graph:
    """Ensures that attention calls a fused kernel, if one takes its dtype and width on this GPU.

    Only where the log-sum-exp passes between two graphs is it cut to size, and padded again.
    """
    build, match = CudaAttention(graph, target), Matcher(graph)
    handed_on: dict[str, Operands] = {}  # to the backward node, by the stored log-sum-exp

    def options(node: Node, may_flash: bool) -> Operands:
        mask = build.operand("mask") if node.args.get("mask") else None
        query, key, value = map(build.operand, ("query", "key", "value"))
        found = build.options(query, key, value, mask, bool(node.args["is_causal"]))
        return {**found, "flash": found["flash"] and may_flash, "scale": node.args["scale"]}

    def forward(node: Node) -> list[Node]:
        (output, logsumexp), saved = node.values(), build.saved(build.operand("query"))
        args = options(node, may_flash=match.only_readers([logsumexp.name], BACKWARD) is not None)
        handed_on[logsumexp.name] = {**saved, "flash": args["flash"]}
        rows = shape_argument(logsumexp.dims)[2]
        cut = build.instead("aten.slice.Tensor", {"self": saved["logsumexp"], "dim": 2, "start": 0, "end": rows})
        kernel = replace(build.instead(CUDA_FORWARD, args), results=(output, *saved.values()))
        return [kernel, replace(cut, results=(logsumexp,))]

    def backward(node: Node) -> list[Node]:
        stored = build.operand("logsumexp")
        if stored.name not in handed_on:
            pad = (0, Size(f"-({stored.dims[2]}) % {_CUDA_ROWS}"))
            padding: Operands = {"self": stored, "pad": pad, "value": Special("float", "inf")}
            like = build.saved(build.operand("query"))["logsumexp"]
            handed_on[stored.name] = {"logsumexp": build.value("aten.constant_pad_nd.default", padding, like)}
        own = {name: node.args[name] for name in ("grad", "output")}
        return [build.instead(CUDA_BACKWARD, {**own, **options(node, may_flash=False), **handed_on[stored.name]})]

    def rule(node: Node) -> list[Node] | None:
        if node.op not in (FORWARD, BACKWARD) or not suits_cuda(build.operand("query"), build.operand("value"), target):
            return None
        return forward(node) if node.op == FORWARD else backward(node)

    return build.rewrite(rule)
