"""A complex node as two real ones, for the operators that never mix the real and the imaginary parts."""

from msgspec.structs import replace

from trainexport import ops
from trainexport.ir.builder import FULL, Builder, full_arguments
from trainexport.ir.graph import Argument, DType, Node, Ref, Special, Value

_LINEAR = """
    add cat constant_pad_nd contiguous cumsum diag_embed diagonal diagonal_backward diagonal_scatter embedding
    embedding_dense_backward expand flip full gather index index_add index_put index_select masked_fill mean neg permute
    repeat reshape roll rsub scatter scatter_add select select_backward select_scatter slice slice_backward
    slice_scatter split split_with_sizes squeeze stack sub sum t trace transpose tril triu unbind unfold unfold_backward
    unsqueeze where
""".split()
_ADDED = ("value", "fill_value", "other")  # the arguments in which a number is an operand, and not an option
_REAL: dict[str, DType] = {"complex64": "float32", "complex128": "float64"}


def _is_complex(argument: Argument) -> bool:
    return isinstance(argument, Special) and argument.kind == "complex"


def _is_scaling(node: Node) -> bool:
    return ops.traits(node.op).name in ("mul", "div") and isinstance(node.args["other"], int | float)


def is_linear(node: Node) -> bool:
    mixes = _is_complex(node.args.get("alpha")) or "reduce" in node.args
    return _is_scaling(node) or (ops.traits(node.op).name in _LINEAR and not mixes)


def _pairs(like: Value) -> Value:
    return Value(like.name, _REAL[like.dtype], (*like.dims, 2))


def _part(build: Builder, argument: Argument, which: int, *, is_added: bool) -> Argument:
    """The real part (0) or the imaginary part (1) of an operand. An index or an option stays as it is."""
    match argument:
        case tuple():
            return tuple(_part(build, item, which, is_added=is_added) for item in argument)  # type: ignore[misc]
        case Ref(name) if (value := build.values[name]).dtype in _REAL:
            pairs = build.value("aten.view_as_real.default", {"self": value}, _pairs(value))
            real = replace(value, dtype=pairs.dtype)
            return Ref(build.value("aten.select.int", {"self": pairs, "dim": -1, "index": which}, real).name)
        case Ref(name) if which and (is_added or "float" in build.values[name].dtype):
            return Ref(build.value(FULL, full_arguments(build.values[name], 0), build.values[name]).name)
        case Special("dtype", text):
            return Special("dtype", _REAL.get(text, text))
        case Special("complex", text):
            return complex(text).imag if which else complex(text).real
    return 0 if which and is_added and argument is not None else argument


def by_parts(build: Builder, node: Node) -> tuple[list[Node], list[str]]:
    """The nodes, and the names of the values that equal the node's own results."""
    build.at, build.nodes, halves, names = node, [], [], []
    added = () if _is_scaling(node) else _ADDED
    for which in (0, 1):
        args = {name: _part(build, each, which, is_added=name in added) for name, each in node.args.items()}
        halves.append(build.add(node.op, args, *(replace(each, dtype=_REAL[each.dtype]) for each in node.values())))
    for value, real, imaginary in zip(node.values(), *(half.values() for half in halves), strict=True):
        pairs = build.value(
            "aten.stack.default", {"tensors": (Ref(real.name), Ref(imaginary.name)), "dim": -1}, _pairs(value)
        )
        names.append(build.value("aten.view_as_complex.default", {"self": pairs}, value).name)
    return build.nodes, names
