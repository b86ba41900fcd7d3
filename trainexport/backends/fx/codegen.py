"""Straight-line Python from a lowered graph.

No text from the artifact reaches the source: variables are numbered here, size expressions are printed
again from their checked trees, and every other constant is passed as an object.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainexport._torch import running
from trainexport.execution import operators
from trainexport.ir import sizes
from trainexport.ir.graph import Argument, Node, Ref, Size, Special, Value, bare_dims

# Operators whose Python binding takes the schema's arguments in the schema's order.
_BOUND = """
    addmm.default mm.default bmm.default t.default transpose.int permute.default reshape.default unsqueeze.default
    select.int contiguous.default add.Tensor sub.Tensor mul.Tensor div.Tensor neg.default pow.Tensor_Scalar
    rsqrt.default sqrt.default exp.default relu.default tanh.default sigmoid.default gelu.default silu.default
    where.self eq.Scalar cat.default stack.default sum.dim_IntList sum.default mean.default mean.dim embedding.default
    _softmax.default _log_softmax.default native_layer_norm.default convolution.default split.Tensor relu_.default
    add_.Tensor sub_.Tensor mul_.Tensor div_.Tensor tanh_.default sigmoid_.default
"""
_FAST = frozenset(f"aten.{name}" for name in _BOUND.split())


@dataclass
class Block:
    """Nodes that run only if the value named ``when`` is true (always, if it is None)."""

    when: str | None
    nodes: list[Node]


class _Writer:
    def __init__(self, bound: Mapping[str, Any], device: torch.device) -> None:
        self.objects: dict[str, Any] = dict(sizes.FUNCTIONS)
        self.variables = {name: self.constant(tensor) for name, tensor in bound.items()}
        self.device = self.constant(device)
        self.lines: list[str] = []

    def constant(self, value: Any) -> str:
        name = f"c{len(self.objects)}"
        self.objects[name] = value
        return name

    def new_variable(self, name: str) -> str:
        self.variables[name] = f"v{len(self.variables)}"
        return self.variables[name]

    def argument(self, argument: Argument) -> str:
        if isinstance(argument, tuple):
            return f"({''.join(f'{self.argument(item)}, ' for item in argument)})"
        if isinstance(argument, Ref):
            return self.variables[argument.name]
        if isinstance(argument, Size):
            return f"({sizes.rename(argument.expression, self.variables.__getitem__)})"
        if argument is None or isinstance(argument, int):
            return repr(argument)
        return self.constant(operators.special_value(argument) if isinstance(argument, Special) else argument)

    def bind_dims(self, value: Value, indent: str) -> None:
        for axis, name in bare_dims(value):
            if name not in self.variables:
                self.lines.append(f"{indent}{self.new_variable(name)} = {self.variables[value.name]}.shape[{axis}]")

    def call(self, node: Node, indent: str) -> None:
        operator = operators.resolve(node.op)
        args, kwargs = operator.split({name: self.argument(argument) for name, argument in node.args.items()})
        if operator.is_factory:
            kwargs["device"] = self.device
        function = operator.function
        if node.op in _FAST and "self" not in kwargs and not _number_first(node):
            function = running.python_binding(node.op.split(".")[1])
        elif node.op.startswith("aten."):
            function = running.direct_call(function)
        # Keywords are the schema's or a kernel's own names: check_node has refused any other.
        text = f"{self.constant(function)}({', '.join([*args, *(f'{k}={v}' for k, v in kwargs.items())])})"
        if node.results:
            targets = ", ".join(self.new_variable(value.name) if value else "_" for value in node.results)
            text = f"{targets}{',' if operator.returns_sequence(node) else ''} = {text}"
        self.lines.append(indent + text)
        for value in node.values():
            self.bind_dims(value, indent)


def _number_first(node: Node) -> bool:
    return not isinstance(node.args.get("self", Ref("tensor")), Ref)


def _last_uses(blocks: Sequence[Block], kept: set[str]) -> dict[int, list[str]]:
    """For each node (by position), the tensors that nothing needs after it."""
    last: dict[str, int] = {}
    for position, node in enumerate(node for block in blocks for node in block.nodes):
        last.update((value.name, position) for value in node.values() if value.shape is not None)
        last.update((name, position) for name in node.reads() if name in last)
    dying = defaultdict(list)
    for name, position in last.items():
        if name not in kept:
            dying[position].append(name)
    return dying


def generate(
    arguments: Sequence[Value],
    blocks: Sequence[Block],
    results: Sequence[str],
    bound: Mapping[str, Any],
    device: torch.device,
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """A function of ``arguments`` that runs the blocks and returns ``results``. ``bound`` has the other values."""
    writer = _Writer(bound, device)
    writer.lines.append(f"def run({', '.join(writer.new_variable(value.name) for value in arguments)}):")
    for value in arguments:
        writer.bind_dims(value, " ")
    dying = _last_uses(blocks, {*results, *(block.when for block in blocks if block.when)})
    position = 0
    for block in blocks:
        indent = "  " if block.when else " "
        if block.when and block.nodes:
            writer.lines.append(f" if {writer.variables[block.when]}:")
        for node in block.nodes:
            writer.call(node, indent)
            if dying[position]:
                writer.lines.append(f"{indent}del {', '.join(writer.variables[name] for name in dying[position])}")
            position += 1
    writer.lines.append(f" return {writer.argument(tuple(map(Ref, results)))}")
    exec(compile("\n".join(writer.lines), "<trainexport graph>", "exec"), writer.objects)
    function: Callable[..., tuple[torch.Tensor, ...]] = writer.objects.pop("run")
    return function
