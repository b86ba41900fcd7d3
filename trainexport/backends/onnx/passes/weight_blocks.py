"""Pass: a product with a very large packed weight unpacks a block of its rows at a time."""

from msgspec.structs import replace

from trainexport import ops
from trainexport.analysis.products import factors, packed_factor
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Node, Ref, Value
from trainexport.ir.matcher import Matcher

_BLOCK = 1 << 22  # elements


def _sliced(build: Builder, value: Value, axis: int, start: int, end: int) -> Value:
    shape = (end - start, value.dims[1]) if axis == 0 else (value.dims[0], end - start)
    like = replace(value, shape=shape)
    return build.value("aten.slice.Tensor", {"self": value, "dim": axis, "start": start, "end": end}, like)


def _block(build: Builder, unpack: Node, start: int, end: int) -> Value:
    parts = {
        name: _sliced(build, build.values[each.name], 0, start, end)
        for name, each in unpack.args.items()
        if isinstance(each, Ref)
    }
    like = replace(unpack.result, shape=(end - start, unpack.result.dims[1]))
    return build.value(ops.UNPACK, {**unpack.args, **parts}, like)


def multiply_in_blocks(graph: Graph) -> Graph:
    """Ensures that no float32 product unpacks much more than one block at once."""
    match, build = Matcher(graph), Builder(graph)

    def product(left: Value, right: Value) -> Value:
        like = replace(build.at.result, shape=(left.dims[0], right.dims[1]))
        return build.value("aten.mm.default", {"self": left, "mat2": right}, like)

    def rule(node: Node) -> list[Node] | None:
        if not (packed := packed_factor(match, node, larger_than=2 * _BLOCK)):
            return None
        unpack, is_transposed = packed
        left, _, bias = factors(node)
        rows, columns = map(int, unpack.result.dims)
        step, found = max(_BLOCK // columns, 1), list[Value]()
        for start in range(0, rows, step):
            end = min(start + step, rows)
            block = _block(build, unpack, start, end)
            if is_transposed:
                block = build.value("aten.t.default", {"self": block}, replace(block, shape=block.dims[::-1]))
                found.append(product(build.values[left.name], block))
            else:
                term = product(_sliced(build, build.values[left.name], 1, start, end), block)
                found = [build.value("aten.add.Tensor", {"self": found[0], "other": term}, term) if found else term]
        if is_transposed:
            build.value("aten.cat.default", {"tensors": tuple(Ref(each.name) for each in found), "dim": 1}, node.result)
        if bias is not None:
            return [build.instead("aten.add.Tensor", {"self": build.nodes[-1].result, "other": bias})]
        return [replace(build.nodes.pop(), results=node.results)]

    return build.rewrite(rule) if match.nodes(ops.UNPACK) else graph
