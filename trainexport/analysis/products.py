"""The operands of matrix products."""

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
