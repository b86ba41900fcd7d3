"""Operators that work on each element alone."""

import functools
import math
from typing import Any

import torch
from onnxscript import ir

from trainexport.backends.onnx import arithmetic
from trainexport.backends.onnx.emitter import Emitter, Operand, Scalar, Tensor, Untranslatable, is_worth_a_branch
from trainexport.backends.onnx.kernels import dtype_of
from trainexport.backends.onnx.rules.registry import translates
from trainexport.execution.operators import dtype_name
from trainexport.ir.graph import ITEM_SIZE, Size

_UNARY = "Abs Neg Exp Log Sqrt Reciprocal Sin Tan Tanh Erf Asin Acos Atan Sinh Cosh Asinh Acosh Atanh".split()
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}


def _plain(op_type: str, e: Emitter, *operands: Operand) -> ir.Value:
    return e.node(op_type, *map(e.cast, operands))


for _op_type in _UNARY:
    translates(_op_type.lower())(functools.partial(_plain, _op_type))


@translates("sign", "sgn")
def sign(e: Emitter, x: Tensor) -> ir.Value:
    """torch's is 0 for NaN."""
    zero = e.cast(0)
    return e.Sub(e.cast(e.Greater(x, zero)), e.cast(e.Less(x, zero))) if "float" in x.dtype else e.Sign(x)


def _has_sign_bit(e: Emitter, value: ir.Value) -> ir.Value:
    """The reciprocal tells -0.0 from 0.0."""
    zero = e.like(0, value)
    below = e.Less(value, zero)
    return e.Or(below, e.Less(e.Reciprocal(value), zero)) if "float" in dtype_of(value) else below


translates("signbit")(lambda e, x: _has_sign_bit(e, x.value))


def _with_sign(e: Emitter, magnitude: ir.Value, other: ir.Value) -> ir.Value:
    """A product, as ONNX Runtime's Where turns -0.0 into 0.0."""
    return e.Mul(magnitude, e.Where(_has_sign_bit(e, other), e.cast(-1), e.cast(1)))


translates("copysign")(lambda e, x, other: _with_sign(e, e.Abs(e.cast(x)), e.cast(other)))


@translates("atan2")
def atan2(e: Emitter, rise: Operand, run: Operand) -> ir.Value:
    y, x = e.cast(rise), e.cast(run)
    height, width = e.Abs(y), e.Abs(x)
    # Where both are zero or both are infinite, their quotient is NaN.
    slope = e.Where(e.Equal(height, width), e.Sign(height), e.Div(height, width))
    angle = e.Atan(slope)
    return _with_sign(e, e.Where(_has_sign_bit(e, x), e.Sub(e.cast(math.pi), angle), angle), y)


@translates("angle")
def angle(e: Emitter, x: Tensor) -> ir.Value:
    """Releases of torch differ on -0.0, so the installed one is asked."""
    value = e.cast(x)
    negative = _has_sign_bit(e, value) if torch.tensor(-0.0).angle() else e.Less(value, e.cast(0))
    return e.Where(e.IsNaN(value), value, e.Mul(e.cast(negative), e.cast(math.pi)))


def _whole(op_type: str, e: Emitter, x: Tensor) -> ir.Value:
    return e.node(op_type, x) if "float" in x.dtype else x.value


for _name in ("floor.default", "ceil.default", "round.default"):
    translates(_name)(functools.partial(_whole, _name.partition(".")[0].title()))


translates("trunc")(lambda e, x: arithmetic.truncated(e, x.value))
translates("frac")(lambda e, x: e.Sub(x, arithmetic.truncated(e, x.value)))
translates("log2")(lambda e, x: arithmetic.logarithm(e, e.cast(x), 2))
translates("log10")(lambda e, x: arithmetic.logarithm(e, e.cast(x), 10))
translates("exp2")(lambda e, x: e.Pow(e.cast(2), e.cast(x)))


