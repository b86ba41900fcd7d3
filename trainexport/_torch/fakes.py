"""Fake tensors with symbolic sizes, and what a trace learns about those sizes. Running an artifact needs none of it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast
from unittest import mock

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import proxy_tensor, symbolic_shapes

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
DataDependent = symbolic_shapes.GuardOnDataDependentSymNode  # the error for a branch on a tensor's value

assume = torch._check
depends_on_data = symbolic_shapes.has_free_unbacked_symbols
is_always_true = symbolic_shapes.statically_known_true  # assumes nothing
is_true_for_example = symbolic_shapes.guard_or_false  # the trace assumes the answer. False if it depends on the data


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv(duck_shape=False), allow_non_fake_inputs=True)


def _environment(mode: FakeTensorMode) -> symbolic_shapes.ShapeEnv:
    assert mode.shape_env is not None
    return mode.shape_env


def new_size(
    mode: FakeTensorMode, name: str, example: int, low: int, high: int | None, *, may_be_one: bool = False
) -> torch.SymInt:
    """A symbolic size. Tracing takes every size to be at least 2, unless ``may_be_one``."""
    source = ConstantSource(name)
    symbol = _environment(mode).create_symbol(
        example, source, symbolic_shapes.DimDynamic.DYNAMIC, do_not_specialize_zero_one=may_be_one
    )
    size = cast(torch.SymInt, _environment(mode).create_symintnode(symbol, hint=example, source=source))
    assume(size >= low)
    if high is not None:
        assume(size <= high)
    return size


def trace_symbolic(function: Callable[..., object], inputs: Sequence[object]) -> torch.fx.GraphModule:
    """The ATen graph of a function of fake tensors and symbolic sizes."""
    return proxy_tensor.make_fx(function, tracing_mode="symbolic")(*inputs)


def empty(mode: FakeTensorMode, shape: Sequence[int | torch.SymInt], dtype: torch.dtype) -> torch.Tensor:
    with mode:
        return torch.empty(shape, dtype=dtype)


def expression_of(number: Symbolic) -> sympy.Expr:
    """A symbolic number's SymPy expression, with what tracing has learnt about it so far."""
    return number.node.expr


def symbol_from_data(number: Symbolic) -> sympy.Symbol | None:
    """The symbol that torch made for this number, if it was read from a tensor or counts a tensor's elements."""
    made = number.node._expr
    return made if made.is_Symbol and made.name.startswith(("u", "zuf")) else None


def upper_limit(bound: sympy.Expr | int | None) -> int | None:
    """The upper end of one of torch's ranges of sizes, or None if that stands for no limit."""
    return int(bound) if bound is not None and bound < 2**62 else None


def size_range(mode: FakeTensorMode, symbol: sympy.Symbol) -> tuple[int, int | None]:
    found = _environment(mode).var_to_range[symbol]
    return int(found.lower), upper_limit(found.upper)


def watch_pins(mode: FakeTensorMode, note: Callable[[sympy.Symbol], None]) -> None:
    """Have ``note`` called whenever the trace learns that a symbol is one fixed number."""
    env: Any = _environment(mode)
    usual = env._set_replacement

    def set_replacement(symbol: sympy.Symbol, target: sympy.Expr, *args: object, **kwargs: object) -> None:
        usual(symbol, target, *args, **kwargs)
        if target.is_Integer:
            note(symbol)

    env._set_replacement = set_replacement


def watch_assumptions(mode: FakeTensorMode, note: Callable[[sympy.Basic], None]) -> None:
    """Have ``note`` called with each condition on sizes that the trace assumes from now on."""

    class Guards(list[Any]):
        def append(self, guard: Any) -> None:
            super().append(guard)
            note(guard.expr)

    _environment(mode).guards = Guards(_environment(mode).guards)


def as_known_now(mode: FakeTensorMode, condition: sympy.Basic) -> sympy.Basic:
    """The condition without the symbols that have since proved equal to something else."""
    return _environment(mode).replace(condition)


def size_assumptions(mode: FakeTensorMode) -> list[sympy.Basic]:
    """What the traced path assumes about the inputs' sizes, beyond their ranges."""
    env = _environment(mode)
    simplified = dict.fromkeys(env.simplify(guard.expr) for guard in list(env.guards))
    return [each for each in simplified if each.free_symbols and env._maybe_evaluate_static(each, axioms=()) is None]


def data_assumptions(mode: FakeTensorMode) -> list[sympy.Basic]:
    """What the traced path assumes about sizes and numbers that depend on the data."""
    asserts = _environment(mode).deferred_runtime_asserts.values()
    return list(dict.fromkeys(each.expr for group in asserts for each in group))


@contextlib.contextmanager
def noting_branches() -> Iterator[list[Exception]]:
    """A context that lists each ``DataDependent`` error that is made in it, even one that is caught."""
    made: list[Exception] = []
    initialise: Callable[..., None] = DataDependent.__init__

    def noted(error: Exception, *args: object, **kwargs: object) -> None:
        initialise(error, *args, **kwargs)
        made.append(error)

    with mock.patch.object(DataDependent, "__init__", noted):
        yield made


@contextlib.contextmanager
def replacing_arithmetic(methods: Mapping[tuple[type, str], Callable[..., object]]) -> Iterator[None]:
    """A context in which ``SymInt`` and ``SymFloat`` have these methods, each given by class and name."""
    with contextlib.ExitStack() as stack:
        for (kind, name), method in methods.items():
            stack.enter_context(mock.patch.object(kind, name, method, create=True))
        yield
