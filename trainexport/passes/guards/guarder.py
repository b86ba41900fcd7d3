"""Writing the nodes that check a node's arguments, and the flags that say whether they passed."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from trainexport import ops
from trainexport.errors import layer_in_words
from trainexport.ir import sizes
from trainexport.ir.builder import FULL, Builder, Operands, arguments, full_arguments
from trainexport.ir.graph import Argument, DType, Graph, Node, Ref, Size, Special, Value, bare_dims

Bound = int | str
INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
MASKS = ("bool", "uint8")


def length_of(value: Value, axis: Argument) -> Bound:
    assert isinstance(axis, int)
    return value.dims[axis] if value.dims else 1


def product(shape: Sequence[Bound]) -> Bound:
    text = " * ".join(f"({size})" for size in shape) or "1"
    return text if any(isinstance(size, str) for size in shape) else int(sizes.evaluate(text, {}))


def as_argument(bound: Bound) -> int | Size:
    return bound if isinstance(bound, int) else Size(bound)


def as_bound(argument: Argument) -> Bound:
    assert isinstance(argument, int | Size), argument
    return argument.expression if isinstance(argument, Size) else argument


class Guarder(Builder):
    """``at`` is the node in hand. A ``problem`` is a sentence without its end, which names that node's layer."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.flags: dict[str, str] = {}  # each flag, and what it means when it is false
        self._made: dict[bytes, Node] = {}
        self._batch_dims = {name for port in graph.inputs for _, name in bare_dims(port.value)}

    @property
    def row(self) -> ops.Operator:
        return ops.traits(self.at.op)

    def operands(self, argument: str) -> list[Value | None]:
        """The values in a list that the node in hand takes as ``argument``."""
        items = self.at.args[argument]
        assert isinstance(items, tuple)
        return [self.values[item.name] if isinstance(item, Ref) else None for item in items]

    def depends_on_data(self, bound: Bound) -> bool:
        return isinstance(bound, str) and not sizes.names(bound) <= self._batch_dims

    def add(self, op: str, operands: Operands, *results: Value) -> Node:
        """The backward pass asks for the guards of the forward pass again, and gets the same nodes."""
        identity = msgspec.json.encode((op, arguments(operands)))
        if identity not in self._made:
            self._made[identity] = super().add(op, operands, *results)
        return self._made[identity]

    def call(self, op: str, operand: Value, result: Value | None = None, **args: Argument | Value) -> Value:
        """An ATen operator on ``operand``. The result is of the operand's type, unless another is given."""
        return self.value(f"aten.{op}", {"self": operand, **args}, result or operand)

    def test(self, op: str, operand: Value, **args: Argument | Value) -> Value:
        """An operator that gives a boolean for each element."""
        return self.call(op, operand, replace(operand, dtype="bool"), **args)

    def cast(self, operand: Value, dtype: DType) -> Value:
        if operand.dtype == dtype:
            return operand
        result = replace(operand, dtype=dtype)
        return self.call("_to_copy.default", operand, result, dtype=Special("dtype", dtype))

    def total(self, operand: Value) -> Value:
        return self.call("sum.default", operand, Value("total", "int64", ()))

    def between(self, operand: Value, low: int | float, high: int | float | Size) -> Value:
        """Both ends are included."""
        above, below = self.test("ge.Scalar", operand, other=low), self.test("le.Scalar", operand, other=high)
        return self.call("logical_and.default", above, other=below)

    def require(self, passed: Value, problem: str, detail: str = "") -> Value:
        """Raises a flag unless every element passed, and gives that flag."""
        if passed.shape != () or passed.dtype != "bool":
            passed = self.call("all.default", passed, Value("passed", "bool", ()))
        self.flags.setdefault(passed.name, f"{problem} in {layer_in_words(self.at.layer)}{detail}.")
        return passed

    def scalar(self, size: Size, dtype: DType) -> Value:
        like = Value("scalar", dtype, ())
        return self.value(FULL, full_arguments(like, size), like)

    def require_size(self, condition: str, problem: str) -> None:
        self.require(self.scalar(Size(condition), "bool"), problem)

    def or_else(self, tensor: Value, passed: Value, harmless: int, problem: str) -> Ref:
        """The tensor, filled with a harmless number unless every element passed."""
        failed = self.call("logical_not.default", self.require(passed, problem))
        return Ref(self.call("masked_fill.Scalar", tensor, mask=failed, value=harmless).name)

    def index(self, value: Value, what: str, high: Bound, wraps: bool = False, ignore: Argument = None) -> Ref:
        """The indices, made harmless unless they are below ``high``. With ``wraps`` they may count from the end."""
        if value.dtype == "uint8":  # the bounds would wrap around in its own dtype
            value = self.cast(value, "int64")
        low = (-high if isinstance(high, int) else f"-({high})") if wraps else 0
        args: dict[str, Argument] = {"index": Ref(value.name), "low": as_argument(low), "high": as_argument(high)}
        allowed = f"from 0 to {high - 1}" if isinstance(high, int) else f"below {high}"
        if ignore is not None:
            args["ignore"] = ignore
            allowed += f", or {ignore} to ignore one"
        safe = replace(value, name=f"{value.name}_guarded")
        node = self.add("trainexport.guard_index", args, safe, Value("in_range", "bool", ()))
        self.require(node.values()[1], f"Expected {what} {allowed}")
        return Ref(node.result.name)
