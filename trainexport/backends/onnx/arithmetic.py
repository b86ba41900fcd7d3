"""Division, remainders and rounding as Python and torch define them, and the size expressions that use them."""

import ast
import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

from onnxscript import ir

from trainexport.backends.onnx.kernels import Untranslatable, dtype_of

_OPERATORS = {
    ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Eq: "Equal", ast.Lt: "Less", ast.LtE: "LessOrEqual",
    ast.Gt: "Greater", ast.GtE: "GreaterOrEqual", ast.And: "And", ast.Or: "Or",
}  # fmt: skip
_MAX_DIGITS = 11  # up to here, a power of ten times half of a float64's bits is exact


class NodeWriter(Protocol):
    """The part of ``Emitter`` that arithmetic needs. The emitter itself computes its sizes with this module."""

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]: ...


def _is_float(value: ir.Value) -> bool:
    return "float" in dtype_of(value)


def _is_positive_constant(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or node.op_type != "Constant" or "value" not in node.attributes:
        return False
    return bool((node.attributes["value"].value.numpy() > 0).all())


def _harmless_divisor(e: NodeWriter, divisor: ir.Value) -> ir.Value:
    """With 1 for 0 and -1: a processor traps when an integer is divided by zero, or the lowest one by -1."""
    if _is_positive_constant(divisor):
        return divisor
    zero, one = e.like(0, divisor), e.like(1, divisor)
    return e.Where(e.Or(e.Equal(divisor, zero), _is_minus_one(e, divisor)), one, divisor)


def _is_minus_one(e: NodeWriter, value: ir.Value) -> ir.Value:
    return e.Equal(e.cast(value, "int64"), e.constant(-1))


def truncated(e: NodeWriter, x: ir.Value) -> ir.Value:
    return e.Where(e.GreaterOrEqual(x, e.like(0, x)), e.Floor(x), e.Ceil(x)) if _is_float(x) else x


def truncated_quotient(e: NodeWriter, x: ir.Value, divisor: ir.Value) -> ir.Value:
    if _is_float(x) or _is_positive_constant(divisor):
        return truncated(e, e.Div(x, divisor))
    return e.Where(_is_minus_one(e, divisor), e.Neg(x), e.Div(x, _harmless_divisor(e, divisor)))


def truncated_remainder(e: NodeWriter, x: ir.Value, divisor: ir.Value) -> ir.Value:
    """It has the sign of ``x``. For integers, ONNX Runtime's own rounds through float64."""
    if _is_float(x):
        return e.Mod(x, divisor, fmod=1)
    return e.Sub(x, e.Mul(truncated_quotient(e, x, divisor), divisor))


def _differ_in_sign(e: NodeWriter, first: ir.Value, second: ir.Value) -> ir.Value:
    return e.Less(e.Mul(e.Sign(first), e.Sign(second)), e.like(0, first))


def floored_remainder(e: NodeWriter, x: ir.Value, divisor: ir.Value) -> ir.Value:
    """It has the sign of the divisor."""
    if not _is_float(x):
        return e.Mod(x, _harmless_divisor(e, divisor))
    rest = truncated_remainder(e, x, divisor)
    return e.Where(_differ_in_sign(e, rest, divisor), e.Add(rest, divisor), rest)


def floored_quotient(e: NodeWriter, x: ir.Value, divisor: ir.Value) -> ir.Value:
    rest = truncated_remainder(e, x, divisor)
    if not _is_float(x):
        above = e.Less(rest, e.like(0, x)) if _is_positive_constant(divisor) else _differ_in_sign(e, rest, divisor)
        return e.Sub(truncated_quotient(e, x, divisor), e.cast(above, dtype_of(x)))
    whole = e.Round(e.Div(e.Sub(x, rest), divisor))
    floored = e.Sub(whole, e.cast(_differ_in_sign(e, rest, divisor), dtype_of(x)))
    return e.Where(e.Equal(divisor, e.like(0, x)), e.Div(x, divisor), floored)


def logarithm(e: NodeWriter, x: ir.Value, base: int) -> ir.Value:
    """Exact at the powers of the base, where a floor or a ceiling of it would otherwise be off by one."""
    near = e.Div(e.Log(x), e.like(math.log(base), x))
    whole = e.Round(near)
    return e.Where(e.Equal(e.Pow(e.like(base, x), whole), x), whole, near)


def _rounded_to_digits(e: NodeWriter, value: ir.Value, digits: int) -> ir.Value:
    """Python rounds the exact value. So where scaling lands on a half, the error of the scaling breaks the tie."""
    if abs(digits) > _MAX_DIGITS:
        raise Untranslatable
    x, scale = e.cast(value, "float64"), e.constant(10 ** abs(digits), "float64")
    if digits < 0:
        scaled = e.Div(x, scale)
        error = e.Sub(x, e.Mul(scaled, scale))
    else:
        scaled, spread = e.Mul(x, scale), e.Mul(x, e.like(2**27 + 1, x))
        upper_bits = e.Sub(spread, e.Sub(spread, x))
        error = e.Add(e.Sub(e.Mul(upper_bits, scale), scaled), e.Mul(e.Sub(x, upper_bits), scale))
    is_half = e.Equal(e.Sub(scaled, e.Floor(scaled)), e.like(0.5, x))
    whole = e.Round(e.Where(is_half, e.Add(scaled, e.Mul(e.Sign(error), e.like(0.25, x))), scaled))
    return e.cast(e.Mul(whole, scale) if digits < 0 else e.Div(whole, scale), dtype_of(value))


def _operands(e: NodeWriter, parts: Sequence[ast.AST], dtype: str | None = None) -> list[ir.Value]:
    """In one dtype: the one given, or else the one that Python would compute in."""
    values = [size_value(e, part) for part in parts]
    common = dtype or ("float64" if any(map(_is_float, values)) else "int64")
    return [e.cast(value, common) for value in values]


def _call(e: NodeWriter, name: str, parts: Sequence[ast.expr]) -> ir.Value:
    match name, parts:
        case (("max" | "min"), _):
            return functools.reduce(functools.partial(e.node, name.title()), _operands(e, parts))
        case "abs", [_]:
            return e.Abs(*_operands(e, parts))
        case (("floor" | "ceil" | "round"), [_]):
            (value,) = _operands(e, parts)
            return e.cast(e.node(name.title(), value), "int64") if _is_float(value) else value
        case "round", [number, ast.Constant(int() as digits)]:
            return _rounded_to_digits(e, _operands(e, [number])[0], digits)
        case "round", [number, ast.UnaryOp(ast.USub(), ast.Constant(int() as digits))]:
            return _rounded_to_digits(e, _operands(e, [number])[0], -digits)
        case (("float" | "int"), [_]):
            return _operands(e, parts, f"{name}64")[0]
        case ("sqrt", [_]) | ("pow", [_, _]):
            return e.node(name.title(), *_operands(e, parts, "float64"))
        case "log2", [_]:
            return logarithm(e, _operands(e, parts, "float64")[0], 2)
    raise Untranslatable


def size_value(e: NodeWriter, tree: ast.AST) -> ir.Value:
    """A size expression as a scalar of bool, int64 or float64."""
    match tree:
        case ast.Constant(number):
            return e.constant(number, {bool: "bool", int: "int64", float: "float64"}[type(number)])
        case ast.Name(name):
            return e.dimension(name)
        case ast.BinOp(left, ast.FloorDiv(), right):
            return floored_quotient(e, *_operands(e, [left, right]))
        case ast.BinOp(left, ast.Mod(), right):
            return floored_remainder(e, *_operands(e, [left, right]))
        case ast.BinOp(left, ast.Div(), right):
            return e.Div(*_operands(e, [left, right], "float64"))
        case ast.BinOp(left, op, right):
            return e.node(_OPERATORS[type(op)], *_operands(e, [left, right]))
        case ast.UnaryOp(ast.Not(), operand):
            return e.Not(*_operands(e, [operand], "bool"))
        case ast.UnaryOp(_, operand):
            return e.Neg(*_operands(e, [operand]))
        case ast.BoolOp(op, parts):
            return functools.reduce(functools.partial(e.node, _OPERATORS[type(op)]), _operands(e, parts, "bool"))
        case ast.Compare(left, [ast.NotEq()], [right]):
            return e.Not(e.Equal(*_operands(e, [left, right])))
        case ast.Compare(left, [op], [right]):
            return e.node(_OPERATORS[type(op)], *_operands(e, [left, right]))
        case ast.IfExp(test, first, second):
            return e.Where(*_operands(e, [test], "bool"), *_operands(e, [first, second]))
        case ast.Call(ast.Name(name), parts):
            return _call(e, name, parts)
    raise Untranslatable