@translates("cos")
def cos(e: Emitter, x: Tensor) -> ir.Value:
    """Older runtimes have a sine alone in float64, which the schedules use."""
    return e.Sin(e.Add(x, e.cast(math.pi / 2))) if x.dtype == "float64" else e.Cos(e.cast(x))


@translates("sigmoid")
def sigmoid(e: Emitter, x: Tensor) -> ir.Value:
    """ONNX Runtime's own is 0 below -18, where a logarithm of it must still have a gradient."""
    return e.Reciprocal(e.Add(e.Exp(e.Neg(e.cast(x))), e.cast(1)))


@translates("rsqrt")
def rsqrt(e: Emitter, x: Operand) -> ir.Value:
    return e.Reciprocal(e.Sqrt(e.cast(x)))


@translates("log1p")
def log1p(e: Emitter, x: Tensor) -> ir.Value:
    """Scaling by x / ((1 + x) - 1) undoes the rounding of the sum."""
    small, total = e.cast(x), e.Add(e.cast(x), e.cast(1))
    corrected = e.Mul(e.Log(total), e.Div(small, e.Sub(total, e.cast(1))))
    return e.Where(e.Equal(total, e.cast(1)), small, e.Where(e.Greater(small, e.cast(1)), e.Log(total), corrected))


@translates("expm1")
def expm1(e: Emitter, x: Tensor) -> ir.Value:
    value = e.cast(x)
    near = e.Mul(e.Tanh(e.Mul(value, e.cast(0.5))), e.Add(e.Exp(value), e.cast(1)))
    return e.Where(e.Less(e.Abs(value), e.cast(0.5)), near, e.Sub(e.Exp(value), e.cast(1)))


@translates("relu")
def relu(e: Emitter, x: Tensor) -> ir.Value:
    return e.Relu(x) if "float" in x.dtype else e.Max(x, e.cast(0))


@translates("gelu")
def gelu(e: Emitter, x: Tensor, approximate: str) -> ir.Value:
    if x.dtype == "float64" and approximate == "none":  # there is no Erf in float64
        raise Untranslatable
    return e.Gelu(x, approximate=approximate)


@translates("threshold_backward")
def threshold_backward(e: Emitter, grad: Tensor, x: Tensor, threshold: Scalar) -> ir.Value:
    """Where is ten times slower than a product, but that would turn a dead unit's infinite gradient into NaN."""
    is_dead = e.LessOrEqual(x, e.cast(threshold, x.dtype))

    def chosen(e: Emitter) -> list[ir.Value]:
        return [e.Where(is_dead, e.cast(0), grad)]

    def multiplied(e: Emitter) -> list[ir.Value]:
        return [e.Mul(e.cast(e.Not(is_dead)), grad)]

    if "float" not in grad.dtype or grad.dtype != e.out.dtype or not is_worth_a_branch(e.out.shape):
        return chosen(e)[0]
    return e.branch(e.all_finite(grad), multiplied, chosen, [e.out])[0]


@translates("native_dropout_backward")
def dropout(e: Emitter, x: Tensor, mask: Tensor, scale: float) -> ir.Value:
    return e.Mul(x, e.Mul(e.cast(mask), e.cast(scale)))


def _scaled(e: Emitter, operand: Operand, alpha: Scalar) -> ir.Value:
    return e.cast(operand) if alpha == 1 else e.Mul(e.cast(operand), e.cast(alpha))


@translates("add")
def add(e: Emitter, x: Operand, other: Operand, alpha: Scalar) -> ir.Value:
    return e.node("Or" if e.out.dtype == "bool" else "Add", e.cast(x), _scaled(e, other, alpha))


@translates("sub")
def sub(e: Emitter, x: Operand, other: Operand, alpha: Scalar) -> ir.Value:
    return e.Sub(e.cast(x), _scaled(e, other, alpha))


@translates("rsub")
def rsub(e: Emitter, x: Operand, other: Operand, alpha: Scalar) -> ir.Value:
    return sub(e, other, x, alpha)


def _or_logical(op_type: str, logical: str, e: Emitter, x: Operand, other: Operand) -> ir.Value:
    return _plain(logical if e.out.dtype == "bool" else op_type, e, x, other)


