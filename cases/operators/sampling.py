"""Running the table's calls in ATen, and recording the backward operators that autograd calls for them."""

import functools
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from cases.operators.operands import KINDS
from cases.operators.table import CALLS, Call
from trainexport.execution import operators
from trainexport.ops import is_storable

Arguments = dict[str, Any]

# ATen has no one answer for these values of an argument, so another value takes their place. With AVX-512, oneDNN's
# GELU of infinity is NaN. For the others, ATen's vector loop gives one result and the scalar loop of its tail another.
_DOUBTFUL = {
    "aten.gelu.default": ("self", [torch.inf]),
    "aten.elu_backward.default": ("self_or_result", [torch.nan]),
    "aten.hardswish_backward.default": ("self", [torch.nan]),
    "aten.hardtanh_backward.default": ("self", [torch.nan]),
    "aten.logit_backward.default": ("self", [torch.nan, -0.0]),
}
_PLAIN_VALUE = 0.25


@dataclass(frozen=True)
class Sample:
    """One call in one dtype. ``arguments`` and ``results`` go by the kind of values, which changes no type."""

    name: str  # as in "amax.default/float32/2"
    op: str  # as in "aten.amax.default"
    dtype: torch.dtype
    arguments: dict[str, Arguments]
    results: dict[str, list[Tensor | None]]

    @property
    def operator(self) -> str:
        return self.op.split(".")[1]

    def inputs(self, kind: str) -> list[Tensor]:
        return [leaf for leaf in tree_leaves(self.arguments[kind]) if isinstance(leaf, Tensor)]

    def expected(self, kind: str) -> list[Tensor]:
        return [result for result in self.results[kind] if result is not None]


def _copied(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.detach().clone(memory_format=torch.contiguous_format), tree)


def _by_name(op: str, args: Any, kwargs: Any) -> Arguments:
    return dict(zip(operators.resolve(op).row.parameters, args, strict=False)) | kwargs


def _run(op: str, arguments: Arguments) -> list[Any]:
    operator = operators.resolve(op)
    args, kwargs = operator.split(arguments)
    found = operator.function(*args, **kwargs)
    if isinstance(found, int | float):
        return [torch.tensor(found, dtype=torch.float64 if isinstance(found, float) else torch.int64)]
    return [found] if isinstance(found, Tensor) else list(found)


class _BackwardCalls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, Arguments] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = str(function)
        if "backward" in op and is_storable(op):
            self.calls.setdefault(op, _copied(_by_name(op, args, kwargs or {})))
        return function(*args, **kwargs or {})


def _backward_calls(op: str, arguments: Arguments) -> dict[str, Arguments]:
    arguments = _copied(arguments)
    constant = ("running_mean", "running_var", "pos_weight", *(["weight"] if "loss" in op or "entropy" in op else []))
    leaves = [
        x.requires_grad_()
        for name, x in arguments.items()
        if isinstance(x, Tensor) and x.is_floating_point() and name not in constant
    ]
    recorder = _BackwardCalls()
    try:
        result = _run(op, arguments)[0]
        gradient = torch.randn_like(result)
        with recorder:
            torch.autograd.grad(result, leaves, gradient, allow_unused=True)
    except (RuntimeError, ValueError):  # it has no derivative
        return {}
    return recorder.calls


def _made(argument: Any, dtype: torch.dtype, kind: str) -> Any:
    if isinstance(argument, list):
        return [_made(item, dtype, kind) for item in argument]
    return argument(dtype, kind) if callable(argument) else argument


def _calls(call: Call, dtype: torch.dtype) -> dict[str, dict[str, Arguments]]:
    """By operator and kind: the call itself, and those of its backward. Values that ATen refuses are left out."""
    op = f"aten.{call.name}" if "." in call.name else f"aten.{call.name}.default"
    found: dict[str, dict[str, Arguments]] = {}
    for seed, kind in enumerate(KINDS):
        torch.default_generator.manual_seed(seed)
        try:
            arguments = _by_name(op, _made(list(call.args), dtype, kind), call.kwargs)
            _run(op, _copied(arguments))
        except (RuntimeError, TypeError):
            if kind == "ordinary":
                return {}
            continue
        backward = _backward_calls(op, arguments) if dtype == torch.float32 else {}
        for each, given in {**backward, op: arguments}.items():
            found.setdefault(each, {})[kind] = given
    return found


def _holds(tensor: Tensor, value: float) -> Tensor:
    """Like ``==``, but NaN equals NaN, and -0.0 differs from 0.0."""
    if math.isnan(value):
        return tensor.isnan()
    return (tensor == value) & (tensor.signbit() == (math.copysign(1, value) < 0))


def _with_one_answer(op: str, arguments: Arguments) -> Arguments:
    if op not in _DOUBTFUL:
        return arguments
    name, doubtful_values = _DOUBTFUL[op]
    operand = arguments[name]
    for value in doubtful_values:
        operand = operand.masked_fill(_holds(operand, value), _PLAIN_VALUE)
    return arguments | {name: operand}


def _samples() -> Iterator[Sample]:
    counts: Counter[str] = Counter()
    for call in CALLS:
        for dtype in call.dtypes:
            for op, given in _calls(call, dtype).items():
                arguments = {kind: _with_one_answer(op, given.get(kind, given["ordinary"])) for kind in KINDS}
                results = {kind: _copied(_run(op, _copied(arguments[kind]))) for kind in KINDS}
                stem = f"{op.removeprefix('aten.')}/{operators.dtype_name(dtype)}"
                counts[stem] += 1
                yield Sample(f"{stem}/{counts[stem]}", op, dtype, arguments, results)


@functools.cache
def samples() -> tuple[Sample, ...]:
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return tuple(_samples())
