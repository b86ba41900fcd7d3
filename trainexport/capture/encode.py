"""A traced FX graph as the format's data, with no word of a device or a memory layout."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from trainexport._torch import dispatch, fakes
from trainexport._torch.running import schema_of
from trainexport.artifact.manifest import constant_state
from trainexport.capture.expressions import print_size
from trainexport.capture.failures import DENSE_ONLY
from trainexport.capture.layers import TAG
from trainexport.capture.source_lines import place_of
from trainexport.errors import BuildError
from trainexport.execution.operators import PLACEMENT, dtype_name, resolve
from trainexport.ir import edit
from trainexport.ir.builder import FULL, full_arguments
from trainexport.ir.graph import (
    ITEM_SIZE,
    Argument,
    Atom,
    Graph,
    Input,
    Node,
    Output,
    Phase,
    Ref,
    Role,
    Size,
    Special,
    Value,
)
from trainexport.ops import ASSERT, is_storable

Port = tuple[Role, str]  # an input or output, by its role and key
_PLAIN_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Constants:
    """The tensors that graphs captured, each value once, by state key. ``originals`` are the user's own."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.originals: list[Tensor] = []

    def key(self, tensor: Tensor) -> str:
        tensor = tensor.detach().cpu().resolve_conj().contiguous()
        same = (k for k, t in self.tensors.items() if t.dtype == tensor.dtype and torch.equal(t, tensor))
        key = next(same, constant_state(len(self.tensors)))
        self.tensors.setdefault(key, tensor.clone())
        return key


def returned_nodes(module: fx.GraphModule) -> list[fx.Node]:
    """The nodes whose values a traced graph returns, in order."""
    return dispatch.leaves(module.graph.output_node().args)


def number(value: Atom | complex) -> Atom:
    """A Python number as an argument."""
    if isinstance(value, complex):
        return Special("complex", repr(value))
    return Special("float", repr(value)) if isinstance(value, float) and not math.isfinite(value) else value


