"""Every option of a build, each described once, as ``name: Annotated[its type in Python, Option(...)]``.

The keywords of ``build`` and ``build_stage``, the keys of a TOML recipe and its schema, the flags of
``trainexport build`` and the values in the manifest all follow from here: see docs/contributing/option.md.
The command line reads this module in order to print its help, so it imports no torch.
"""

import inspect
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, TypeVar, cast, get_args, get_type_hints

from msgspec import Meta

from trainexport.artifact.manifest import Recipe
from trainexport.errors import BuildError
from trainexport.method import Method

if TYPE_CHECKING:
    import torch

Function = TypeVar("Function", bound=Callable[..., object])
Storage = Literal["bfloat16", "int8", "int4"]


def _positive(name: str, value: object, convert: Callable[..., float], limit: float, noun: str) -> float:
    try:
        number = math.nan if isinstance(value, bool | str) else convert(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < limit:
        raise BuildError(f"Expected {name} to be a positive {noun}, and found {value!r}.")
    return number


def _budget(name: str, value: object) -> float:
    """Unlike other numbers, a budget may be infinite."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise BuildError(f"Expected {name} to be a positive number, and found {value!r}.")
    return value


def _precision(name: str, value: object) -> str | None:
    if value not in (False, True, "bfloat16", "bf16") and repr(value) != "torch.bfloat16":
        raise BuildError(f"Expected {name} to be 'bfloat16', and found {value!r}. float16 would need loss scaling.")
    return "bfloat16" if value else None


def _storage(name: str, value: object) -> str:
    text = str(value).removeprefix("torch.")
    if text not in get_args(Storage):
        raise BuildError(f"Expected {name} to be 'bfloat16', 'int8' or 'int4', and found {value!r}.")
    return text


@dataclass(frozen=True)
class ValueKind:
    """The values that an option takes, wherever it is given.

    Attributes:
        toml: The type of its key in a TOML recipe, as msgspec checks it. None if a recipe has no such key.
        flag: The type of its flag on the command line. None if there is no such flag.
        check: Takes the option's name and a value other than None. Returns the value in the one form that the builder
            reads, or raises BuildError. The default leaves the checking to the code that uses the value.
    """

    toml: Any = None
    flag: type | None = None
    check: Callable[[str, object], object] = lambda name, value: value


_AboveZero, _AtLeastOne = Annotated[float, Meta(gt=0)], Annotated[int, Meta(ge=1)]
_Table = dict[str, Any]
_Named = str | _Table  # a name, or a table of "name" and options
NUMBER = ValueKind(_AboveZero, float, lambda name, value: _positive(name, value, float, math.inf, "number"))
COUNT = ValueKind(_AtLeastOne, int, lambda name, value: _positive(name, value, operator.index, 2**31, "integer"))
SWITCH = ValueKind(bool, bool, lambda name, value: bool(value))
BUDGET = ValueKind(_AboveZero, float, _budget)
PYTHON_ONLY = ValueKind()


@dataclass(frozen=True)
class Option:
    """What there is to know about an option, beside its name and its type in Python.

    Attributes:
        kind: The values that it takes.
        help: What ``trainexport build --help`` says of its flag.
        default: Its value if it is left out, or given as None.
    """

    kind: ValueKind
    help: str = ""
    default: object = None


class _Loss(TypedDict, total=False):
    loss: Annotated[
        str | Callable[[Any, Any], Any] | None,
        Option(ValueKind(str, str), "cross_entropy, mse, l1 or bce_with_logits."),
    ]
    target: Annotated[Any, Option(PYTHON_ONLY)]


class _Update(TypedDict, total=False):
    optimizer: Annotated[Any, Option(ValueKind(_Named | list[_Table], str), "sgd, adam, adamw, rmsprop, muon, ...")]
    scheduler: Annotated[Any, Option(ValueKind(_Named, str), "step, cosine, one_cycle, warmup, ...")]
    total_steps: Annotated[int | None, Option(COUNT, "The schedule's length, in updates.")]
    clip_grad_norm: Annotated[float | None, Option(NUMBER, "Clip by global norm.")]
    clip_grad_value: Annotated[float | None, Option(NUMBER, "Clip each value.")]


class _Accumulation(TypedDict, total=False):
    accumulate: Annotated[int, Option(COUNT, "Batches for each update.", default=1)]


class _Numerics(TypedDict, total=False):
    autocast: Annotated[Any, Option(ValueKind(Literal["bfloat16"], str, _precision), "bfloat16.")]
    skip_nonfinite: Annotated[bool, Option(SWITCH, "Skip a batch whose gradients are not finite.", default=False)]


class _Step(TypedDict, total=False):
    outputs: Annotated[bool, Option(SWITCH, "Keep the model's outputs in each step's result.", default=False)]
    memory_budget_mb: Annotated[
        float | None, Option(BUDGET, "Recompute activations until a step on the example batch fits.")
    ]


class _Frozen(TypedDict, total=False):
    frozen: Annotated[
        str | None, Option(ValueKind(Storage, str, _storage), "Store frozen matrices as bfloat16, int8 or int4.")
    ]


class _SavedValues(TypedDict, total=False):
    recompute: Annotated[bool, Option(PYTHON_ONLY, default=False)]


class _Shapes(TypedDict, total=False):
    dynamic_shapes: Annotated[Any, Option(PYTHON_ONLY)]


class _Reference(TypedDict, total=False):
    reference: Annotated["torch.nn.Module | None", Option(PYTHON_ONLY)]


class _Evaluation(TypedDict, total=False):
    eval_source: Annotated[Any, Option(ValueKind(flag=Path), "The same model, exported in eval mode.")]


class _State(TypedDict, total=False):
    state: Annotated[dict[str, Any] | None, Option(PYTHON_ONLY)]


class _Methods(TypedDict, total=False):
    methods: Annotated[Mapping[str, Method] | None, Option(PYTHON_ONLY)]


class _Backends(TypedDict, total=False):
    onnx: Annotated[bool, Option(ValueKind(flag=bool), "Also write the graphs in ONNX.", default=False)]
    native: Annotated[bool, Option(ValueKind(flag=bool), "Also compile the step for this machine.", default=False)]


class BuildOptions(
    _Loss, _Update, _Accumulation, _Numerics, _Step, _Frozen, _Shapes, _Reference, _Evaluation, _Methods, _Backends
):
    """The options that ``build`` takes, in the order of its signature."""


class StepOptions(_State, _Methods, _Frozen, _Shapes, _Backends):
    """The options that ``build_step`` takes, in the order of its signature."""


class StageOptions(_Update, _Numerics, _SavedValues, _Shapes, _Reference):
    """The options that ``build_stage`` takes, in the order of its signature."""


class Options(BuildOptions, StepOptions, StageOptions):
    """All the options, as the builder reads them. Once they are ``checked``, every key is there."""


def described(group: type) -> dict[str, Option]:
    """A group's options by name, in order."""
    return {name: get_args(hint)[1] for name, hint in group.__annotations__.items()}


def checked(given: Mapping[str, object], taken: type, function: str) -> Options:
    """The options that were given to a ``function`` which takes the group ``taken``, and the defaults of all others."""
    if unknown := [name for name in given if name not in described(taken)]:
        raise TypeError(f"{function}() got an unexpected keyword argument {unknown[0]!r}")
    values = {
        name: option.default if given.get(name) is None else option.kind.check(name, given[name])
        for name, option in described(Options).items()
    }
    return cast(Options, values)


def is_recorded(name: str) -> bool:
    """Whether the manifest keeps an option's value. Of the loss, which may be a function, it keeps only a name."""
    return name in Recipe.__struct_fields__ and name != "loss"


def recorded(options: Options) -> dict[str, Any]:
    """The values that the manifest's ``Recipe`` keeps, by field."""
    return {name: value for name, value in options.items() if is_recorded(name)}


def show_keywords(function: Function, keywords: Mapping[str, tuple[object, object]]) -> Function:
    """Make ``inspect`` see these keywords, each with a type and a default, in place of a function's ``**`` argument."""
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
    for name, (hint, default) in keywords.items():
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint))
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    function.__annotations__ = {each.name: each.annotation for each in parameters}
    function.__annotations__["return"] = signature.return_annotation
    return function


def taking_options(group: type) -> Callable[[Function], Function]:
    """A decorator that spells out a group's options in the signature. Type checkers read ``Unpack[group]`` instead."""
    import torch

    hints = get_type_hints(group, localns={"torch": torch})
    keywords = {name: (hints[name], option.default) for name, option in described(group).items()}
    return lambda function: show_keywords(function, keywords)
