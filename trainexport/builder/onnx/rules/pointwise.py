"""Operators that work on each element alone."""

import functools
import math
from typing import Any

import torch

from trainexport.artifact.graph import Size
from trainexport.builder.onnx.emitter import Emitter, Tensor, Untranslatable, onnx_type
from trainexport.builder.onnx.rules.registry import translates
from trainexport.lowering.operators import dtype_name

_UNARY = "Abs Neg Exp Log Sqrt Reciprocal Sin Tan Tanh Erf Sign Asin Acos Atan Sinh Cosh".split()
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def _plain(op_type: str, e: Emitter, *operands: Any) -> Any:
    return e.node(op_type, *map(e.cast, operands))


for _name, _op_type in {**{name.lower(): name for name in _UNARY}, "sgn": "Sign"}.items():
    translates(_name)(functools.partial(_plain, _op_type))


def _whole(op_type: str, e: Emitter, x: Tensor) -> Any:
    return e.node(op_type, x) if "float" in x.dtype else x.value


for _name in ("floor.default", "ceil.default", "round.default"):
    translates(_name)(functools.partial(_whole, _name.partition(".")[0].title()))


@translates("cos")
def cos(e: Emitter, x: Tensor) -> Any:
    """Older runtimes have a sine alone in float64, which the schedules use."""
    return e.Sin(e.Add(x, e.cast(math.pi / 2))) if x.dtype == "float64" else e.Cos(e.cast(x))


@translates("sigmoid")
def sigmoid(e: Emitter, x: Tensor) -> Any:
    """ONNX Runtime's own is 0 below -18, where a logarithm of it must still have a gradient."""
    return e.Reciprocal(e.Add(e.Exp(e.Neg(e.cast(x))), e.cast(1)))


@translates("rsqrt")
def rsqrt(e: Emitter, x: Tensor) -> Any:
    return e.Reciprocal(e.Sqrt(e.cast(x)))


@translates("log1p")
def log1p(e: Emitter, x: Tensor) -> Any:
    """Scaling by x / ((1 + x) - 1) undoes the rounding of the sum."""
    small, total = e.cast(x), e.Add(e.cast(x), e.cast(1))
    corrected = e.Mul(e.Log(total), e.Div(small, e.Sub(total, e.cast(1))))
    return e.Where(e.Equal(total, e.cast(1)), small, e.Where(e.Greater(small, e.cast(1)), e.Log(total), corrected))


@translates("expm1")
def expm1(e: Emitter, x: Tensor) -> Any:
    value = e.cast(x)
    near = e.Mul(e.Tanh(e.Mul(value, e.cast(0.5))), e.Add(e.Exp(value), e.cast(1)))
    return e.Where(e.Less(e.Abs(value), e.cast(0.5)), near, e.Sub(e.Exp(value), e.cast(1)))


@translates("relu")
def relu(e: Emitter, x: Tensor) -> Any:
    return e.Relu(x) if "float" in x.dtype else e.Max(x, e.cast(0))


@translates("gelu")
def gelu(e: Emitter, x: Tensor, approximate: str) -> Any:
    return e.Gelu(x, approximate=approximate)


@translates("threshold_backward")
def threshold_backward(e: Emitter, grad: Tensor, x: Tensor, threshold: Any) -> Any:
    """Where is slow in ONNX Runtime, but a product would turn a dead unit's infinite gradient into NaN."""
    return e.Where(e.LessOrEqual(x, e.cast(threshold, x.dtype)), e.cast(0), grad)


@translates("native_dropout_backward")
def dropout(e: Emitter, x: Tensor, mask: Tensor, scale: float) -> Any:
    return e.Mul(x, e.Mul(e.cast(mask), e.cast(scale)))


def _scaled(e: Emitter, operand: Any, alpha: Any) -> Any:
    return e.cast(operand) if alpha == 1 else e.Mul(e.cast(operand), e.cast(alpha))


@translates("add")
def add(e: Emitter, x: Any, other: Any, alpha: Any) -> Any:
    return e.node("Or" if e.out.dtype == "bool" else "Add", e.cast(x), _scaled(e, other, alpha))


@translates("sub")
def sub(e: Emitter, x: Any, other: Any, alpha: Any) -> Any:
    return e.Sub(e.cast(x), _scaled(e, other, alpha))


@translates("rsub")
def rsub(e: Emitter, x: Any, other: Any, alpha: Any) -> Any:
    return sub(e, other, x, alpha)


def _or_logical(op_type: str, logical: str, e: Emitter, x: Any, other: Any) -> Any:
    return _plain(logical if e.out.dtype == "bool" else op_type, e, x, other)


for _name, _pair in {
    "mul": ("Mul", "And"), "maximum": ("Max", "Or"), "minimum": ("Min", "And"),
    **{f"{kind}_{n.lower()}": (f"Bitwise{n}", n) for n in ("And", "Or", "Xor") for kind in ("bitwise", "logical")},
}.items():  # fmt: skip
    translates(_name)(functools.partial(_or_logical, *_pair))


