"""Pass: give contiguous operands to the kernels that assume them. A stored graph says nothing of strides."""

from msgspec.structs import replace

from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node, Ref

_ASSUME_CONTIGUOUS = frozenset(
    f"aten.{name}"
    for name in (
        "native_group_norm.default",
        "native_group_norm_backward.default",
        "view_as_complex.default",
        "view.dtype",
        "_weight_norm_interface.default",
        "_weight_norm_interface_backward.default",
        "_cdist_backward.default",
        "_pdist_forward.default",
        "_pdist_backward.default",
        "nll_loss2d_backward.default",
        "adaptive_max_pool3d_backward.default",
    )
)
_NEAREST = ("aten.upsample_nearest2d.default", "aten.upsample_nearest3d.default")


def _depends_on_layout(node: Node) -> bool:
    """With a fractional scale, nearest upsampling picks other elements from a channels-last operand."""
    if node.op in _NEAREST:
        return any(isinstance(scale, float) and not scale.is_integer() for scale in node.args.values())
    return node.op in _ASSUME_CONTIGUOUS


def dense_operands(graph: Graph) -> Graph:
    values, namer = graph.values(), edit.Namer(edit.names_in(graph))

    def rule(node: Node) -> list[Node] | None:
        if not _depends_on_layout(node):
            return None
        dense = {atom.name: namer(atom.name) for atom in node.atoms() if isinstance(atom, Ref)}
        copies = [
            replace(
                node, op="aten.contiguous.default", args={"self": Ref(old)}, results=(replace(values[old], name=new),)
            )
            for old, new in dense.items()
        ]
        return [*copies, edit.redirect(node, dense)]

    return edit.rewrite(graph, rule)
