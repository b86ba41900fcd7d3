"""Pass: an operator that Inductor is not known to generate rightly calls ATen's own kernel from the library.

Inductor rewrites each operator in its own way, and the rarely used rewrites have faults that show only for some
options, layouts or values. So it gets just the operators that gain from fusion, which the tests compare with ATen.
"""

from collections.abc import Mapping

import torch
from msgspec.structs import replace

from trainexport import ops
from trainexport._torch import dispatch, inductor
from trainexport.execution import custom_ops, operators
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node

# What Inductor generates: elementwise operators, activations, reductions, shapes and layers.
_NAMES = """
    abs add addcdiv addcmul bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor
    __lshift__ __rshift__ ceil clamp clamp_max clamp_min cos div eq erf exp floor floor_divide fmod ge gt isinf isnan le
    lerp log log1p logical_and logical_not logical_or logical_xor lt masked_fill maximum minimum mul nan_to_num ne neg
    pow reciprocal remainder round rsqrt rsub sgn sign sin sqrt sub trunc where _to_copy copysign xlogy

    gelu gelu_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh
    hardtanh_backward leaky_relu leaky_relu_backward relu sigmoid sigmoid_backward silu silu_backward tanh tanh_backward
    threshold_backward _softmax _safe_softmax _softmax_backward_data _log_softmax _log_softmax_backward_data
    native_dropout_backward

    all amax amin any linalg_vector_norm mean sum var var_mean

    arange full cat constant_pad_nd contiguous repeat select_backward select_scatter slice_backward slice_scatter stack
    tril triu

    addmm baddbmm bmm mm embedding embedding_dense_backward gather index index_add
    index_select _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    native_batch_norm_backward native_group_norm native_group_norm_backward native_layer_norm native_layer_norm_backward
    mse_loss mse_loss_backward nll_loss_backward nll_loss_forward
"""
_GENERATED = frozenset(_NAMES.split())

CALL_ATEN = ops.declare_kernel("call_aten")
TRUTH_OVER_NO_AXES = ops.declare_kernel("truth_over_no_axes")
INTEGER_POWER = ops.declare_kernel("integer_power")


def _as_declared(value: object, kind: str, given: Mapping[str, object]) -> object:
    """The library passes an argument on only if it has the very type that the schema names."""
    if not isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        return value
    if kind == "Tensor":
        other = next(each for each in given.values() if isinstance(each, torch.Tensor))
        dtype = torch.result_type(other, 1 if isinstance(value, int | torch.SymInt) else 1.0)
        return torch.full((), value, dtype=dtype, device=other.device)  # type: ignore[arg-type]
    return float(value) if kind in ("float", "Optional[float]") and isinstance(value, int) else value


@operators.implements(CALL_ATEN)
def call_aten(operator_name: str, device_name: str, **given: object) -> object:
    """Call an operator so that Inductor does not see it, with its arguments as the library needs them."""
    operator = operators.resolve(operator_name)
    arguments = {name: _as_declared(value, operator.row.parameters[name].kind, given) for name, value in given.items()}
    for name, declared in operator.row.parameters.items():  # the library loses numbers and lists left at a default
        if isinstance(declared.default, tuple):
            arguments.setdefault(name, list(declared.default))
        elif declared.kind in ("number", "int"):
            arguments.setdefault(name, declared.default)
    if arguments.get("stride") == []:  # a pooling, whose stride is then its window
        arguments["stride"] = arguments["kernel_size"]
    if operator.row.factory:
        arguments["device"] = torch.device(device_name)
    function = getattr(custom_ops.ops, operator.row.name).default if operator.row.opaque else operator.function
    assert dispatch.is_overload(function)
    return inductor.call_as_it_is(function, *operator.split(arguments))


@operators.implements(TRUTH_OVER_NO_AXES)
def truth_over_no_axes(self: torch.Tensor) -> torch.Tensor:
    """``all`` and ``any`` with an empty list of axes, which Inductor takes for every axis."""
    return (self != 0).to(torch.uint8 if self.dtype == torch.uint8 else torch.bool)


@operators.implements(INTEGER_POWER)
def integer_power(self: int, exponent: torch.Tensor) -> torch.Tensor:
    """A number to a power. Both Inductor and the library's call of ATen would make the number a float."""
    dtype = torch.result_type(exponent, 1)
    return torch.full_like(exponent, self, dtype=dtype).pow(exponent.to(dtype))


def _has_faulty_options(node: Node, name: str) -> bool:
    is_float = "float" in node.values()[0].dtype
    if "alpha" in node.args and node.values()[0].dtype == "bool":
        return True  # Inductor writes the scaled booleans as integers, past the end of their buffer
    if name == "any":
        return node.values()[0].dtype == "uint8"  # Inductor's result is boolean
    if name in ("amax", "amin", "sum"):
        # Inductor fills only part of a vector of bytes, and then reduces all of it.
        return node.values()[0].dtype in ("int8", "uint8")
    if name == "index_add":
        return not is_float  # Inductor scales booleans wrongly
    # Of floats, Inductor divides and then rounds down, which is wrong for infinities and near whole quotients.
    rounds_down = name in ("floor_divide", "remainder") or node.args.get("rounding_mode") == "floor"
    return rounds_down and is_float


def is_left_to_inductor(node: Node) -> bool:
    """For an operator that is sized by data, Inductor calls ATen itself, and reads the size that it gives."""
    row = ops.describe(node.op)
    if row.opaque:
        return False
    if not node.op.startswith("aten.") or row.sized_by_data or row.view_of:
        return True
    return row.name in _GENERATED and not _has_faulty_options(node, row.name)


def aten_calls(graph: Graph, device: torch.device) -> Graph:
    """Ensures that each node is left to Inductor, or is a kernel that keeps its operator from Inductor."""

    def rule(node: Node) -> list[Node] | None:
        if node.op in ("aten.all.dims", "aten.any.dims") and node.args.get("dim") == ():
            return [replace(node, op=TRUTH_OVER_NO_AXES, args={"self": node.args["self"]})]
        if node.op == "aten.pow.Scalar" and "int" in node.result.dtype:
            return [replace(node, op=INTEGER_POWER)]
        if is_left_to_inductor(node):
            return None
        return [replace(node, op=CALL_ATEN, args={"operator_name": node.op, "device_name": str(device), **node.args})]

    return edit.rewrite(graph, rule)
