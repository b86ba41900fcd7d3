"""The dtypes of ONNX values, and those for which ONNX Runtime has kernels on the CPU."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnxscript import ir

NARROW = ("bool", "uint8", "int8", "int16")
# These lack kernels for some of the narrow dtypes, and give the same result through int32.
WIDENED = frozenset(
    """Abs Add ArgMax ArgMin CumSum Div Equal Greater GreaterOrEqual Less LessOrEqual MatMul Max Min Mod Mul Neg Pad
    ReduceMax ReduceMin ScatterElements Sign Sub TopK Trilu Where""".split()
)
_FLOAT32_ONLY = """Acos Acosh Asin Asinh Atan Atanh AveragePool Col2Im Conv ConvTranspose Cosh Det Erf Sinh Tan"""
_KERNELS = {
    **dict.fromkeys(_FLOAT32_ONLY.split(), ("float32",)),
    "MaxPool": ("float32", "float64", "int8", "uint8"),
    "ReduceProd": ("float32", "float64"),  # its integer kernels round through float64
}
_FIXED_RESULTS = {
    **dict.fromkeys("Equal Greater GreaterOrEqual Less LessOrEqual IsInf IsNaN".split(), "bool"),
    **dict.fromkeys("ArgMax ArgMin NonZero Shape Size".split(), "int64"),
}
_HELD_AS = {"float16": "float32", "bfloat16": "float32", "complex64": "float32", "complex128": "float64"}
_MAIN_OPERAND = {"DequantizeLinear": 1, "Where": 1, "CastLike": 1, "OneHot": 2}


class Untranslatable(Exception):
    """A rule does not cover these arguments, so the next way of translating the node is tried."""


def held_as(dtype: str) -> str:
    """ONNX Runtime has few 16-bit kernels for the CPU, so such values are float32 that has been rounded.

    It has none for complex numbers, so those are their two parts, along a further last axis.
    """
    return _HELD_AS.get(dtype, dtype)


def onnx_type(dtype: str) -> ir.DataType:
    return ir.DataType.BFLOAT16 if dtype == "bfloat16" else ir.DataType.from_numpy(np.dtype(dtype))


def dtype_of(value: ir.Value | None) -> str:
    """Empty where it is not known."""
    return str(value.meta.get("dtype", "")) if value is not None else ""


def set_dtype(value: ir.Value, dtype: str) -> None:
    value.meta["dtype"] = dtype


def main_operand(op_type: str) -> int:
    """The position of the first input whose dtype chooses the kernel."""
    return _MAIN_OPERAND.get(op_type, 0)


def require_kernel(op_type: str, dtype: str) -> None:
    if dtype and op_type in _KERNELS and dtype not in _KERNELS[op_type]:
        raise Untranslatable


def result_dtype(op_type: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, ir.Attr]) -> str:
    """Of a node's first output."""
    if op_type == "Cast":
        return ir.DataType(attributes["to"].value).numpy().name
    if op_type in ("Constant", "ConstantOfShape"):
        return str(attributes["value"].value.dtype.numpy().name) if "value" in attributes else ""
    if op_type == "If" or not inputs:
        return ""
    return _FIXED_RESULTS.get(op_type) or dtype_of(inputs[main_operand(op_type)])
