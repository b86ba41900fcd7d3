"""Which ``next/`` outputs of a model may be given the very memory of their ``state/`` input.

That is safe if every node that reads the input must run before the node that writes the output, in whatever order a
runtime takes the nodes. The writer itself may read it too, if it goes element by element.
"""

from collections.abc import Collection, Iterable, Mapping

from onnxscript import ir

from trainexport.backends.onnx.emitter import reads

_BY_ELEMENT = {"Abs", "Add", "Div", "Identity", "Max", "Min", "Mul", "Neg", "Sqrt", "Sub", "Where"}
# A runtime may share memory with the input of these, or leave them out, or fold them into each node that reads them.
_SEE_THROUGH = {"Cast", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
_ARITHMETIC = {"Add", "Div", "Mul", "Sub"}  # and these too, where they scale by a constant or add one
# Any other reader, such as a product, could be fused with the writer into a node that does not go by element.
_NEVER_FUSED = {*_BY_ELEMENT, "Cast", "Concat", "If", "ReduceSum", "ReduceSumSquare", "Reshape", "Scan"}


def _ancestors(node: ir.Node) -> set[ir.Node]:
    found: set[ir.Node] = set()
    waiting = [node]
    while waiting:
        makers = {value.producer() for value in reads(waiting.pop())}
        new = [maker for maker in makers if maker is not None and maker.graph is node.graph and maker not in found]
        found.update(new)
        waiting += new
    return found


def _is_constant(value: ir.Value | None) -> bool:
    return value is not None and (maker := value.producer()) is not None and maker.op_type == "Constant"


def _may_vanish(node: ir.Node) -> bool:
    return node.op_type in _SEE_THROUGH or (node.op_type in _ARITHMETIC and any(map(_is_constant, node.inputs)))


def is_decided_at_run_time(flag: ir.Value) -> bool:
    """Whether a value depends on a model's inputs. A runtime dissolves an If on any other, and its order with it."""
    seen, waiting = {flag}, [flag]
    while waiting:
        if (maker := waiting.pop().producer()) is None:
            return True
        if maker.op_type in ("Shape", "Size"):
            shape = None if (measured := maker.inputs[0]) is None or measured.producer() else measured.shape
            if shape is not None and not shape.is_static():
                return True
        elif maker.op_type != "If":
            waiting += [value for value in maker.inputs if value is not None and value not in seen]
            seen.update(waiting)
        elif maker.inputs[0] is not None:
            waiting.append(maker.inputs[0])
    return False


class _Order:
    """Which nodes of one graph read which values, and which must run before others."""

    def __init__(self, graph: ir.Graph) -> None:
        self._outputs = graph.outputs
        self._readers: dict[ir.Value, set[ir.Node]] = {}
        for node in graph:
            for value in reads(node):
                self._readers.setdefault(value, set()).add(node)
        self._before: dict[ir.Node, set[ir.Node]] = {}
        self._branches: dict[ir.Node, list[_Order]] = {}

    def _all_readers(self, aliases: Iterable[ir.Value]) -> tuple[set[ir.Node], set[ir.Value]]:
        """The nodes that may read these values' memory, and all the values that may stand for it."""
        found, readers, waiting = set(aliases), set[ir.Node](), list(aliases)
        while waiting:
            for node in self._readers.get(waiting.pop(), set()) - readers:
                readers.add(node)
                if _may_vanish(node):
                    found.update(node.outputs)
                    waiting += node.outputs
        return readers, found

    def _writer(self, position: int) -> tuple[ir.Node, int]:
        """Where a runtime leaves out an Identity, the node before it writes the output."""
        value = self._outputs[position]
        while True:
            node = value.producer()
            assert node is not None
            source = node.inputs[0] if node.op_type == "Identity" else None
            if source is None or source.producer() is None or source.graph is not node.graph:
                return node, list(node.outputs).index(value)
            value = source

    def may_overwrite(self, old: ir.Value, aliases: Collection[ir.Value], position: int) -> bool:
        """Whether the output at this position may be written over ``old``, for which the ``aliases`` may stand."""
        readers, aliases = self._all_readers(aliases)
        writer, result = self._writer(position)
        if writer not in self._before:
            self._before[writer] = _ancestors(writer)
        if not readers - {writer} <= self._before[writer]:
            return False
        if writer.op_type == "If":
            return self._branches_may_overwrite(writer, old, aliases, result)
        by_element = writer.op_type in _BY_ELEMENT and all(_same_places(each, old, aliases) for each in writer.inputs)
        return all(node.op_type in _NEVER_FUSED for node in readers) and (by_element or writer not in readers)

    def _branches_may_overwrite(self, node: ir.Node, old: ir.Value, aliases: Collection[ir.Value], result: int) -> bool:
        if node not in self._branches:
            is_lasting = node.inputs[0] is not None and is_decided_at_run_time(node.inputs[0])
            self._branches[node] = [_Order(each.as_graph()) for each in node.attributes.values()] if is_lasting else []
        branches = self._branches[node]
        return bool(branches) and all(branch.may_overwrite(old, aliases, result) for branch in branches)


def _same_places(value: ir.Value | None, old: ir.Value, aliases: Collection[ir.Value]) -> bool:
    """Whether a value is other memory than ``old``, or has each element where that has it."""
    if value is old or value is None or value not in aliases:
        return True
    maker = value.producer()
    return (
        maker is not None
        and maker.op_type in _BY_ELEMENT
        and all(_same_places(each, old, aliases) for each in maker.inputs)
    )


def overwritable(graph: ir.Graph, feeds: Mapping[str, str]) -> list[str]:
    """Of the outputs that ``feeds`` maps to their inputs, those that may share that input's memory."""
    order, inputs = _Order(graph), {value.name: value for value in graph.inputs}
    names = [value.name or "" for value in graph.outputs]
    return [
        name
        for position, name in enumerate(names)
        if name in feeds and order.may_overwrite(inputs[feeds[name]], [inputs[feeds[name]]], position)
    ]
