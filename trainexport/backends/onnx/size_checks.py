"""The signature's rules for a batch's sizes, checked by the ONNX model itself.

ONNX Runtime refuses a wrong dtype, rank or fixed size. Each other rule becomes a guard, after those on the batch's
values. As with a bad index, the graph then goes on with something harmless: zeros of the example's sizes.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace
from onnxscript import ir

from trainexport.artifact.signature import WRONG_SIZES, Guard, Signature, constraint_in_words, example_dims
from trainexport.backends.onnx import SIZE_CHECK
from trainexport.backends.onnx.emitter import Axis, Emitter, Side, Tensor
from trainexport.backends.onnx.kernels import Untranslatable
from trainexport.errors import BuildError
from trainexport.ir import sizes
from trainexport.ir.graph import shape_text


@dataclass(frozen=True)
class _Rule:
    condition: str
    words: str


@dataclass(frozen=True)
class CheckedBatch:
    """``fault`` is the number of the first guard that failed, or 0. Unless the sizes ``fit``, the tensors are zeros."""

    tensors: dict[str, ir.Value]
    fit: ir.Value
    fault: ir.Value


def _axes(signature: Signature) -> dict[str, tuple[str, int]]:
    """Each dynamic axis, as its tensor's key and its number. One that defines a dimension goes by that name."""
    found: dict[str, tuple[str, int]] = {}
    for key, tensor in signature.tensors.items():
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, str):
                name = size if size in signature.dims and size not in found else f"axis{len(found)}"
                while name != size and name in signature.dims:
                    name += "_"
                found[name] = key, axis
    return found


def _in_words(signature: Signature, constraint: str) -> str:
    """For any batch. With several dimensions, it says where they stand."""
    words = constraint_in_words(signature.dims, constraint, general=True)
    keys = dict.fromkeys(key for name, (key, _) in _axes(signature).items() if name in sizes.names(constraint))
    places = " and ".join(f"{key!r} is {shape_text(signature.tensors[key].shape)}" for key in keys)
    return f"{words}, where {places}." if len(signature.dims) > 1 and places else f"{words}."


def _rules(signature: Signature) -> list[_Rule]:
    """In the order in which Python's loader tests them. The conditions are on the names of ``_axes``."""
    rules = []
    for name, dim in signature.dims.items():
        note = f" {dim.note}" if dim.note else ""
        if dim.min > 0:
            rules.append(_Rule(f"{name} >= {dim.min}", f"{name} must be at least {dim.min}.{note}"))
        if dim.max is not None:
            rules.append(_Rule(f"{name} <= {dim.max}", f"{name} cannot be more than {dim.max}."))
    rules += [_Rule(each, _in_words(signature, each)) for each in signature.constraints]
    for name, (key, axis) in _axes(signature).items():
        shape = signature.tensors[key].shape
        if name not in signature.dims:
            rules.append(_Rule(f"{name} == ({shape[axis]})", f"{key!r} must have shape {shape_text(shape)}."))
    return rules


def with_size_guards(signature: Signature) -> Signature:
    """The signature with a guard for each rule, in place of any that an earlier export added."""
    on_values = [guard for guard in signature.guards if not guard.problem.startswith(WRONG_SIZES)]
    on_sizes = [Guard(f"{WRONG_SIZES} {rule.words}") for rule in _rules(signature)]
    return replace(signature, guards=(*on_values, *on_sizes))


def _as_given(batch: Mapping[str, Tensor]) -> Side:
    """16 bits are widened only here. Outside, ONNX Runtime would reuse that memory for a value of the other sizes."""
    return lambda e: [e.cast(tensor.value, tensor.dtype) for tensor in batch.values()]


def _zeros(signature: Signature, batch: Mapping[str, Tensor]) -> Side:
    def side(e: Emitter) -> list[ir.Value]:
        made = []
        for tensor in batch.values():
            shape = [sizes.evaluate(size, example_dims(signature)) for size in tensor.shape]
            made.append(e.full([*shape, 2] if tensor.dtype.startswith("complex") else shape, 0, tensor.dtype))
        return made

    return side


def check_sizes(e: Emitter, signature: Signature, batch: Mapping[str, Tensor]) -> CheckedBatch | None:
    """Write the checks of the model's own inputs, before any dimension is in scope. None if there is no rule."""
    if not (rules := _rules(signature)):
        return None
    e.label, axes = SIZE_CHECK, _axes(signature)
    e.scope.update({name: Axis(batch[key], axis) for name, (key, axis) in axes.items()})
    first_number = len(with_size_guards(signature).guards) - len(rules) + 1
    fault = e.constant(0)
    for number, rule in reversed(list(enumerate(rules, first_number))):
        try:
            fault = e.Where(e.cast(rule.condition, "bool"), fault, e.constant(number))
        except Untranslatable:
            raise BuildError(f"ONNX cannot test the model's condition on its sizes: {rule.condition}.") from None
    for name in axes:
        del e.scope[name]
    fit = e.Equal(fault, e.constant(0))
    dynamic = {key: batch[key] for key, _ in axes.values()}
    harmless = e.branch(fit, _as_given(dynamic), _zeros(signature, dynamic), list(dynamic.values()))
    return CheckedBatch(dict(zip(dynamic, harmless, strict=True)), fit, fault)
