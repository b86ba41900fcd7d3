"""Passes, for a GPU: normalisations that CUDA's kernels take, and draws and guards in one or two launches."""

from msgspec.structs import replace

from trainexport import ops
from trainexport.ir.builder import Builder, Operands
from trainexport.ir.graph import Graph, Node, Ref, Special, Value
from trainexport.ir.matcher import Matcher

DROPOUT = ops.declare_kernel("cuda_dropout", fresh=True)
_ONE_FOR_ONE = {
    f"trainexport.{name}": ops.declare_kernel(f"cuda_{name}") for name in ("bernoulli", "uniform", "guard_index")
}
BERNOULLI, UNIFORM, GUARD_INDEX = _ONE_FOR_ONE.values()

_NORMALISATIONS = {
    f"aten.native_{kind}_norm{direction}.default" for kind in ("layer", "group") for direction in ("", "_backward")
}
_NARROW = ("float16", "bfloat16")
_TO = "aten._to_copy.default"


def widen_norms(graph: Graph) -> Graph:
    """Ensures that a layer or group normalisation of 16-bit input runs in float32, unless its weight is as narrow.

    The CPU's autocast leaves such a mixture to the kernels, and only the CPU's take it.
    """
    build = Builder(graph)

    def rule(node: Node) -> list[Node] | None:
        if node.op not in _NORMALISATIONS or (dtype := build.operand("input").dtype) not in _NARROW:
            return None
        if node.args.get("weight") and build.operand("weight").dtype == dtype:
            return None
        wide = {}
        for name in ("grad_out", "input", "bias"):
            if node.args.get(name) and (operand := build.operand(name)).dtype in _NARROW:
                cast: Operands = {"self": operand, "dtype": Special("dtype", "float32")}
                wide[name] = Ref(build.value(_TO, cast, replace(operand, dtype="float32")).name)
        results, narrowing = list(node.results), []
        for position, value in enumerate(node.results):
            is_statistic = position > 0 and "grad_out" not in node.args
            if value and value.dtype in _NARROW and not is_statistic:
                results[position] = made = build.fresh(replace(value, dtype="float32"))
                cast = {"self": made, "dtype": Special("dtype", value.dtype)}
                narrowing.append(replace(build.instead(_TO, cast), results=(value,)))
        return [replace(node, args=node.args | wide, results=tuple(results)), *narrowing]

    return build.rewrite(rule)


def bind_jitted(graph: Graph) -> Graph:
    """Ensures that draws and guards call compiled kernels. Dropout draws its mask as it goes, and never stores it."""
    build, match = Builder(graph), Matcher(graph)

    def is_like(tensor: Value, mask: Value) -> bool:
        return tensor.shape == mask.shape and tensor.dtype in ("float32", *_NARROW)

    def rule(node: Node) -> list[Node] | None:
        if node.op in _ONE_FOR_ONE:
            return [replace(node, op=_ONE_FOR_ONE[node.op])]
        if node.op != "aten.native_dropout_backward.default":
            return None
        draw = match.source(node, "mask", "trainexport.bernoulli")
        if draw is None or not is_like(tensor := build.operand("grad_output"), draw.result):
            return None
        options = {name: draw.args[name] for name in ("key", "site", "p")}
        return [build.instead(DROPOUT, {"tensor": tensor, "scale": node.args["scale"], **options})]

    return build.rewrite(rule)
