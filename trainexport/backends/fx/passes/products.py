"""What the passes over matrix products share."""

from torch import Tensor

from trainexport.ir.graph import Argument, Node


def operands(node: Node) -> dict[str, Argument] | None:
    """A float32 ``left @ right + bias`` by those names, or None if the node is anything else."""
    if node.op not in ("aten.mm.default", "aten.addmm.default") or node.args.keys() & {"alpha", "beta"}:
        return None
    if node.result.dtype != "float32":
        return None
    left, bias = (node.args["mat1"], node.args["self"]) if "mat1" in node.args else (node.args["self"], None)
    return {"left": left, "right": node.args["mat2"], "bias": bias}


def with_bias(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product.add_(bias)
