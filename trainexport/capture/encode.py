"""A traced FX graph as the format's data, with no word of a device or a memory layout."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from trainexport._torch import dispatch, fakes
from trainexport._torch.running import schema_of
from trainexport.capture.expressions import print_size
from trainexport.capture.layers import TAG
from trainexport.errors import BuildError, layer_in_words
from trainexport.execution.operators import PLACEMENT, dtype_name, resolve
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Input, Node, Output, Phase, Ref, Role, Size, Special, Value
from trainexport.ops import ASSERT, is_storable

Port = tuple[Role, str]
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Constants:
    """The tensors that graphs captured, each value once, by state key. ``originals`` are the user's own."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.originals: list[torch.Tensor] = []

    def key(self, tensor: torch.Tensor) -> str:
        tensor = tensor.detach().cpu().resolve_conj().contiguous()
        same = (k for k, t in self.tensors.items() if t.dtype == tensor.dtype and torch.equal(t, tensor))
        key = next(same, f"constant/{len(self.tensors)}")
        self.tensors.setdefault(key, tensor.clone())
        return key


def number(value: Any) -> Any:
    """A Python number as an argument."""
    if isinstance(value, complex):
        return Special("complex", repr(value))
    return Special("float", repr(value)) if isinstance(value, float) and not math.isfinite(value) else value


class Encoder:
    """``symbols`` names the inputs' dimensions; those that depend on the data are added to it."""

    def __init__(self, symbols: Mapping[Any, str], constants: Constants, phase: Phase = "forward") -> None:
        self.symbols, self._constants = dict(symbols), constants
        self._namer = edit.Namer(symbols.values())
        self._found: dict[fx.Node, Any] = {}
        self._inputs: dict[Port, Input] = {}
        self._nodes: list[Node] = []
        self._tag: tuple[Phase, str] = (phase, "")

    def encode(self, module: fx.GraphModule, inputs: Sequence[Port], outputs: Sequence[Port]) -> Graph:
        ports = iter(inputs)
        for node in module.graph.nodes:
            self._tag = node.meta.get(TAG, self._tag)
            if node.op == "placeholder":
                self._found[node] = self._input(next(ports), node.meta["val"])
            elif node.op == "get_attr":
                self._found[node] = self._constant(getattr(module, node.target))
            elif node.op == "call_function":
                self._call(node)
        results = [self._found[node].name for node in module.graph.output_node().args[0]]  # type: ignore[union-attr, index]
        return Graph(
            tuple(sorted(self._inputs.values(), key=lambda port: port.role != "state")),
            tuple(self._nodes),
            tuple(Output(role, key, name) for (role, key), name in zip(outputs, results, strict=True)),
        )

    def size(self, size: Any) -> Any:
        """A number, or the text of a size expression."""
        if not isinstance(size, _SYMBOLIC):
            return size
        expression = fakes.expression_of(size)
        if expression.free_symbols:
            return print_size(expression, self.symbols)
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(size)](expression)

    def _new_symbol(self, size: Any, stem: str) -> str | None:
        """Names a number that depends on the data, where it first appears."""
        made = fakes.expression_of(size, as_made=True) if isinstance(size, _SYMBOLIC) else None
        if made is None or not made.is_Symbol or made in self.symbols or not str(made).startswith(("u", "zuf")):
            return None
        return self.symbols.setdefault(made, self._namer(stem))

    def _value(self, name: str, tensor: Any) -> Value | None:
        if tensor is None:
            return None
        if isinstance(tensor, _SYMBOLIC):
            fresh = self._new_symbol(tensor, "number")
            return Value(fresh, "float64" if isinstance(tensor, torch.SymFloat) else "int64") if fresh else None
        if tensor.layout is not torch.strided:
            raise BuildError(
                f"A sparse tensor appears in {layer_in_words(self._tag[1])}, and a graph holds dense ones only."
            )
        shape = tuple(self._new_symbol(size, "count") or self.size(size) for size in tensor.shape)
        return Value(self._namer(name), dtype_name(tensor.dtype), shape)

    def _input(self, port: Port, tensor: torch.Tensor) -> Ref:
        if port not in self._inputs:
            value = self._value(port[1], tensor)
            assert value is not None
            self._inputs[port] = Input(*port, value)
        return Ref(self._inputs[port].value.name)

    def _constant(self, tensor: Any) -> Ref | None:
        if not isinstance(tensor, torch.Tensor):
            return None  # a subgraph, whose operator is refused
        self._constants.originals.append(tensor)
        if tensor.numel() != 1:
            return self._input(("state", self._constants.key(tensor)), tensor)
        value = self._value("constant", tensor)
        assert value is not None
        args = {"size": value.dims, "fill_value": number(tensor.item()), "dtype": Special("dtype", value.dtype)}
        self._nodes.append(Node("aten.full.default", args, (value,), *self._tag))
        return Ref(value.name)

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(self._argument, argument))
        if isinstance(argument, fx.Node):
            return self._argument(argument.meta["val"]) if argument not in self._found else self._found[argument]
        if isinstance(argument, _SYMBOLIC):
            size = self.size(argument)
            return Size(size) if isinstance(size, str) else number(size)
        return Special("dtype", dtype_name(argument)) if isinstance(argument, torch.dtype) else number(argument)

    def _call(self, node: fx.Node) -> None:
        target: Any = node.target
        found, op = node.meta.get("val"), str(target)
        if target is operator.getitem and isinstance(found, torch.Tensor | None):
            self._found[node] = self._found[node.args[0]][node.args[1]]  # type: ignore[index]
            return
        if isinstance(found, (*_SYMBOLIC, int, float)) and op != "aten._local_scalar_dense.default":
            return  # arithmetic on sizes, which each user gets as an expression
        if not dispatch.is_overload(target):
            raise BuildError(
                f"Cannot capture {getattr(target, '__name__', op)} in {layer_in_words(self._tag[1])}: a graph is "
                "straight-line code. Compute both sides and choose with torch.where."
            )
        if found is None and op != ASSERT:
            return  # assertions on sizes come from the shape environment
        given = dispatch.by_name(target, node.args, node.kwargs)
        args = {}
        for argument in schema_of(target).arguments:
            if argument.name in given and argument.name not in PLACEMENT:
                value = self._argument(given[argument.name])
                if argument.N and not isinstance(value, tuple | None):
                    value = (value,) * argument.N
                if not (value is None and argument.has_default_value() and argument.default_value is None):
                    args[argument.name] = value
        several = isinstance(found, list | tuple)
        results = tuple(self._value(node.name, each) for each in (found if several else [found]))  # type: ignore[union-attr]
        if op == ASSERT or any(results):
            op = op.removesuffix(".default") if op.startswith("trainexport.") else op
            args = resolve(op).as_stored(args) if is_storable(op) else args
            self._nodes.append(Node(op, args, () if op == ASSERT else results, *self._tag))
        refs = [value and Ref(value.name) for value in results]
        if not isinstance(found, (*_SYMBOLIC, int, float)):
            self._found[node] = refs if several else refs[0]