class Encoder:
    """Encodes one FX graph. ``symbols`` names the inputs' dimensions, and gains those that depend on the data."""

    def __init__(self, symbols: Mapping[sympy.Symbol, str], constants: Constants, phase: Phase = "forward") -> None:
        self.symbols, self._constants = dict(symbols), constants
        self._namer = edit.Namer(symbols.values())
        self._refs: dict[object, list[Ref | None]] = {}  # each FX node's results
        self._inputs: dict[Port, Input] = {}
        self._nodes: list[Node] = []
        self._tag: tuple[Phase, str] = (phase, "")
        self._op = ""

    def encode(self, module: fx.GraphModule, inputs: Sequence[Port], outputs: Sequence[Port]) -> Graph:
        """``inputs`` and ``outputs`` are the ports of the module's placeholders and results, in order."""
        ports = iter(inputs)
        for node in module.graph.nodes:
            self._tag, self._op = node.meta.get(TAG, self._tag), str(node.target)
            if node.op == "placeholder":
                self._refs[node] = [self._input(next(ports), node.meta["val"])]
            elif node.op == "get_attr":
                self._refs[node] = [self._constant(getattr(module, node.target))]
            elif node.op == "call_function":
                self._call(node)
        names = [ref.name for node in returned_nodes(module) if (ref := self._refs[node][0])]
        return Graph(
            tuple(sorted(self._inputs.values(), key=lambda port: port.role != "state")),
            tuple(self._nodes),
            tuple(Output(role, key, name) for (role, key), name in zip(outputs, names, strict=True)),
        )

    def _size(self, size: fakes.Symbolic) -> Any:
        """The text of a size expression, or a plain number if tracing has pinned it."""
        expression = fakes.expression_of(size)
        return print_size(expression, self.symbols) if expression.free_symbols else _PLAIN_TYPES[type(size)](expression)

    def _new_symbol(self, size: fakes.Symbolic, stem: str) -> str | None:
        """Names a number that depends on the data, where it first appears."""
        symbol = fakes.symbol_from_data(size)
        return None if symbol is None or symbol in self.symbols else self.symbols.setdefault(symbol, self._namer(stem))

    def _value(self, name: str, tensor: Tensor) -> Value:
        if tensor.layout is not torch.strided:
            raise BuildError(f"A sparse tensor appears in {self._where()}. {DENSE_ONLY}")
        if dtype_name(tensor.dtype) not in ITEM_SIZE:
            raise BuildError(
                f"A tensor of {dtype_name(tensor.dtype)} appears in {self._where()}, and a graph holds only "
                f"{', '.join(ITEM_SIZE)}. Compute that in one of those."
            )
        shape = tuple(n if isinstance(n, int) else self._new_symbol(n, "count") or self._size(n) for n in tensor.shape)
        return Value(self._namer(name), dtype_name(tensor.dtype), shape)

    def _result(self, name: str, result: Tensor | fakes.Symbolic | None) -> Value | None:
        if not isinstance(result, fakes.Symbolic):
            return None if result is None else self._value(name, result)
        fresh = self._new_symbol(result, "number")
        return Value(fresh, "float64" if isinstance(result, torch.SymFloat) else "int64") if fresh else None

    def _where(self) -> str:
        return place_of(self._op, self._tag[1])

    def _input(self, port: Port, tensor: Tensor) -> Ref:
        if port not in self._inputs:
            self._inputs[port] = Input(*port, self._value(port[1], tensor))
        return Ref(self._inputs[port].value.name)

    def _constant(self, tensor: object) -> Ref | None:
        if not isinstance(tensor, Tensor):
            return None  # a subgraph, whose operator is refused
        self._constants.originals.append(tensor)
        if tensor.numel() != 1:
            return self._input(("state", self._constants.key(tensor)), tensor)
        value = self._value("constant", tensor)
        self._nodes.append(Node(FULL, full_arguments(value, number(tensor.item())), (value,), *self._tag))
        return Ref(value.name)

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(self._argument, argument))
        if isinstance(argument, fx.Node):
            return self._refs[argument][0] if argument in self._refs else self._argument(argument.meta["val"])
        if isinstance(argument, fakes.Symbolic):
            size = self._size(argument)
            return Size(size) if isinstance(size, str) else number(size)
        return Special("dtype", dtype_name(argument)) if isinstance(argument, torch.dtype) else number(argument)

    def _arguments(self, node: fx.Node, overload: dispatch.Overload) -> dict[str, Argument]:
        """A call's arguments by name. One number for a list is repeated, and a None that is the default is left out."""
        given, args = dispatch.by_name(overload, node.args, node.kwargs), {}
        for declared in schema_of(overload).arguments:
            if declared.name in given and declared.name not in PLACEMENT:
                value = self._argument(given[declared.name])
                if (length := getattr(declared, "N", None)) and not isinstance(value, tuple | None):
                    value = (value,) * length
                if not (value is None and declared.has_default_value() and declared.default_value is None):
                    args[declared.name] = value
        return args

    def _call(self, node: fx.Node) -> None:
        found, op = node.meta.get("val"), str(node.target)
        if node.target is operator.getitem and isinstance(found, Tensor | None):
            self._refs[node] = [self._refs[node.args[0]][self._argument(node.args[1])]]
            return
        is_number = isinstance(found, fakes.Symbolic | int | float)
        if is_number and op != "aten._local_scalar_dense.default":
            return  # arithmetic on sizes, which each user gets as an expression
        if not dispatch.is_overload(node.target):
            raise BuildError(
                f"Cannot capture {getattr(node.target, '__name__', op)} in {self._where()}: a graph is straight-line "
                "code. Write a Python loop of a fixed length instead."
            )
        if found is None and op != ASSERT:
            return  # assertions on sizes come from the shape environment
        args = self._arguments(node, node.target)
        several = found if isinstance(found, list | tuple) else [found]
        results = tuple(self._result(node.name, each) for each in several)
        if not is_number:
            self._refs[node] = [Ref(value.name) if value else None for value in results]
        if op == ASSERT or any(results):
            op = op.removesuffix(".default") if op.startswith("trainexport.") else op
            args = resolve(op).as_stored(args) if is_storable(op) else args
            self._nodes.append(Node(op, args, () if op == ASSERT else results, *self._tag))