for _name, _pair in {
    "mul": ("Mul", "And"), "maximum": ("Max", "Or"), "minimum": ("Min", "And"),
    **{f"{kind}_{n.lower()}": (f"Bitwise{n}", n) for n in ("And", "Or", "Xor") for kind in ("bitwise", "logical")},
}.items():  # fmt: skip
    translates(_name)(functools.partial(_or_logical, *_pair))


def _ignoring_nan(op_type: str, e: Emitter, x: Operand, other: Operand) -> ir.Value:
    first, second = e.cast(x), e.cast(other)
    found = e.node(op_type, first, second)
    if "float" not in e.out.dtype:
        return found
    return e.Where(e.IsNaN(first), second, e.Where(e.IsNaN(second), first, found))


translates("fmax")(functools.partial(_ignoring_nan, "Max"))
translates("fmin")(functools.partial(_ignoring_nan, "Min"))


@translates("lerp")
def lerp(e: Emitter, start: Tensor, end: Tensor, weight: Operand) -> ir.Value:
    """torch measures from the nearer end. An optimizer's moving averages do as well without that choice."""
    share, gap = e.cast(weight), e.Sub(e.cast(end), e.cast(start))
    from_start = e.Add(e.cast(start), e.Mul(gap, share))
    if e.origin.startswith("trainexport."):
        return from_start
    from_end = e.Sub(e.cast(end), e.Mul(gap, e.Sub(e.cast(1), share)))
    if isinstance(weight, int | float):
        return from_start if abs(weight) < 0.5 else from_end
    return e.Where(e.Less(e.Abs(share), e.cast(0.5)), from_start, from_end)


@translates("logical_not", "bitwise_not")
def negation(e: Emitter, x: Tensor) -> ir.Value:
    return e.Not(e.cast(x)) if e.out.dtype == "bool" else e.BitwiseNot(x)


def _shift_count(e: Emitter, bits: Operand, most: int) -> ir.Value:
    """torch takes a negative count for a large one."""
    count = e.cast(e.cast(bits), "int64")
    return e.Where(e.Less(count, e.constant(0)), e.constant(most), e.Min(count, e.constant(most)))


@translates("__lshift__", "bitwise_left_shift")
def shift_left(e: Emitter, x: Operand, bits: Operand) -> ir.Value:
    factors = e.constant([*(2**count for count in range(63)), -(2**63), 0])
    return e.cast(e.Mul(e.cast(e.cast(x), "int64"), e.Gather(factors, _shift_count(e, bits, 64))))


@translates("__rshift__", "bitwise_right_shift")
def shift_right(e: Emitter, x: Operand, bits: Operand) -> ir.Value:
    """ONNX shifts unsigned integers only, so the number is moved into their range and back."""
    dtype = "int32" if e.out.dtype == "int32" else "int64"
    unsigned, top = f"u{dtype}", int(dtype[3:]) - 1
    if isinstance(bits, int) and 0 <= bits <= top:
        count, offset = e.constant(bits, unsigned), e.constant(-(2 ** (top - bits)), dtype)
    else:
        count = e.cast(_shift_count(e, bits, top), unsigned)
        offset = e.Neg(e.cast(e.BitShift(e.constant(2**top, unsigned), count, direction="RIGHT"), dtype))
    raised = e.cast(e.BitwiseXor(e.cast(e.cast(x), dtype), e.constant(-(2**top), dtype)), unsigned)
    return e.cast(e.Add(e.cast(e.BitShift(raised, count, direction="RIGHT"), dtype), offset))


translates("remainder")(lambda e, x, other: arithmetic.floored_remainder(e, e.cast(x), e.cast(other)))
translates("fmod")(lambda e, x, other: arithmetic.truncated_remainder(e, e.cast(x), e.cast(other)))


