"""One spelling for each operation: no copies or views as such, explicit dtypes, and no operator of one device."""

import math

from msgspec.structs import replace

from trainexport._torch.traced_operators import CONJUGATE, COPIES, CPU_ATTENTION, RESHAPES, STORED_AS, ZEROS
from trainexport.ir import edit
from trainexport.ir.builder import FULL, Builder, Operands, full_arguments
from trainexport.ir.graph import Graph, Node, Ref, Special, shape_argument

_IDENTITIES = {"clone", "detach", "alias", "lift_fresh", "lift_fresh_copy", "resolve_conj", "resolve_neg", *COPIES}
_RESHAPES = {"view", "reshape", "squeeze", *RESHAPES}
# For each operator that gives one number everywhere: that number, or the name of the argument that holds it.
_FILLS: dict[str, int | str] = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero", *ZEROS), 0),
    **dict.fromkeys(("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    "scalar_tensor": "s",
    "fill": "value",
}
_RENAMED = {
    **STORED_AS,
    "aten.unsafe_split.Tensor": "aten.split.Tensor",
    "aten.unsafe_split_with_sizes.default": "aten.split_with_sizes.default",
}
_ATTENTION = {CPU_ATTENTION: "trainexport.attention", f"{CPU_ATTENTION}_backward": "trainexport.attention_backward"}
_OTHERS = {"copy", "_to_copy", "expand", "t", "slice", "arange", "_assert_async", *_ATTENTION}


def handles(op: str) -> bool:
    """Whether a trace may keep this operator, as it gets its stored spelling here."""
    return op in _RENAMED or op.split(".")[1] in {*_IDENTITIES, *_RESHAPES, *_FILLS, *_OTHERS}


class _Respelling(Builder):
    """A rule for ``edit.rewrite``. ``_made`` has the node that makes each earlier value, in its new spelling."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._made: dict[str, Node] = {}

    def __call__(self, node: Node) -> list[Node] | str:
        self.at, self.nodes = node, []
        found = self._respelt(node)
        if isinstance(found, str):
            return found
        self._made.update((value.name, found) for value in found.values())
        return [*self.nodes, found]

    def _respelt(self, node: Node) -> Node | str:
        """The node to keep in this one's place, or the name of an earlier value that equals its result."""
        if node.op == CONJUGATE and isinstance(number := node.args["self"], Special):
            conjugate = Special("complex", repr(complex(number.text).conjugate()))
            return self.instead(FULL, full_arguments(node.result, conjugate))
        if node.op in _RENAMED:
            return replace(node, op=_RENAMED[node.op])
        if node.op == "prims.convert_element_type.default":
            return self._converted("a")
        namespace, name = node.op.split(".")[:2]
        if namespace != "aten" or node.op == "aten.view.dtype":
            return node
        if name in _IDENTITIES or (name == "slice" and _is_whole_slice(node)):
            return node.ref("self")
        if name in _FILLS:
            return self._fill(_FILLS[name])
        if name in _RESHAPES:
            return self._reshape()
        if name in ("_to_copy", "expand", "copy"):
            return self._converted("src" if name == "copy" else "self")
        if name == "t":
            return self._input_of(node.op) or node
        if name == "arange":
            return self.instead(node.op, node.args | {"dtype": Special("dtype", node.result.dtype)})
        return self._attention(_ATTENTION[name]) if name in _ATTENTION else node

    def _input_of(self, op: str) -> str | None:
        """If this node's input was made by the operator ``op``, what that was applied to."""
        inner = self._made.get(self.at.ref("self"))
        return inner.ref("self") if inner and inner.op == op else None

    def _fill(self, fill: int | str) -> Node | str:
        if isinstance(fill, str) and isinstance(self.at.args[fill], Ref):
            return self._converted(fill)
        return self.instead(FULL, full_arguments(self.at.result, self.at.args[fill] if isinstance(fill, str) else fill))

    def _converted(self, argument: str) -> Node | str:
        """An operand, cast and broadcast to the type of the node's result."""
        value, result = self.operand(argument), self.at.result
        cast: Operands = {"self": value, "dtype": Special("dtype", result.dtype)}
        if value.shape == result.shape:
            return value.name if value.dtype == result.dtype else self.instead("aten._to_copy.default", cast)
        if value.dtype != result.dtype:
            value = self.value("aten._to_copy.default", cast, replace(value, dtype=result.dtype))
        return self.instead("aten.expand.default", {"self": value, "size": shape_argument(result.dims)})

    def _reshape(self) -> Node | str:
        """A squeeze becomes one too, so that it never removes a dynamic axis that happens to be 1."""
        source = self._input_of("aten.reshape.default") or self.at.ref("self")
        if self.values[source].shape == self.at.result.shape:
            return source
        return self.instead("aten.reshape.default", {"self": Ref(source), "shape": shape_argument(self.at.result.dims)})

    def _attention(self, op: str) -> Node:
        given, width = self.at.args, self.operand("query").dims[-1]
        if given.get("dropout_p") or not isinstance(width, int):
            return self.at
        args = {name: given[name] for name in ("query", "key", "value")}
        if "grad_out" in given:
            args = {"grad": given["grad_out"], **args, "output": given["out"], "logsumexp": given["logsumexp"]}
        args |= {"mask": given.get("attn_mask"), "is_causal": given.get("is_causal", False)}
        return self.instead(op, args | {"scale": given.get("scale", 1 / math.sqrt(width))})


def _is_whole_slice(node: Node) -> bool:
    from_start, to_end = node.args.get("start") in (None, 0), node.args.get("end") in (None, 2**63 - 1)
    return from_start and to_end and node.args.get("step", 1) == 1


def canonicalise(graph: Graph) -> Graph:
    return edit.rewrite(graph, _Respelling(graph))
