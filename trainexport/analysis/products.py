"""The operands of matrix products."""

from trainexport import ops
from trainexport.ir.graph import Argument, Node, Ref
from trainexport.ir.matcher import Matcher


def is_plain_product(node: Node) -> bool:
    """Whether it is ``left @ right``, with or without a bias."""
    return node.op in ("aten.mm.default", "aten.addmm.default") and not node.args.keys() & {"alpha", "beta"}


def factors(product: Node) -> tuple[Ref, Ref, Argument]:
    """The left and right operands of an ``mm`` or ``addmm``, and its bias or None."""
    if "mat1" in product.args:
        return Ref(product.ref("mat1")), Ref(product.ref("mat2")), product.args["self"]
    return Ref(product.ref("self")), Ref(product.ref("mat2")), None


def untransposed(match: Matcher, name: str) -> tuple[str, bool]:
    """The matrix behind any number of transposes, and whether they leave it transposed."""
    is_transposed = False
    while transpose := match.made_by(name, "aten.t.default"):
        name, is_transposed = transpose.ref("self"), not is_transposed
    return name, is_transposed


def packed_factor(match: Matcher, node: Node, larger_than: int) -> tuple[Node, bool] | None:
    """The node that unpacks a product's right operand, and whether that is then transposed.

    It is None unless the product can be summed over blocks of the weight: one that has more elements than
    ``larger_than``, in float32. A narrower sum would lose bits.
    """
    if not is_plain_product(node) or node.result.dtype != "float32":
        return None
    _, right, _ = factors(node)
    name, is_transposed = untransposed(match, right.name)
    unpack = match.made_by(name, ops.UNPACK)
    if unpack is None or not all(isinstance(size, int) for size in unpack.result.dims):
        return None
    return (unpack, is_transposed) if unpack.result.size({}) > larger_than else None
