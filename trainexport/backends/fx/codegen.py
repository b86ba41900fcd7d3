"""Straight-line Python from a schedule.

No text from the artifact reaches the source: variables are numbered here, size expressions are printed
again from their checked trees, and every other constant is passed as an object.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import cast

import torch

from trainexport import ops
from trainexport._torch import running
from trainexport.analysis.schedule import Schedule
from trainexport.backends.fx.kernels.writes import make_writes
from trainexport.execution import operators
from trainexport.ir import sizes
from trainexport.ir.graph import Constant, Node, Ref, Size, Special
from trainexport.ir.walker import Walker

Function = Callable[..., tuple[torch.Tensor, ...]]
OnGradient = Callable[[str, torch.Tensor], None]  # it gets each gradient, with its key, as soon as that is computed

# Operators whose Python binding takes the schema's arguments in the schema's order.
_BOUND = """
    addmm.default mm.default bmm.default t.default transpose.int permute.default reshape.default unsqueeze.default
    select.int contiguous.default add.Tensor sub.Tensor mul.Tensor div.Tensor neg.default pow.Tensor_Scalar
    rsqrt.default sqrt.default exp.default relu.default tanh.default sigmoid.default gelu.default silu.default
    where.self eq.Scalar cat.default stack.default sum.dim_IntList sum.default mean.default mean.dim embedding.default
    _softmax.default _log_softmax.default native_layer_norm.default convolution.default split.Tensor relu_.default
    add_.Tensor sub_.Tensor mul_.Tensor div_.Tensor tanh_.default sigmoid_.default addcmul.default
    addcdiv.default lerp.Scalar lerp.Tensor sign.default addcmul_.default addcdiv_.default lerp_.Scalar lerp_.Tensor
"""
_FAST = frozenset(f"aten.{name}" for name in _BOUND.split())


class _Writer(Walker[str]):
    """A writer of one schedule as the function ``run``, whose globals are ``objects``."""

    def __init__(self, schedule: Schedule, bound: Mapping[str, object], device: torch.device) -> None:
        self.objects: dict[str, object] = dict(sizes.FUNCTIONS)
        super().__init__({name: self.refer_to(value) for name, value in bound.items()})
        self.schedule, self.device = schedule, self.refer_to(device)
        self.lines: list[str] = []
        self.indent, self.variables = " ", (f"v{number}" for number in itertools.count())

    def refer_to(self, value: object, stem: str = "c") -> str:
        name = f"{stem}{len(self.objects)}"
        self.objects[name] = value
        return name

    def dimension(self, name: str, tensor: str, axis: int) -> str:
        variable = next(self.variables)
        self.lines.append(f"{self.indent}{variable} = {tensor}.shape[{axis}]")
        return variable

    def size(self, size: Size) -> str:
        return f"({sizes.rename(size.expression, self.scope.__getitem__)})"

    def constant(self, constant: Constant) -> str:
        if constant is None or isinstance(constant, int):
            return repr(constant)
        return self.refer_to(operators.special_value(constant) if isinstance(constant, Special) else constant)

    def sequence(self, items: list[str]) -> str:
        return f"({''.join(f'{item}, ' for item in items)})"

    def call(self, node: Node, arguments: dict[str, str], is_write: bool = False) -> list[str]:
        """A write only joins the list of those that are made at the end. A kernel sees to that itself."""
        op = ops.describe(node.op).in_place_op if self.schedule.overwrites(node) else node.op
        operator = operators.resolve(op)
        args, kwargs = operator.split(arguments)
        if operator.row.factory:
            kwargs["device"] = self.device
        function = operator.function
        if op in _FAST and "self" not in kwargs and not _number_first(node):
            function = running.python_binding(op.split(".")[1])
        elif op.startswith("aten."):
            function = running.direct_call(function)
        # The operator's name and the keywords are the table's or a kernel's own: the reader has refused any other.
        callee = self.refer_to(function, f"{operator.row.name}_")
        listed = ", ".join([*args, *(f"{k}={v}" for k, v in kwargs.items())])
        text = f"{callee}({listed})"
        if is_write and op.startswith("aten."):
            text = f"writes.append({self.refer_to(functools.partial, 'partial_')}({callee}, {listed}))"
        elif is_write:
            text = f"{callee}({listed}, writes=writes)"
        targets = [next(self.variables) if value else "_" for value in node.results]
        if targets:
            text = f"{', '.join(targets)}{',' if operator.returns_sequence(node) else ''} = {text}"
        self.lines.append(self.indent + text)
        return targets

    def report(self, node: Node, gradients: Mapping[str, str], on_gradient: OnGradient) -> None:
        for value in (value for value in node.values() if value.name in gradients):
            callee = self.refer_to(functools.partial(on_gradient, gradients[value.name]), "on_gradient_")
            self.lines.append(f"{self.indent}{callee}({self.scope[value.name]})")

    def source(self, on_gradient: OnGradient | None) -> str:
        gradients = {port.value: port.key for port in self.schedule.graph.outputs if port.role == "gradient"}
        parameters = [(port.value, next(self.variables)) for port in self.schedule.graph.arguments()]
        self.lines.append(f"def run({', '.join(variable for _, variable in parameters)}):")
        for value, variable in parameters:
            self.bind(value, variable)
        has_writes = any(block.writes for block in self.schedule.blocks)
        if has_writes:
            self.lines.append(" writes = []")
        freed = iter(self.schedule.freed)
        for block in self.schedule.blocks:
            self.indent = "  " if block.when else " "
            if block.when:
                self.lines.append(f" if {self.scope[block.when]}:")
            for node in block.nodes:
                self.visit(node)
                if on_gradient:
                    self.report(node, gradients, on_gradient)
                self.free(next(freed))
            for node in block.writes:
                arguments = {name: self.argument(argument) for name, argument in node.args.items()}
                self.call(node, arguments, is_write=True)
                self.free(next(freed))
        if has_writes:
            self.lines.append(f" {self.refer_to(make_writes, 'make_writes_')}(writes=writes)")
        self.lines.append(f" return {self.sequence([self.scope[name] for name in self.schedule.results])}")
        return "\n".join(self.lines)

    def free(self, names: list[str]) -> None:
        if names:
            self.lines.append(f"{self.indent}del {', '.join(self.scope[name] for name in names)}")


def _number_first(node: Node) -> bool:
    return "self" in node.args and not isinstance(node.args["self"], Ref)


def generate(
    schedule: Schedule, bound: Mapping[str, object], device: torch.device, on_gradient: OnGradient | None = None
) -> Function:
    """A function of the graph's arguments that runs the schedule. ``bound`` has the state and the hoisted values."""
    writer = _Writer(schedule, bound, device)
    source = writer.source(on_gradient)
    logging.getLogger("trainexport.passes").debug("fx: the generated code\n%s", source)
    exec(compile(source, "<trainexport graph>", "exec"), writer.objects)
    return cast(Function, writer.objects.pop("run"))
