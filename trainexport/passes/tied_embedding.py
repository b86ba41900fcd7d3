"""Pass, for the CPU: an embedding's gradient is added straight into that of the weight which it is tied to.

Otherwise it takes a table of zeros, and a sum of two tables. On a GPU this form would not be deterministic.
"""

from msgspec.structs import replace

from trainexport.ir import edit
from trainexport.ir.graph import Argument, Graph, Node, Ref, Value, shape_argument


def add_rows_directly(graph: Graph) -> Graph:
    producers = graph.producers()
    tables = {name: n for name, n in producers.items() if n.op == "aten.embedding_dense_backward.default"}
    if not tables:
        return graph
    values, namer = graph.values(), edit.Namer(edit.names_in(graph))

    def rule(node: Node) -> list[Node] | None:
        operands = node.reads()
        if (
            node.op != "aten.add.Tensor"
            or "alpha" in node.args
            or len(operands) != 2
            or tables.keys().isdisjoint(operands)
        ):
            return None
        other, name = sorted(operands, key=tables.__contains__)
        table = tables[name]
        if table.args["scale_grad_by_freq"] or any(
            replace(values[n], name="_") != replace(node.result, name="_") for n in operands
        ):
            return None
        ids, nodes = values[table.ref("indices")], []
        count = " * ".join(f"({size})" for size in ids.dims) or "1"

        def add(op: str, args: dict[str, Argument], dtype: str, *shape: int | str) -> Ref:
            nodes.append(replace(node, op=op, args=args, results=(Value(namer(name), dtype, shape),)))  # type: ignore[arg-type]
            return Ref(nodes[-1].result.name)

        def reshaped(source: Argument, dtype: str, *shape: int | str) -> Ref:
            return add("aten.reshape.default", {"self": source, "shape": shape_argument(shape)}, dtype, *shape)

        rows = reshaped(table.args["grad_output"], node.result.dtype, count, node.result.dims[1])
        if table.args["padding_idx"] != -1:
            column = reshaped(Ref(ids.name), ids.dtype, count, 1)
            padding = add("aten.eq.Scalar", {"self": column, "other": table.args["padding_idx"]}, "bool", count, 1)
            rows = add(
                "aten.masked_fill.Scalar",
                {"self": rows, "mask": padding, "value": 0},
                node.result.dtype,
                count,
                node.result.dims[1],
            )
        args: dict[str, Argument] = {
            "self": Ref(other),
            "dim": 0,
            "index": reshaped(Ref(ids.name), ids.dtype, count),
            "source": rows,
        }
        return [*nodes, replace(node, op="aten.index_add.default", args=args)]

    return edit.rewrite(graph, rule)