@translates("div")
def div(e: Emitter, x: Operand, other: Operand, mode: str | None = None) -> ir.Value:
    if mode is None:
        return _plain("Div", e, x, other)
    quotient = arithmetic.floored_quotient if mode == "floor" else arithmetic.truncated_quotient
    return quotient(e, e.cast(x), e.cast(other))


translates("floor_divide")(functools.partial(div, mode="floor"))


def _integer_power(e: Emitter, x: Operand, exponent: Operand) -> ir.Value:
    """By squaring, as ONNX Runtime's Pow rounds through float64."""
    base, zero, one = e.cast(x), e.cast(0), e.cast(1)
    if isinstance(exponent, int):
        found = e.full(e.out.shape, 1)
        for digit in f"{exponent:b}":
            found = e.Mul(found, found)
            found = e.Mul(found, base) if digit == "1" else found
        return found
    count, found = e.cast(e.cast(exponent), "int64"), one
    for bit in reversed(range(8 * ITEM_SIZE[e.out.dtype])):
        is_set = e.cast(e.BitwiseAnd(count, e.constant(2**bit)), "bool")
        found = e.Mul(e.Mul(found, found), e.Where(is_set, base, one))
    is_fraction = e.And(e.Less(count, e.constant(0)), e.Not(e.Equal(e.Abs(base), one)))
    return e.Where(is_fraction, zero, found)


@translates("pow")
def power(e: Emitter, x: Operand, exponent: Operand) -> ir.Value:
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        return functools.reduce(e.Mul, [e.cast(x)] * int(exponent))
    if "float" not in e.out.dtype:
        return _integer_power(e, x, exponent)
    if exponent == -0.5:
        return rsqrt(e, x)
    return e.Sqrt(e.cast(x)) if exponent == 0.5 else _plain("Pow", e, x, exponent)


def _common(*operands: Operand) -> str:
    """The dtype that torch compares in."""

    def stand_in(each: Operand) -> Any:
        if isinstance(each, Tensor):
            return torch.empty([1] if each.rank else [], dtype=getattr(torch, each.dtype))
        return each

    return dtype_name(torch.result_type(*map(stand_in, operands)))


def _compare(op_type: str, e: Emitter, x: Operand, other: Operand) -> ir.Value:
    other = e.size(other) if isinstance(other, Size) else other
    dtype = _common(x, other)
    return e.node(op_type, e.cast(x, dtype), e.cast(other, dtype))


for _name, _op_type in _COMPARISONS.items():
    translates(_name)(functools.partial(_compare, _op_type))


@translates("ne")
def not_equal(e: Emitter, x: Operand, other: Operand) -> ir.Value:
    return e.Not(_compare("Equal", e, x, other))


@translates("isnan")
def isnan(e: Emitter, x: Tensor) -> ir.Value:
    return not_equal(e, x, x)


@translates("where.self")
def where(e: Emitter, condition: Tensor, first: Operand, second: Operand) -> ir.Value:
    if e.out.dtype == "bool":
        return e.Or(e.And(condition, e.cast(first)), e.And(e.Not(condition), e.cast(second)))
    return e.Where(condition, e.cast(first), e.cast(second))


@translates("masked_fill")
def masked_fill(e: Emitter, x: Tensor, mask: Tensor, fill: Operand) -> ir.Value:
    return where(e, mask, fill, x)


@translates("clamp", "clamp_min")
def clamp(e: Emitter, x: Tensor, low: Operand | None, high: Operand | None = None) -> ir.Value:
    if e.out.dtype == "uint8" and isinstance(low, int):  # some releases of torch wrap a negative bound around
        low = int(torch.zeros((), dtype=torch.uint8).clamp(min=low))
    raised = e.cast(x) if low is None else e.Max(e.cast(x), e.cast(low))
    return raised if high is None else e.Min(raised, e.cast(high))


@translates("clamp_max")
def clamp_max(e: Emitter, x: Tensor, high: Operand) -> ir.Value:
    return clamp(e, x, None, high)


@translates("_to_copy", "contiguous")
def converted(e: Emitter, x: Tensor, *placement: object) -> ir.Value:
    return e.cast(x)
