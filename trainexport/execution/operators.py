"""From an operator's name in a graph to its schema and function, and the check of a node against both."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from trainexport._torch import running
from trainexport.ir.graph import Argument, Node, Ref, Size, Special
from trainexport.ops import allowlist
from trainexport.ops.definitions import DEFINITIONS

_KERNELS: dict[str, Callable[..., Any]] = {}


def kernel(function: Callable[..., Any]) -> str:
    """Register a function that a lowering pass may call, and return its operator name. No stored graph can."""
    name = f"kernel.{function.__name__}"
    _KERNELS[name] = function
    return name


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    schema: running.Schema | None  # a kernel has none, and takes its arguments by name

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return {argument.name: argument for argument in self.schema.arguments} if self.schema else {}

    @functools.cached_property
    def is_factory(self) -> bool:
        """Whether it makes a tensor from numbers alone, and so must be told the device."""
        return "device" in self.arguments and "self" not in self.arguments

    @functools.cached_property
    def is_view(self) -> bool:
        """Whether its results may share memory with its first argument."""
        return self.schema is not None and any(result.alias_info is not None for result in self.schema.returns)

    def returns_sequence(self, node: Node) -> bool:
        if self.schema is None:
            return len(node.results) > 1
        return len(self.schema.returns) > 1 or str(self.schema.returns[0].real_type).startswith("List")

    def under_own_names(self, args: dict[str, Any]) -> dict[str, Any]:
        """A node's arguments as this torch calls them. Releases rename arguments, but never move them.

        A graph lists them in the schema's order, so an unknown name in the place of a missing one is that argument.
        """
        if self.schema is None or args.keys() <= self.arguments.keys():
            return args
        renamed = {}
        for stored, (own, declared) in zip(args, self.arguments.items(), strict=False):
            is_missing = own not in args and not declared.has_default_value()
            if is_missing and stored.isidentifier() and stored not in self.arguments:
                renamed[stored] = own
        return {renamed.get(name, name): value for name, value in args.items()}

    def split(self, args: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Named arguments as positional ones, as far as the schema allows, and the rest."""
        rest, positional = dict(self.under_own_names(args)), []
        for name, argument in self.arguments.items():
            if argument.kwarg_only or name not in rest:
                break
            positional.append(rest.pop(name))
        return positional, rest


def definition_schema(op: str) -> str:
    return op.partition(".")[2] + torch.library.infer_schema(DEFINITIONS[op], mutates_args=())


@functools.cache
def resolve(op: str) -> Operator:
    if op in _KERNELS:
        return Operator(_KERNELS[op], None)
    if op in DEFINITIONS:
        return Operator(DEFINITIONS[op], running.parse_schema(definition_schema(op)))
    _, name, overload = op.split(".")
    function = getattr(getattr(torch.ops.aten, name), overload)
    return Operator(function, running.schema_of(function))


@functools.cache
def is_allowed(op: str) -> bool:
    if op in DEFINITIONS:
        return True
    if not allowlist.is_listed(op):
        return False
    _, name, overload = op.split(".")
    if not hasattr(torch.ops.aten, name) or overload not in getattr(torch.ops.aten, name).overloads():
        return False
    schema = resolve(op).schema
    assert schema is not None
    gives_tensors = bool(schema.returns) and all("Tensor" in str(result.real_type) for result in schema.returns)
    return not schema.is_mutable and (gives_tensors or name == "_local_scalar_dense")


def _fits(value: Argument, kind: str) -> bool:
    if kind.startswith("Optional["):
        return value is None or _fits(value, kind[9:-1])
    if kind.startswith("List["):
        return isinstance(value, tuple) and all(_fits(item, kind[5:-1]) for item in value)
    if isinstance(value, Special):
        return kind == "ScalarType" if value.kind == "dtype" else kind in ("Tensor", "number", "float")
    number = (int, float, Size)
    accepted: dict[str, tuple[type, ...]] = {
        "Tensor": (Ref, *number), "number": number, "float": number, "int": (int, Size), "SymInt": (int, Size),
        "bool": (bool,), "str": (str,),
    }  # fmt: skip
    return isinstance(value, accepted.get(kind, ()))


def check_node(node: Node) -> None:
    """Raise ValueError unless the operator is allowed and the arguments and results fit its schema."""
    if not is_allowed(node.op):
        raise ValueError(f"the operator {node.op!r} is unknown or not allowed")
    operator = resolve(node.op)
    args = operator.under_own_names(node.args)
    for name, value in args.items():
        if name not in operator.arguments:
            raise ValueError(f"{node.op} has no argument {name!r}")
        if not _fits(value, kind := str(operator.arguments[name].real_type)):
            raise ValueError(f"the argument {name!r} of {node.op} is not a valid {kind}")
    for name, argument in operator.arguments.items():
        if name not in args and not argument.has_default_value():
            raise ValueError(f"{node.op} lacks its argument {name!r}")
    returns: Any = operator.schema.returns if operator.schema else ()
    if not str(returns[0].real_type).startswith("List") and len(returns) != len(node.results):
        raise ValueError(f"{node.op} has {len(returns)} results, not {len(node.results)}")
    if any((value.shape is None) != (node.op == "aten._local_scalar_dense.default") for value in node.values()):
        raise ValueError(f"a result of {node.op} is of the wrong kind")


def special_value(special: Special) -> Any:
    if special.kind == "dtype":
        return getattr(torch, special.text)
    return float(special.text) if special.kind == "float" else complex(special.text)


def dtype_name(dtype: torch.dtype) -> Any:
    return str(dtype).removeprefix("torch.")
