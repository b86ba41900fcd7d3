"""A node as a call of its operator: what an omitted argument means, and whether it fits the operator's row."""

from trainexport import ops
from trainexport.ir.graph import Argument, Node, Ref, Size, Special

_NUMBERS = (int, float, Size)
_ACCEPTED: dict[str, tuple[type, ...]] = {
    "Tensor": (Ref, *_NUMBERS),
    "number": _NUMBERS,
    "float": _NUMBERS,
    "int": (int, Size),
    "bool": (bool,),
    "str": (str,),
}


def default_of(parameter: ops.Parameter) -> Argument:
    """What a node means by leaving this argument out."""
    if "ScalarType" in parameter.kind and isinstance(parameter.default, str):
        return Special("dtype", parameter.default)
    return parameter.default


def _fits(argument: Argument, kind: str) -> bool:
    if type(argument) in _ACCEPTED.get(kind, ()):
        return True
    outer, _, inner = kind.removesuffix("]").partition("[")
    if outer == "Optional":
        return argument is None or _fits(argument, inner)
    if outer == "List":
        return isinstance(argument, tuple) and all(_fits(item, inner) for item in argument)
    if isinstance(argument, Special):
        return kind == "ScalarType" if argument.kind == "dtype" else kind in ("Tensor", "number", "float")
    return isinstance(argument, _ACCEPTED.get(kind, ()))


def check_call(node: Node) -> None:
    """Raise ValueError unless the operator can be stored, and the arguments and results fit its row."""
    if not ops.is_storable(node.op):
        raise ValueError(f"the operator {node.op!r} is unknown or not allowed")
    row = ops.describe(node.op)
    given = row.under_own_names(node.args)
    for name, argument in given.items():
        if name not in row.parameters:
            raise ValueError(f"{node.op} has no argument {name!r}")
        if not _fits(argument, kind := row.parameters[name].kind):
            raise ValueError(f"the argument {name!r} of {node.op} is not a valid {kind}")
    for name, parameter in row.parameters.items():
        if name not in given and parameter.required:
            raise ValueError(f"{node.op} lacks its argument {name!r}")
    if not row.results[0].startswith("List") and len(row.results) != len(node.results):
        raise ValueError(f"{node.op} has {len(row.results)} results, not {len(node.results)}")
    if any((value.shape is None) != (row.results == ("number",)) for value in node.values()):
        raise ValueError(f"a result of {node.op} is of the wrong kind")
