"""Guarding every index and assertion of a graph, so that a bad batch raises a flag and nothing else."""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from trainexport.artifact import edit
from trainexport.artifact.graph import Argument, Graph, Node, Output, Ref, Size, Special, Value
from trainexport.artifact.signature import Guard
from trainexport.builder.capture.encode import ASSERT, place

Bound = int | str
# The operators that take `index` along `dim` of `self`, and whether they accept negative indices.
_ALONG_DIM = {
    **dict.fromkeys(("gather", "index_select", "index_add", "index_copy", "index_reduce"), False),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), False),
    "index_fill": True,
}
_CLASS_LOSSES = ("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward")
_MARGIN_LOSSES = ("multi_margin_loss", "multi_margin_loss_backward")
_INTEGERS = ("uint8", "int8", "int16", "int32", "int64")


def _product(shape: tuple[Bound, ...]) -> Bound:
    text = " * ".join(f"({size})" for size in shape) or "1"
    return text if any(isinstance(size, str) for size in shape) else int(edit.sizes.evaluate(text, {}))


def _size(bound: Bound) -> Argument:
    return bound if isinstance(bound, int) else Size(bound)


class _Guarder:
    def __init__(self, graph: Graph) -> None:
        self.values, self.namer = graph.values(), edit.Namer(edit.names_in(graph))
        self.nodes: list[Node] = []
        self.flags: dict[str, str] = {}  # each flag, and what it means when it is false
        self._made: dict[bytes, Node] = {}

    def _add(self, at: Node, op: str, args: dict[str, Argument], *results: Value) -> Node:
        """The backward pass asks for the guards of the forward pass again, and gets the same nodes."""
        identity = msgspec.json.encode((op, args))
        if identity not in self._made:
            named = tuple(replace(value, name=self.namer(value.name)) for value in results)
            self.values.update((value.name, value) for value in named)
            self._made[identity] = Node(op, args, named, at.phase, at.layer)
            self.nodes.append(self._made[identity])
        return self._made[identity]

    def _index(
        self, at: Node, index: Argument, what: str, high: Bound, wraps: bool = False, ignore: Argument = None
    ) -> Argument:
        if not isinstance(index, Ref) or self.values[index.name].dtype in ("bool", "uint8"):
            return index
        low = (-high if isinstance(high, int) else f"-({high})") if wraps else 0
        args = {"index": index, "low": _size(low), "high": _size(high)} | ({} if ignore is None else {"ignore": ignore})
        safe = replace(self.values[index.name], name=f"{index.name}_guarded")
        node = self._add(at, "trainexport.guard_index", args, safe, Value("in_range", "bool", ()))
        allowed = f"from 0 to {high - 1}" if isinstance(high, int) else f"below {high}"
        allowed += "" if ignore is None else f", or {ignore} to ignore one"
        self.flags.setdefault(node.values()[1].name, f"Expected {what} {allowed} in {place(at.layer)}.")
        return Ref(node.result.name)

    def _require_all(self, at: Node, passed: str, problem: str) -> None:
        if self.values[passed].shape != () or self.values[passed].dtype != "bool":
            passed = self._add(at, "aten.all.default", {"self": Ref(passed)}, Value("passed", "bool", ())).result.name
        self.flags.setdefault(passed, problem)

    def _or_else(self, at: Node, tensor: str, passed: str, harmless: int, problem: str) -> Ref:
        """The tensor, with a harmless number wherever it did not pass."""
        self._require_all(at, passed, problem)
        failed = self._add(at, "aten.logical_not.default", {"self": Ref(passed)}, self.values[passed]).result.name
        args: dict[str, Argument] = {"self": Ref(tensor), "mask": Ref(failed), "value": harmless}
        return Ref(self._add(at, "aten.masked_fill.Scalar", args, self.values[tensor]).result.name)

    def _probabilities(self, at: Node, tensor: str) -> Ref:
        value = self.values[tensor]
        clamped = self._add(at, "aten.clamp.default", {"self": Ref(tensor), "min": 0, "max": 1}, value).result.name
        args: dict[str, Argument] = {"self": Ref(tensor), "other": Ref(clamped)}
        same = self._add(at, "aten.eq.Tensor", args, replace(value, dtype="bool")).result.name
        problem = f"Expected the inputs and targets of binary cross-entropy to be from 0 to 1 in {place(at.layer)}."
        return self._or_else(at, tensor, same, 0, problem)

    def _divisor(self, at: Node, tensor: str) -> Ref:
        flags = replace(self.values[tensor], dtype="bool")
        usable = self._add(at, "aten.ne.Scalar", {"self": Ref(tensor), "other": 0}, flags).result.name
        return self._or_else(at, tensor, usable, 1, f"An integer is divided by zero in {place(at.layer)}.")

    def _indices(self, node: Node, shape: tuple[Bound, ...]) -> Argument:
        found, axis = [], 0
        indices = node.args["indices"]
        assert isinstance(indices, tuple)
        for index in indices:
            found.append(self._index(node, index, "indices", shape[axis], wraps=True))
            is_mask = isinstance(index, Ref) and self.values[index.name].dtype in ("bool", "uint8")
            axis += len(self.values[index.name].dims) if isinstance(index, Ref) and is_mask else 1
        return tuple(found)  # type: ignore[arg-type]

    def guarded_arguments(self, node: Node) -> Mapping[str, Argument]:
        name, args = node.op.split(".")[1], node.args
        first = args.get("self", args.get("weight"))
        shape = (self.values[first.name].dims if isinstance(first, Ref) else ()) or (1,)
        if name in ("embedding", "embedding_dense_backward"):
            rows = args.get("num_weights", shape[0])
            high = rows.expression if isinstance(rows, Size) else rows
            return {"indices": self._index(node, args["indices"], "ids", high)}  # type: ignore[arg-type]
        if name in _CLASS_LOSSES or name in _MARGIN_LOSSES:
            classes = shape[min(1, len(shape) - 1)]
            return {
                "target": self._index(node, args["target"], "class labels", classes, ignore=args.get("ignore_index"))
            }
        if name in _ALONG_DIM:
            return {"index": self._index(node, args["index"], "indices", shape[args["dim"]], _ALONG_DIM[name])}  # type: ignore[index]
        if name in ("index", "index_put"):
            return {"indices": self._indices(node, shape)}
        if name in ("take", "put"):
            return {"index": self._index(node, args["index"], "indices", _product(shape), wraps=True)}
        if name in ("max_unpool2d", "max_unpool3d"):
            return {
                "indices": self._index(node, args["indices"], "indices", _product(node.result.dims[-int(name[-2]) :]))
            }
        if name in ("binary_cross_entropy", "binary_cross_entropy_backward"):
            return {argument: self._probabilities(node, node.ref(argument)) for argument in ("self", "target")}
        divides = name in ("div", "floor_divide", "remainder", "fmod") and node.result.dtype in _INTEGERS
        return {"other": self._divisor(node, node.ref("other"))} if divides and isinstance(args["other"], Ref) else {}

    def visit(self, node: Node) -> None:
        if node.op == ASSERT:
            self._require_all(
                node, node.ref("self"), f"A check failed in {place(node.layer)}: {node.args['assert_msg']}."
            )
        else:
            self.nodes.append(replace(node, args={**node.args, **self.guarded_arguments(node)}))


