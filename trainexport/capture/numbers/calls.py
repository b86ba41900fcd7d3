"""Calls of torch's functions that have such a number among their arguments.

Where torch takes a tensor in the number's place, it gets one, and the graph needs to read nothing on the host.
Anywhere else it gets a symbolic number.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainexport._torch import dispatch, reading
from trainexport.capture.numbers.number import Number, as_tensor, expect
from trainexport.capture.numbers.python_functions import real_type

_TAKE_TENSORS = frozenset(
    "add sub subtract rsub mul multiply div divide truediv true_divide rdiv floordiv floor_divide mod remainder fmod "
    "pow eq ne lt le gt ge lerp clamp clip clamp_min clamp_max maximum minimum where masked_fill fill copy copysign "
    "radd rmul rtruediv rpow rmod iadd isub imul idiv itruediv ipow imod".split()
)
_SCALED = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}  # the argument that scales
_FILLS = {"full": 1, "full_like": 1, "new_full": 2}  # the position of the value
_HALVES = (torch.float16, torch.bfloat16)
_FROM_DATA = {"tensor": 0, "as_tensor": 0, "scalar_tensor": 0, "new_tensor": 1}


def _is_changing(value: object) -> bool:
    return type(value) is Number


def _has_changing(value: object) -> bool:
    if type(value) is slice:
        return _has_changing((value.start, value.stop, value.step))
    return any(map(_has_changing, value)) if type(value) in (list, tuple) else _is_changing(value)  # type: ignore[call-overload]


def _beside(value: Any, tensor: Tensor) -> Any:
    """A number as a tensor that takes part in promotion as the Python number would, beside this tensor."""
    if not _is_changing(value):
        return value
    return value.tensor.to(torch.result_type(tensor, 1.0 if value.tensor.is_floating_point() else 1))


def _factor(value: Any, tensor: Tensor) -> Tensor:
    """torch multiplies 16-bit tensors by a number that it holds in 32 bits."""
    factor = value.tensor if _is_changing(value) else value.detach().reshape(())
    if tensor.dtype in _HALVES and tensor.dim():
        return factor.float()
    return _beside(Number(factor), tensor)


def _as_symbols(value: Any) -> Any:
    if type(value) is slice:
        return slice(*map(_as_symbols, (value.start, value.stop, value.step)))
    if type(value) in (list, tuple):
        return type(value)(map(_as_symbols, value))
    return value.symbol() if _is_changing(value) else value


def _scaled(name: str, in_place: bool, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
    """``add`` with its ``alpha``, or ``addcmul`` with its ``value``. As in torch, no step is rounded to 16 bits."""
    factor, out = kwargs.pop(_SCALED[name]), kwargs.pop("out", None)
    first, second, *rest = [*args, *(kwargs.pop(key) for key in ("other", "tensor1", "tensor2") if key in kwargs)]
    if not isinstance(second, Tensor):
        return getattr(first, f"{name}_" if in_place else name)(second * factor)
    dtype = functools.reduce(torch.promote_types, (torch.result_type(first, each) for each in (second, *rest)))
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    total, second, *rest = (each.to(wide) for each in (first, second, *rest))
    if rest:
        found = getattr(torch, name)(total, second * _factor(factor, second), *rest)
    else:
        found = torch.addcmul(total, second, _factor(factor if name == "add" else -factor, second))
    target = first if in_place else out
    return found.to(dtype) if target is None else target.copy_(found)


def _for_each(name: str, args: list[Any], kwargs: dict[str, Any]) -> object:
    """One of the ``_foreach_`` functions, a tensor at a time."""
    base = name.rstrip("_")
    if base in ("addcmul", "addcdiv") and (len(args) == 4 or "scalars" in kwargs):
        kwargs["value"] = args.pop() if len(args) == 4 else kwargs.pop("scalars")
        if isinstance(kwargs["value"], Tensor) and kwargs["value"].dim():
            kwargs["value"] = list(kwargs["value"])
    function = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(base, base) + name[len(base) :]

    def one(position: int) -> Tensor:
        first, *rest = [each[position] if isinstance(each, list | tuple) else each for each in args]
        options = {key: each[position] if isinstance(each, list | tuple) else each for key, each in kwargs.items()}
        if base == "norm":
            return torch.linalg.vector_norm(first, *rest, **options)
        if name == "mul_" and first.dtype in _HALVES and isinstance(rest[0], float):
            return first.mul_(_stacked(rest[0]).to(first.dtype))  # only this function rounds its number first
        return call_with_numbers(
            getattr(Tensor if isinstance(first, Tensor) else torch, function), (first, *rest), options
        )

    results = [one(position) for position in range(len(next(each for each in args if isinstance(each, list | tuple))))]
    return args[0] if name.endswith("_") else tuple(results)


def _stacked(data: Any) -> Tensor:
    if not isinstance(data, list | tuple):
        return as_tensor(data)
    return torch.stack([_stacked(item) for item in data])


def _from_data(name: str, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
    """``torch.tensor`` of numbers, or of single traced tensors."""
    found = _stacked(args[_FROM_DATA[name]])
    leaves = dispatch.leaves(args[_FROM_DATA[name]])
    is_float = name == "scalar_tensor" or any(isinstance(leaf, float) for leaf in leaves)
    usual = args[0].dtype if name == "new_tensor" else torch.get_default_dtype() if is_float else found.dtype
    return found.detach().to(kwargs.get("dtype") or usual, copy=True).requires_grad_(kwargs.get("requires_grad", False))


def _filled(func: Callable[..., Tensor], position: int, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
    value = kwargs.pop("fill_value") if "fill_value" in kwargs else args.pop(position)
    like = func(*_as_symbols(args), 0.0 if isinstance(value, float) else 0, **kwargs)
    return like.detach().copy_(_stacked(value)).requires_grad_(like.requires_grad)


def _dropout(tensor: Tensor, p: Number, train: bool, in_place: bool) -> Tensor:
    if not train:
        return tensor
    expect((p.tensor >= 0) & (p.tensor <= 1), "the probability of dropout must be from 0 to 1")
    kept = (1 - p.tensor).to(torch.promote_types(tensor.dtype, torch.float32))
    mask = torch.empty_like(tensor).bernoulli_(kept.expand(tensor.shape)) / kept.clamp(min=torch.finfo(kept.dtype).tiny)
    return tensor.mul_(mask) if in_place else tensor * mask


def call_with_numbers(func: Callable[..., Any], given: dispatch.Args, options: dispatch.Kwargs) -> Any:
    """The result of a call, which may hold numbers anywhere."""
    full_name = str(getattr(func, "__name__", ""))
    name = full_name.strip("_")
    args: list[Any] = list(given)
    kwargs: dict[str, Any] = {key: real_type(value) for key, value in options.items()}
    in_place = full_name.endswith("_") and not full_name.endswith("__")
    if full_name.startswith("_foreach_") and not dispatch.is_overload(func):
        return _for_each(full_name.removeprefix("_foreach_"), args, kwargs)
    if name in _SCALED and not dispatch.is_overload(func):
        if len(args) == (3 if name in ("add", "sub") else 4):  # the old order, with the factor second
            kwargs[_SCALED[name]] = args.pop(1)
        factor = kwargs.get(_SCALED[name])
        if _is_changing(factor) or reading.is_being_traced(factor):
            return _scaled(name, in_place, args, kwargs)
    if name in _FROM_DATA and len(args) > _FROM_DATA[name]:
        data = args[_FROM_DATA[name]]
        if _has_changing(data) or (isinstance(data, list | tuple) and any(map(reading.is_being_traced, data))):
            return _from_data(name, args, kwargs)
    if not _has_changing((args, list(kwargs.values()))):
        return func(*map(real_type, args), **kwargs)
    if func is F.dropout:
        return _dropout(args[0], kwargs["p"], kwargs["training"], kwargs["inplace"])
    if name in _FILLS and _is_changing(kwargs.get("fill_value", args[-1])):
        return _filled(func, _FILLS[name], args, kwargs)
    if name in ("getitem", "setitem"):
        index = args[1].tensor.reshape(1) if _is_changing(args[1]) else _as_symbols(args[1])
        found = func(
            args[0],
            index,
            *(_beside(value, args[0]).to(args[0].dtype) if _is_changing(value) else value for value in args[2:]),
        )
        return found[0] if name == "getitem" and _is_changing(args[1]) else found
    if name in _TAKE_TENSORS:
        return _with_tensors(func, name, args, kwargs)
    if inspect.isfunction(func) and not isinstance(getattr(func, "__wrapped__", None), type(torch.add)):
        return func(*args, **kwargs)  # it is written in Python, and the functions that it calls come here in turn
    return func(*_as_symbols(args), **{key: _as_symbols(value) for key, value in kwargs.items()})


def _with_tensors(func: Callable[..., Any], name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    like = (
        operands[1 if name == "where" else 0]
        if len(operands) > (name == "where")
        else torch.empty((), dtype=torch.bool)
    )

    def converted(value: Any) -> Any:
        if _is_changing(value) and name.lstrip("ri") in ("mul", "div", "truediv"):
            return _factor(value, like)
        if name in ("clamp", "clip") and type(value) in (int, float):  # both bounds are tensors, or neither is
            return torch.full((), value, dtype=torch.result_type(like, value))
        return _beside(value, like)

    return func(*map(converted, args), **{key: converted(value) for key, value in kwargs.items()})


# Function modes are off inside torch's functions that are written in Python. A number's own hook is not.
dispatch.route_calls(Number, call_with_numbers)


def _truth_of_all(compare: Callable[..., Tensor]) -> Callable[..., bool]:
    return lambda first, second, *args, **kwargs: bool(compare(first, second, *args, **kwargs).all())


# These give a Python boolean, or have no operator that a graph can hold.
_ASKING: dict[str, Callable[..., object]] = {
    "equal": lambda first, second: first.shape == second.shape and bool((first == second).all()),
    "allclose": _truth_of_all(torch.isclose),
    "is_nonzero": bool,
    reading.ASKS_ALL: torch.all,
    reading.ASKS_ANY: torch.any,
}


class NumberCalls(TorchFunctionMode):
    """A context in which every call of torch's functions may hold numbers."""

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        if asking := _ASKING.get(getattr(func, "__name__", "")):
            return asking(*args, **(kwargs or {}))
        return call_with_numbers(func, args, kwargs or {})
