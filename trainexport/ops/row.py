"""One row of the operator table: what it holds, and how its text is read."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeVar, cast, get_args

T = TypeVar("T")
Cost = Literal["free", "elements", "lookup", "product", "convolution", "attention", "recurrent", "grouped", "heavy"]
Default = None | bool | int | float | str | tuple[int, ...]


@dataclass(frozen=True)
class Parameter:
    """An argument as its operator declares it."""

    kind: str
    """Tensor, number, int, float, bool, str or ScalarType, or a ``List[...]`` or ``Optional[...]`` of these."""
    required: bool = True
    default: Default = None
    """A list is a tuple here, and a dtype is its name."""
    keyword_only: bool = False


@dataclass(frozen=True)
class Operator:
    """All that is known of an operator without torch. The head of ``table.txt`` explains each trait."""

    op: str
    """Its name in a node, such as ``aten.add.Tensor``."""
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    """In order. A kernel declares none, and takes its arguments by name."""
    results: tuple[str, ...] = ()
    """The kind of each result. A kernel declares none."""
    since: int = 0
    """The first format version that can hold it, or 0 if none can."""
    cost: Cost = "elements"
    view_of: str | None = None
    whole: bool = False
    may_copy: bool = False
    overlapping: bool = False
    in_place: bool = False
    fresh: bool = False
    dense: bool = False
    dense_if_fractional: bool = False
    factory: bool = False
    sized_by_data: bool = False
    optimizer: bool = False
    opaque: bool = False
    indices: Mapping[str, str] = field(default_factory=dict)
    """Each argument that holds indices, with the name of the rule that guards it."""
    guards: tuple[str, ...] = ()
    """The names of the rules that guard its other arguments."""

    @property
    def name(self) -> str:
        """The name that all its overloads share, such as ``add``."""
        return self.op.split(".")[1] if "." in self.op else self.op

    @property
    def in_place_op(self) -> str:
        """The ATen overload that writes the same result over the argument ``self``."""
        assert self.in_place, self.op
        return self.op.replace(f".{self.name}.", f".{self.name}_.")

    def bind(self, args: Mapping[str, T]) -> dict[str, T | Default]:
        """Every argument of a node, in order and under this row's names, with defaults for those that are left out."""
        given = self.under_own_names(args)
        return {name: given.get(name, parameter.default) for name, parameter in self.parameters.items()}

    def under_own_names(self, args: Mapping[str, T]) -> dict[str, T]:
        """A node's arguments, as this row calls them. Releases of torch rename arguments, but never move them.

        An older trainexport stored the names of its own torch. It listed them in order, so an unknown name in the
        place of a missing one is that argument.
        """
        renamed = {}
        for stored, (own, parameter) in zip(args, self.parameters.items(), strict=False):
            if own not in args and parameter.required and stored.isidentifier() and stored not in self.parameters:
                renamed[stored] = own
        return {renamed.get(name, name): value for name, value in args.items()}


_FLAGS = {name for name, kind in Operator.__annotations__.items() if kind is bool}


def _parameters(declared: ast.arguments) -> dict[str, Parameter]:
    defaults = [None] * (len(declared.args) - len(declared.defaults)) + declared.defaults + declared.kw_defaults
    found = {}
    for argument, default in zip(declared.args + declared.kwonlyargs, defaults, strict=True):
        if argument.annotation is None:
            raise ValueError(f"the argument {argument.arg!r} has no kind")
        found[argument.arg] = Parameter(
            ast.unparse(argument.annotation),
            required=default is None,
            default=None if default is None else ast.literal_eval(default),
            keyword_only=argument in declared.kwonlyargs,
        )
    return found


def parse_row(line: str) -> Operator:
    """Read ``SINCE COST OP(ARGUMENTS) -> RESULTS | TRAITS``. Raise ValueError if the row cannot be right."""
    head, _, traits = line.partition("|")
    since, cost, signature = head.split(maxsplit=2)
    op, _, rest = signature.partition("(")
    arguments, _, results = rest.rpartition(") -> ")
    function = cast(ast.FunctionDef, ast.parse(f"def operator({arguments}): ...", op).body[0])
    parameters = _parameters(function.args)
    flags, view_of, indices, guards = {}, None, {}, []
    for trait in traits.split():
        match re.split("[=:]", trait):
            case [flag] if flag in _FLAGS:
                flags[flag] = True
            case ["view_of", argument] if argument in parameters:
                view_of = argument
            case ["index", argument, rule] if argument in parameters:
                indices[argument] = rule
            case ["guard", rule]:
                guards.append(rule)
            case _:
                raise ValueError(f"{op} cannot have the trait {trait!r}")
    if cost not in get_args(Cost):
        raise ValueError(f"the cost of {op} is none of {', '.join(get_args(Cost))}")
    kinds = tuple(results.strip().split(", "))
    return Operator(
        op, parameters, kinds, int(since), cast(Cost, cost), view_of, indices=indices, guards=tuple(guards), **flags
    )
