"""From an operator's row to the function that runs it in the installed torch."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from msgspec.structs import replace

from trainexport import ops
from trainexport._torch import running
from trainexport.ir.calls import default_of
from trainexport.ir.graph import Argument, DType, Node, Special
from trainexport.ops.definitions import DEFINITIONS

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])

PLACEMENT = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking", "requires_grad"})
"""The arguments that say where and how a tensor is held. No row or graph has them."""

_INT64 = 4  # as a default in a schema
_KERNELS: dict[str, Callable[..., object]] = {}


def implements(op: str) -> Callable[[F], F]:
    """Mark the function that runs a kernel, which ``ops.declare_kernel`` has declared."""

    def register(function: F) -> F:
        _KERNELS[op] = function
        return function

    return register


@dataclass(frozen=True)
class Callee:
    """An operator, ready to be called."""

    function: Callable[..., Any]
    row: ops.Operator
    installed: ops.Operator
    """The row as the installed torch would write it. A release may have other names and defaults, in the same order."""

    def returns_sequence(self, node: Node) -> bool:
        if not self.row.results:  # a kernel
            return len(node.results) > 1
        return len(self.row.results) > 1 or self.row.results[0].startswith("List")

    @functools.cached_property
    def _torch_names(self) -> dict[str, str]:
        """Each argument that the installed torch calls otherwise, with the name that it has there."""
        pairs = zip(self.row.parameters, self.installed.parameters, strict=False)
        return {own: theirs for own, theirs in pairs if own not in self.installed.parameters}

    def split(self, args: Mapping[str, T]) -> tuple[list[T], dict[str, T]]:
        """A node's arguments for a call of ``function``: as many as can go by position, and the rest by name."""
        rest = {self._torch_names.get(name, name): each for name, each in self.row.under_own_names(args).items()}
        positional = []
        for name, parameter in self.installed.parameters.items():
            if parameter.keyword_only or name not in rest:
                break
            positional.append(rest.pop(name))
        return positional, rest

    @functools.cached_property
    def other_defaults(self) -> dict[str, Argument]:
        """Each argument that the installed torch would not give the row's default, with torch's own."""
        found = {}
        for name, own in self.row.parameters.items():
            theirs = self.installed.parameters.get(self._torch_names.get(name, name), own)
            if not own.required and (theirs.required or theirs.default != own.default):
                found[name] = default_of(theirs)
        return found

    def as_stored(self, args: Mapping[str, Argument]) -> dict[str, Argument]:
        """The arguments of a call that the installed torch made, as a node holds them."""
        own_names = {theirs: own for own, theirs in self._torch_names.items()}
        given = {own_names.get(name, name): argument for name, argument in args.items()}
        return given | {name: default for name, default in self.other_defaults.items() if name not in given}


def installed_row(op: str, schema: running.Schema) -> ops.Operator:
    """As much of an operator's row as a schema of torch's says."""
    parameters = {}
    for declared in schema.arguments:
        kind, default = str(declared.real_type), declared.default_value
        if isinstance(default, list):
            default = tuple(default)
        elif "ScalarType" in kind and default == _INT64:
            default = "int64"
        if declared.name not in PLACEMENT:
            parameters[declared.name] = ops.Parameter(
                kind, not declared.has_default_value(), default, declared.kwarg_only
            )
    names = [declared.name for declared in schema.arguments]
    return ops.Operator(
        op,
        parameters,
        tuple(str(result.real_type) for result in schema.returns),
        view_of=names[0] if any(result.alias_info is not None for result in schema.returns) else None,
        factory="device" in names and "self" not in names,
    )


@functools.cache
def resolve(op: str) -> Callee:
    """A backend's passes may also call ATen operators that have no row. torch's schema stands in for it."""
    if function := _KERNELS.get(op) or DEFINITIONS.get(op):
        return Callee(function, ops.describe(op), ops.describe(op))
    namespace, name, overload = op.split(".")
    function = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    installed = installed_row(op, running.schema_of(function))
    return Callee(function, ops.describe(op) if ops.is_storable(op) else installed, installed)


def runnable_node(node: Node) -> Node:
    """A stored node, with its row's names, and with any default that the installed torch lacks written out.

    It must fit its row, as the reader ensures. Raises ValueError if the installed torch lacks its operator.
    """
    try:
        callee = resolve(node.op)
    except AttributeError as error:
        raise ValueError(f"the operator {node.op!r} is unknown to torch {torch.__version__}") from error
    given = callee.row.under_own_names(node.args)
    if given == node.args and not callee.other_defaults:
        return node
    defaults = {name: default_of(callee.row.parameters[name]) for name in callee.other_defaults if name not in given}
    return replace(node, args=given | defaults)


def special_value(special: Special) -> torch.dtype | float | complex:
    if special.kind == "dtype":
        return getattr(torch, special.text)
    return float(special.text) if special.kind == "float" else complex(special.text)


def dtype_name(dtype: torch.dtype) -> DType:
    return cast(DType, str(dtype).removeprefix("torch."))


@implements(ops.OWN_COPY)
def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
