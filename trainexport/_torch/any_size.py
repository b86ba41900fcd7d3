"""Compiling one library for every size. Left alone, torch would assume that sizes are much like the example's."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, Max, Mod, PythonMod
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from trainexport._torch.fakes import FakeTensorMode, depends_on_data

_Patch = contextlib.AbstractContextManager[object]
_SUM_CHUNK = 4096  # terms. Inductor adds up a longer row in chunks of this length


def _assuming_nothing(environment: Any, name: str) -> _Patch:
    """The trace assumes nothing of the questions that this function of torch's C++ asks."""
    usual: Callable[..., object] = getattr(torch._C, name)

    def call(*args: object, **kwargs: object) -> object:
        with environment.suppress_guards():
            return usual(*args, **kwargs)

    return mock.patch.object(torch._C, name, call)


def _difference_above_one(left: sympy.Basic, right: sympy.Basic) -> sympy.Expr:
    """``left - right`` with each size as 2 and something more, multiplied out so that its sign shows."""
    difference = left - right
    sizes = {size: sympy.Dummy(integer=True, nonnegative=True) + 2 for size in difference.free_symbols}
    return sympy.expand(difference.xreplace(sizes))


def _range_above_one(expression: sympy.Basic) -> ValueRanges:
    return bound_sympy(expression, dict.fromkeys(expression.free_symbols, ValueRanges(2, int_oo)))


def _plain_above_one(expression: sympy.Basic) -> sympy.Basic:
    """Above size 1, ``a % (a * b)`` is ``a``, ``a // (a * b)`` is 0, and ``max(1, int(1.5 * a))`` needs no ``max``."""
    plain = {}
    for largest in expression.atoms(Max):
        if len(largest.args) == 2 and largest.args[0] == 1 and _range_above_one(largest.args[1]).lower >= 1:
            plain[largest] = largest.args[1]
    for division in expression.atoms(Mod, PythonMod, FloorDiv):
        top, bottom = division.args
        if top.is_nonnegative and _difference_above_one(top, bottom).is_negative:
            plain[division] = sympy.S.Zero if isinstance(division, FloorDiv) else top
    return expression.xreplace(plain)


@functools.lru_cache(maxsize=4096)
def _above_one(question: sympy.Basic) -> sympy.Basic:
    """The question, with each comparison in it answered that has one answer for all sizes above 1."""
    answers = {}
    for comparison in question.atoms(sympy.Rel):
        if all(isinstance(side, sympy.Expr) for side in comparison.args):
            left, right = map(_plain_above_one, comparison.args)
            by_sign = comparison.func(_difference_above_one(left, right), 0)
            if by_sign in (sympy.true, sympy.false):
                answers[comparison] = by_sign
            elif (by_range := _range_above_one(comparison.func(left, right))).is_singleton():
                answers[comparison] = by_range.lower
    return question.xreplace(answers)


def _no_shortcuts_at_one(environment: Any) -> _Patch:
    """Torch asks in many ways whether a size is 1, to skip an axis. It is told no, and takes its general way.

    That way is right at size 1 too, if no result has another shape there. Formulas are not simplified by the answer.
    """
    usual = environment.evaluate_expr

    def evaluate(question: sympy.Basic, *args: object, **kwargs: object) -> object:
        if not depends_on_data(question) and (answer := _above_one(question)) in (sympy.true, sympy.false):
            return answer
        return usual(question, *args, **kwargs)

    return mock.patch.object(environment, "evaluate_expr", evaluate)


def _long_sums_in_chunks() -> _Patch:
    """Inductor would ask the example whether a sum of dynamic length needs chunks to stay accurate."""
    usual = getattr(CppKernel, "need_use_acc_helper", None)

    def needs_chunks(self: Any, reduction_type: str, dtype: torch.dtype, *rest: Any, **named: Any) -> bool:
        if reduction_type != "sum" or dtype != torch.float32:
            return bool(usual and usual(self, reduction_type, dtype, *rest, **named))
        length = math.prod(self.call_ranges[self.reduction_depth :])
        return not V.graph.sizevars.statically_known_leq(length, _SUM_CHUNK)

    return mock.patch.object(CppKernel, "need_use_acc_helper", needs_chunks, create=True)


@contextlib.contextmanager
def ignoring_shortcuts(mode: FakeTensorMode) -> Iterator[None]:
    """A context in which compiling assumes nothing of a size for the sake of speed alone."""
    with (
        _no_shortcuts_at_one(mode.shape_env),
        _long_sums_in_chunks(),
        # A convolution's kernel depends on the batch. It only predicts a layout, which ``call_as_it_is`` enforces.
        _assuming_nothing(mode.shape_env, "_select_conv_backend"),
        _assuming_nothing(mode.shape_env, "_conv_determine_backend_memory_format"),
        torch.backends.nnpack.flags(enabled=False),
    ):
        yield
