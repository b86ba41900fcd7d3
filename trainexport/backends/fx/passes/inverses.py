"""Pass: a change of form that undoes the one before it is dropped."""

from msgspec.structs import replace

from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node, Ref

RESHAPE, TRANSPOSE, TO = "aten.reshape.default", "aten.transpose.int", "aten._to_copy.default"


def transposed_axes(transpose: Node) -> set[int]:
    return {int(transpose.args[name]) % len(transpose.result.dims) for name in ("dim0", "dim1")}  # type: ignore[arg-type]


def swaps_last_axes(transpose: Node) -> bool:
    rank = len(transpose.result.dims)
    return transposed_axes(transpose) == {rank - 2, rank - 1}


def cancel_inverses(graph: Graph) -> Graph:
    """Ensures that no reshape follows a reshape, and that no transpose, widening or division is undone at once."""
    values, made_by = graph.values(), dict[str, Node]()

    def undoes(node: Node, before: Node) -> bool:
        if node.op == before.op == TRANSPOSE:
            return bool(node.result.dims) and transposed_axes(node) == transposed_axes(before)
        if node.op == before.op == TO:
            return before.result.dtype == "float32" and node.result.dtype in ("float16", "bfloat16")
        is_product_of_quotient = (node.op, before.op) == ("aten.mul.Scalar", "aten.div.Scalar")
        return is_product_of_quotient and node.args["other"] == before.args["other"] != 0

    def rule(node: Node) -> list[Node] | str | None:
        operand = node.args.get("self")
        before = made_by.get(operand.name) if isinstance(operand, Ref) else None
        if before and undoes(node, before) and values[before.ref("self")].type == node.result.type:
            return before.ref("self")
        if node.op == RESHAPE:
            node = (
                replace(node, args=node.args | {"self": before.args["self"]})
                if before and before.op == RESHAPE
                else node
            )
            if values[node.ref("self")].type == node.result.type:
                return node.ref("self")
        made_by.update((value.name, node) for value in node.values())
        return [node]

    return edit.rewrite(graph, rule)
