"""One spelling for each operation: no copies or views as such, explicit dtypes, and no operator of one device."""

import math
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from trainexport._torch import traced_operators
from trainexport.ir import edit
from trainexport.ir.graph import Argument, Graph, Node, Ref, Special, Value, shape_argument

_IDENTITIES = {
    *"clone detach alias lift_fresh lift_fresh_copy resolve_conj resolve_neg".split(),
    *traced_operators.COPIES,
}
_RESHAPES = {"view", "reshape", "squeeze", *traced_operators.RESHAPES}
_FILLS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero", *traced_operators.ZEROS), 0),
    **dict.fromkeys(("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **{
        "full": "fill_value",
        "full_like": "fill_value",
        "new_full": "fill_value",
        "scalar_tensor": "s",
        "fill": "value",
    },
}
_RENAMED = {
    **traced_operators.STORED_AS,
    "aten.unsafe_split.Tensor": "aten.split.Tensor",
    "aten.unsafe_split_with_sizes.default": "aten.split_with_sizes.default",
}
_ATTENTION = traced_operators.CPU_ATTENTION
_OTHERS = {"copy", "_to_copy", "expand", "t", "slice", "arange", "_assert_async", _ATTENTION, f"{_ATTENTION}_backward"}


def handles(op: str) -> bool:
    return op in _RENAMED or op.split(".")[1] in {*_IDENTITIES, *_RESHAPES, *_FILLS, *_OTHERS}


class _Rules:
    def __init__(self, graph: Graph) -> None:
        self.values, self.namer = graph.values(), edit.Namer(edit.names_in(graph))
        self.made: dict[str, Node] = {}

    def __call__(self, node: Node) -> list[Node] | str | None:
        found = self._rewrite(node)
        for each in [node] if found is None else [] if isinstance(found, str) else found:
            self.made.update((value.name, each) for value in each.values())
        return found

    def _rewrite(self, node: Node) -> list[Node] | str | None:
        if node.op in _RENAMED:
            return [replace(node, op=_RENAMED[node.op])]
        if node.op == "prims.convert_element_type.default":
            return self._like(node, node.ref("a"))
        namespace, name = node.op.split(".")[:2]
        if namespace != "aten" or node.op == "aten.view.dtype":
            return None
        if name in _IDENTITIES:
            return node.ref("self")
        if name in _FILLS:
            return self._fill(node, _FILLS[name])
        rules: dict[str, Callable[[Node], list[Node] | str | None]] = {
            **dict.fromkeys(_RESHAPES, self._reshape),
            **dict.fromkeys(("_to_copy", "expand"), lambda n: self._like(n, n.ref("self"))),
            "copy": lambda n: self._like(n, n.ref("src")),
            "t": self._transpose,
            "slice": self._slice,
            "arange": lambda n: [replace(n, args=n.args | {"dtype": Special("dtype", n.result.dtype)})],
            _ATTENTION: self._attention,
            f"{_ATTENTION}_backward": self._attention,
        }
        return rules[name](node) if name in rules else None

    def _fill(self, node: Node, fill: Any) -> list[Node] | str:
        fill = node.args[fill] if isinstance(fill, str) else fill
        if isinstance(fill, Ref):
            return self._like(node, fill.name)
        args = {
            "size": shape_argument(node.result.dims),
            "fill_value": fill,
            "dtype": Special("dtype", node.result.dtype),
        }
        return [replace(node, op="aten.full.default", args=args)]

    def _like(self, node: Node, source: str) -> list[Node] | str:
        """The source, cast and broadcast to the type of the node's result."""
        value, result, nodes = self.values[source], node.result, []
        if value.dtype != result.dtype:
            cast = result if value.shape == result.shape else Value(self.namer(source), result.dtype, value.shape)
            args: dict[str, Argument] = {"self": Ref(source), "dtype": Special("dtype", result.dtype)}
            nodes.append(replace(node, op="aten._to_copy.default", args=args, results=(cast,)))
            source = cast.name
        if value.shape != result.shape:
            args = {"self": Ref(source), "size": shape_argument(result.dims)}
            nodes.append(replace(node, op="aten.expand.default", args=args))
        return nodes or source

    def _reshape(self, node: Node) -> list[Node] | str:
        """A squeeze becomes one too, so that it never removes a dynamic axis that happens to be 1."""
        source = node.ref("self")
        if source in self.made and self.made[source].op == "aten.reshape.default":
            source = self.made[source].ref("self")
        if self.values[source].shape == node.result.shape:
            return source
        args: dict[str, Argument] = {"self": Ref(source), "shape": shape_argument(node.result.dims)}
        return [replace(node, op="aten.reshape.default", args=args)]

    def _transpose(self, node: Node) -> str | None:
        inner = self.made.get(node.ref("self"))
        return inner.ref("self") if inner and inner.op == node.op else None

    def _slice(self, node: Node) -> str | None:
        whole = node.args.get("start") in (None, 0) and node.args.get("end") in (None, 2**63 - 1)
        return node.ref("self") if whole and node.args.get("step", 1) == 1 else None

    def _attention(self, node: Node) -> list[Node] | None:
        width = self.values[node.ref("query")].dims[-1]
        if node.args.get("dropout_p") or not isinstance(width, int):
            return None
        args = {name: node.args[name] for name in ("query", "key", "value")}
        op = "trainexport.attention"
        if "grad_out" in node.args:
            op += "_backward"
            args = {
                "grad": node.args["grad_out"],
                **args,
                "output": node.args["out"],
                "logsumexp": node.args["logsumexp"],
            }
        args |= {"mask": node.args.get("attn_mask"), "is_causal": node.args.get("is_causal", False)}
        return [replace(node, op=op, args=args | {"scale": node.args.get("scale", 1 / math.sqrt(width))})]


def canonicalise(graph: Graph) -> Graph:
    return edit.rewrite(graph, _Rules(graph))