@translates("logical_not", "bitwise_not")
def negation(e: Emitter, x: Tensor) -> Any:
    return e.Not(e.cast(x)) if e.out.dtype == "bool" else e.BitwiseNot(x)


@translates("__rshift__.Scalar", "bitwise_right_shift.Tensor_Scalar")
def shift_right(e: Emitter, x: Tensor, bits: int) -> Any:
    """ONNX shifts unsigned integers only, so the number is moved into their range and back."""
    if x.dtype not in ("int32", "int64") or not isinstance(bits, int):
        raise Untranslatable
    unsigned, top = f"u{x.dtype}", int(x.dtype[3:]) - 1
    raised = e.Cast(e.BitwiseXor(x, e.cast(-(2**top))), to=int(onnx_type(unsigned)))
    shifted = e.BitShift(raised, e.constant(bits, unsigned), direction="RIGHT")
    return e.Add(e.convert(shifted, unsigned, x.dtype), e.cast(-(2 ** (top - bits))))


@translates("remainder")
def remainder(e: Emitter, x: Any, other: Any) -> Any:
    x, other = e.cast(x), e.cast(other)
    if "float" not in e.out.dtype:
        return e.Mod(x, other)
    rest = e.Mod(x, other, fmod=1)
    return e.Where(e.Less(e.Mul(e.Sign(rest), e.Sign(other)), e.cast(0)), e.Add(rest, other), rest)


@translates("div")
def div(e: Emitter, x: Any, other: Any, mode: str | None = None) -> Any:
    is_float = "float" in e.out.dtype
    if mode is None or (mode == "trunc" and not is_float):
        return _plain("Div", e, x, other)
    rest = remainder(e, x, other) if mode == "floor" else e.Mod(e.cast(x), e.cast(other), fmod=1)
    quotient = e.Div(e.Sub(e.cast(x), rest), e.cast(other))
    return e.Round(quotient) if is_float else quotient


translates("floor_divide")(functools.partial(div, mode="floor"))


@translates("pow")
def power(e: Emitter, x: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return functools.reduce(e.Mul, [e.cast(x)] * int(exponent))
    return e.Sqrt(e.cast(x)) if exponent == 0.5 else _plain("Pow", e, x, exponent)


def _common(*operands: Any) -> str:
    """The dtype that torch compares in."""

    def stand_in(each: Any) -> Any:
        if isinstance(each, Tensor):
            return torch.empty([1] * bool(each.rank), dtype=getattr(torch, each.dtype))
        return 0 if isinstance(each, Size) else each

    found: str = dtype_name(torch.result_type(*map(stand_in, operands)))
    return "int32" if found in ("bool", "int8", "uint8", "int16") else found


def _compare(op_type: str, e: Emitter, x: Any, other: Any) -> Any:
    dtype = "float64" if isinstance(other, Size) and "float" not in x.dtype else _common(x, other)
    return e.node(op_type, e.cast(x, dtype), e.cast(other, dtype))


for _name, _op_type in _COMPARISONS.items():
    translates(_name)(functools.partial(_compare, _op_type))


@translates("ne")
def not_equal(e: Emitter, x: Any, other: Any) -> Any:
    return e.Not(_compare("Equal", e, x, other))


@translates("isnan")
def isnan(e: Emitter, x: Tensor) -> Any:
    return not_equal(e, x, x)


@translates("where.self")
def where(e: Emitter, condition: Tensor, first: Any, second: Any) -> Any:
    if e.out.dtype == "bool":
        return e.Or(e.And(condition, e.cast(first)), e.And(e.Not(condition), e.cast(second)))
    return e.Where(condition, e.cast(first), e.cast(second))


@translates("masked_fill")
def masked_fill(e: Emitter, x: Tensor, mask: Tensor, fill: Any) -> Any:
    return where(e, mask, fill, x)


@translates("clamp", "clamp_min")
def clamp(e: Emitter, x: Tensor, low: Any, high: Any = None) -> Any:
    if "float" not in e.out.dtype:  # some runtimes' Max and Min are wrong for int64
        raised = e.cast(x) if low is None else e.Where(e.Less(e.cast(x), e.cast(low)), e.cast(low), e.cast(x))
        return raised if high is None else e.Where(e.Greater(raised, e.cast(high)), e.cast(high), raised)
    raised = e.cast(x) if low is None else e.Max(e.cast(x), e.cast(low))
    return raised if high is None else e.Min(raised, e.cast(high))


@translates("clamp_max")
def clamp_max(e: Emitter, x: Tensor, high: Any) -> Any:
    return clamp(e, x, None, high)


@translates("_to_copy", "contiguous")
def converted(e: Emitter, x: Tensor, *placement: Any) -> Any:
    return e.cast(x)
