"""Pass: give contiguous operands to the kernels that assume them. A stored graph says nothing of strides."""

from trainexport import ops
from trainexport.ir import edit
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Node, Ref


def _depends_on_layout(node: Node) -> bool:
    """With a fractional scale, nearest upsampling picks other elements from a channels-last operand."""
    row = ops.traits(node.op)
    if row.dense_if_fractional:
        return any(isinstance(scale, float) and not scale.is_integer() for scale in node.args.values())
    return row.dense


def dense_operands(graph: Graph) -> Graph:
    """Ensures that each operator which the table marks as dense reads results of ``contiguous`` alone."""
    builder = Builder(graph)

    def rule(node: Node) -> list[Node] | None:
        if not _depends_on_layout(node):
            return None
        operands = {atom.name: builder.values[atom.name] for atom in node.atoms() if isinstance(atom, Ref)}
        dense = {name: builder.value("aten.contiguous.default", {"self": v}, v).name for name, v in operands.items()}
        return [edit.redirect(node, dense)]

    return builder.rewrite(rule)
