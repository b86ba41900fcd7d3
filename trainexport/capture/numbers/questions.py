"""What the traced code gets when it asks for a tensor's value, or whether a condition on sizes holds."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trainexport._torch import fakes, reading
from trainexport.capture.decisions.decider import caller, decider
from trainexport.capture.decisions.terms import fixed_values, is_single
from trainexport.capture.failures import is_users
from trainexport.capture.numbers import files
from trainexport.capture.numbers.number import UNKNOWN_TEXT, Number
from trainexport.errors import BuildError

Method = Callable[..., Any]
_MOST_LISTED = 1000  # elements


def _is_asked_by_torch() -> bool:
    """Whether the method's caller is torch's machinery, which needs torch's own answer."""
    return reading.is_machinery(sys._getframe(3).f_code.co_filename)


def _item(usual: Method, tensor: Tensor) -> Any:
    """A whole number that depends on the data stays torch's own symbol, since it often becomes a size."""
    term = decider().terms.of(tensor)
    if term.variables is not None and not term.variables:
        return decider().values_of(tensor)[0].item()  # type: ignore[index]
    if (fixed := fixed_values(tensor.detach().reshape(()))) is not None:
        return fixed
    if tensor.dtype == torch.bool:
        return _truth(usual, tensor)
    if term.variables is None and not tensor.is_floating_point():
        return torch.ops.aten._local_scalar_dense.default(tensor)
    return Number(tensor.detach().reshape(()).clone())


def _truth(usual: Method, tensor: Tensor) -> bool:
    files.provide_extremes(caller())
    value = tensor.detach().reshape(())
    if (fixed := fixed_values(value)) is not None:
        return bool(fixed)
    return decider().truth(value.clone() if value.dtype == torch.bool else value != 0)


def _converted(convert: Callable[[Any], object]) -> Method:
    return lambda usual, tensor: convert(_item(usual, tensor))


def _for_single_tensors(answer: Method, swap: Callable[[Any], Any]) -> Method:
    def method(usual: Method, tensor: Tensor, *args: object) -> object:
        if not _is_asked_by_torch() and reading.is_being_traced(traced := swap(tensor)) and is_single(traced):
            return answer(usual, traced, *args)
        return usual(tensor, *args)

    return method


def _listing(swap: Callable[[Any], Any]) -> Method:
    def method(usual: Method, tensor: Tensor) -> object:
        traced = tensor if _is_asked_by_torch() else swap(tensor)
        if not _is_asked_by_torch() and (fixed := fixed_values(traced)) is not None:
            return fixed
        is_small = all(type(n) is int for n in traced.shape) and traced.numel() <= _MOST_LISTED
        if _is_asked_by_torch() or not (reading.is_being_traced(traced) and traced.is_floating_point() and is_small):
            return usual(tensor)
        return [each.tolist() for each in traced] if traced.dim() else traced.item()

    return method


def _truth_of_symbol(usual: Method, test: torch.SymBool) -> bool:
    asker = sys._getframe(2).f_code.co_filename
    if not is_users(asker) and not reading.is_layer_code(asker):
        return bool(usual(test))
    if not fakes.depends_on_data(test):
        found = decider().truth_of_sizes(test) if is_users(asker) else None
        return bool(usual(test)) if found is None else found
    if fakes.is_always_true(test) or fakes.is_always_true(torch.sym_not(test)):
        return bool(usual(test))
    files.provide_extremes(caller())
    return decider().truth(torch.full((), test, dtype=torch.bool), fakes.expression_of(test))  # type: ignore[call-overload]


def _truth_of_number(usual: Method, number: fakes.Symbolic) -> bool:
    if fakes.depends_on_data(number) and is_users(sys._getframe(2).f_code.co_filename):
        return decider().truth(torch.full((), number != 0, dtype=torch.bool), fakes.expression_of(number != 0))  # type: ignore[arg-type]
    return bool(usual(number))


def _conversion_of_symbol(usual: Method, number: fakes.Symbolic) -> object:
    if fakes.depends_on_data(number) and is_users(sys._getframe(2).f_code.co_filename):
        files.provide_stand_ins(caller())
    return usual(number)


def _text_of_symbol(usual: Method, number: fakes.Symbolic, specification: str) -> object:
    return UNKNOWN_TEXT if fakes.depends_on_data(number) else usual(number, specification)


def _text(usual: Method, tensor: Tensor, specification: str) -> object:
    return "<tensor>" if reading.is_being_traced(tensor) else usual(tensor, specification)


def _length(usual: Method, tensor: Tensor) -> object:
    frame = sys._getframe(2)
    is_dynamic = reading.is_being_traced(tensor) and tensor.dim() and isinstance(tensor.shape[0], torch.SymInt)
    if is_dynamic and is_users(frame.f_code.co_filename) and "len" in frame.f_code.co_names:
        files.provide_stand_ins(frame, "len")
    return usual(tensor)


def _real_integer(value: Any) -> int:
    if isinstance(value, torch.SymInt):
        files.provide_stand_ins(caller())
        raise BuildError("It needs the value of a tensor, for a function that is written in C.")
    return int(value)


@contextlib.contextmanager
def answering(swap: Callable[[Any], Any]) -> Iterator[None]:
    """A context in which the running ``Decider`` answers. ``swap`` gives the traced tensor for a real one."""
    answers = {"item": _item, "__bool__": _truth, "__float__": _converted(float), "__int__": _converted(_real_integer)}
    of_tensors = {name: _for_single_tensors(answer, swap) for name, answer in answers.items()}
    of_numbers: dict[str, Method] = {"__bool__": _truth_of_number, "__format__": _text_of_symbol}
    of_numbers["__int__"] = _conversion_of_symbol
    with (
        reading.replacing_methods(
            Tensor, of_tensors | {"tolist": _listing(swap), "__format__": _text, "__len__": _length}
        ),
        reading.replacing_methods(torch.SymBool, {"__bool__": _truth_of_symbol}),
        reading.replacing_methods(torch.SymInt, of_numbers | {"__index__": _conversion_of_symbol}),
        reading.replacing_methods(torch.SymFloat, of_numbers | {"__float__": _conversion_of_symbol}),
        reading.without_shortcuts(),
    ):
        yield