def add_guards(graph: Graph) -> tuple[Graph, tuple[Guard, ...]]:
    """The graph with a ``fault`` output, and what each of its values means."""
    guarder = _Guarder(graph)
    for node in graph.nodes:
        guarder.visit(node)
    fault = Value(guarder.namer("fault"), "int64", ())
    phase = (
        "backward"
        if any(n.phase == "backward" for n in guarder.nodes for v in n.values() if v.name in guarder.flags)
        else "forward"
    )
    if guarder.flags:
        summary = Node("trainexport.first_fault", {"passed": tuple(map(Ref, guarder.flags))}, (fault,), phase)  # type: ignore[arg-type]
    else:
        summary = Node(
            "aten.full.default", {"size": (), "fill_value": 0, "dtype": Special("dtype", "int64")}, (fault,), "forward"
        )
    graph = Graph(graph.inputs, (*guarder.nodes, summary), (*graph.outputs, Output("fault", "fault", fault.name)))
    integers = [port for port in graph.inputs if port.role == "batch" and port.value.dtype in _INTEGERS]
    reached = {port.key: _reached_as_integers(graph, port.value.name) for port in integers}
    causes = {flag: tuple(key for key, names in reached.items() if flag in names) for flag in guarder.flags}
    return graph, tuple(Guard(problem, causes[flag]) for flag, problem in guarder.flags.items())


def _reached_as_integers(graph: Graph, root: str) -> set[str]:
    """The values made from an input without passing through floating point: those that it can be blamed for."""
    found = {root}
    for node in graph.nodes:
        if not found.isdisjoint(node.reads()):
            found.update(value.name for value in node.values() if value.dtype in (*_INTEGERS, "bool"))
    return found
