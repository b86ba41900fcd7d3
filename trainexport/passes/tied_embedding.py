"""Pass, for the CPU: an embedding's gradient is added straight into that of the weight which it is tied to.

Otherwise it takes a table of zeros, and a sum of two tables. On a GPU this form would not be deterministic.
"""

from msgspec.structs import replace

from trainexport.ir.builder import Builder, Operands
from trainexport.ir.graph import Graph, Node, Ref, Value, shape_argument
from trainexport.ir.matcher import Matcher


def add_rows_directly(graph: Graph) -> Graph:
    """Needs nothing. Ensures that the sum of an embedding's gradient and a tensor of its type is an ``index_add``."""
    tables = {node.result.name: node for node in Matcher(graph).nodes("aten.embedding_dense_backward.default")}
    build = Builder(graph)

    def rule(node: Node) -> list[Node] | None:
        if node.op != "aten.add.Tensor" or "alpha" in node.args:
            return None
        operands = node.reads()
        if len(operands) != 2 or tables.keys().isdisjoint(operands):
            return None
        other, name = sorted(operands, key=tables.__contains__)
        table = tables[name]
        if table.args["scale_grad_by_freq"] or any(build.values[each].type != node.result.type for each in operands):
            return None

        def reshaped(source: Value, *shape: int | str) -> Value:
            like = Value(name, source.dtype, shape)
            return build.value("aten.reshape.default", {"self": source, "shape": shape_argument(shape)}, like)

        ids = build.values[table.ref("indices")]
        count = " * ".join(f"({size})" for size in ids.dims) or "1"
        rows = reshaped(build.values[table.ref("grad_output")], count, node.result.dims[1])
        if table.args["padding_idx"] != -1:
            compared: Operands = {"self": reshaped(ids, count, 1), "other": table.args["padding_idx"]}
            padding = build.value("aten.eq.Scalar", compared, Value(name, "bool", (count, 1)))
            masked: Operands = {"self": rows, "mask": padding, "value": 0}
            rows = build.value("aten.masked_fill.Scalar", masked, replace(rows, name=name))
        added: Operands = {"self": Ref(other), "dim": 0, "index": reshaped(ids, count), "source": rows}
        return [build.instead("aten.index_add.default", added)]

    return build.rewrite(rule) if tables else graph
