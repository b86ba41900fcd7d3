"""Every option of a build, each described once, as ``name: Annotated[its type in Python, Option(...)]``.

The keywords and docstrings of ``build`` and ``build_stage``, the keys of a TOML recipe and its schema, the flags of
``trainexport build`` and the manifest's recipe all follow from here: see docs/contributing/option.md.
The command line reads this module in order to print its help, so it imports no torch.
"""

import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, TypeVar, cast, get_args

from msgspec import Meta

from trainexport.errors import BuildError

if TYPE_CHECKING:
    from os import PathLike

    import torch
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

_Function = TypeVar("_Function", bound=Callable[..., object])
ByName = str | Mapping[str, object]  # a name, or a mapping of "name" and options


def _positive(name: str, value: Any, convert: Callable[..., float], limit: float, noun: str) -> float:
    try:
        number = math.nan if isinstance(value, bool | str) else convert(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < limit:
        raise BuildError(f"Expected {name} to be a positive {noun}, and found {value!r}.")
    return number


def _megabytes(name: str, value: object) -> float:
    """Unlike other numbers, a budget may be infinite."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise BuildError(f"Expected {name} to be a positive number, and found {value!r}.")
    return value


def _precision(name: str, value: object) -> str | None:
    if value not in (False, True, "bfloat16", "bf16") and repr(value) != "torch.bfloat16":
        raise BuildError(f"Expected {name} to be 'bfloat16', and found {value!r}. float16 would need loss scaling.")
    return "bfloat16" if value else None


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


_AboveZero = Annotated[float, Meta(gt=0)]
_Table = dict[str, Any]
NUMBER = ValueKind(_AboveZero, float, lambda name, value: _positive(name, value, float, math.inf, "number"))
COUNT = ValueKind(
    Annotated[int, Meta(ge=1)], int, lambda name, value: _positive(name, value, operator.index, 2**31, "integer")
)
SWITCH = ValueKind(bool, bool, lambda name, value: bool(value))
PYTHON_ONLY = ValueKind()


@dataclass(frozen=True)
class Option:
    """What there is to know about an option, beside its name and its type in Python.

    Attributes:
        help: What it does. The command line's help and the docstrings both show this.
        kind: The values that it takes.
        default: Its value if it is left out, or given as None.
        recorded: Whether the manifest's ``Recipe`` keeps it, in the field of the same name.
        details: What the docstrings add to ``help``, such as the objects that only Python can pass.
    """

    help: str
    kind: ValueKind = PYTHON_ONLY
    default: object = None
    recorded: bool = False
    details: str = ""


class _Loss(TypedDict, total=False):
    loss: Annotated[
        "str | Callable[..., torch.Tensor] | None",
        Option(
            "cross_entropy, mse, l1 or bce_with_logits. Leave it out if the model returns its loss.",
            ValueKind(toml=str, flag=str),
            details="It may also be a ``callable(output, target)``.",
        ),
    ]
    target: Annotated[object, Option("An example target for ``loss``. A named loss can do without.")]


class _Update(TypedDict, total=False):
    optimizer: Annotated[
        "Optimizer | ByName | Sequence[Optimizer | ByName] | None",
        Option(
            "The optimizer's name: sgd, adam, adamw, rmsprop, muon, ...",
            ValueKind(toml=str | _Table | list[_Table], flag=str),
            details="It may also be a ``torch.optim`` object, a mapping of ``name`` and options, or a list of those.",
        ),
    ]
    scheduler: Annotated[
        "LRScheduler | ByName | Sequence[LRScheduler | ByName] | None",
        Option(
            "The name of a scheduler, which steps once for each update: step, cosine, one_cycle, warmup, ...",
            ValueKind(toml=str | _Table, flag=str),
            details="It may also be a ``torch.optim.lr_scheduler`` object, or a mapping of ``name`` and options.",
        ),
    ]
    total_steps: Annotated[
        int | None,
        Option(
            "The schedule's length, in updates.",
            COUNT,
            recorded=True,
            details="A schedule that has no formula, such as a ``LambdaLR``, is stored as a table of this length.",
        ),
    ]
    clip_grad_norm: Annotated[float | None, Option("Clip the gradients to this global norm.", NUMBER, recorded=True)]
    clip_grad_value: Annotated[
        float | None, Option("Clip each gradient value to this size, before clipping by norm.", NUMBER, recorded=True)
    ]


class _Accumulation(TypedDict, total=False):
    accumulate: Annotated[
        int, Option("The number of batches whose mean gradient makes one update.", COUNT, default=1, recorded=True)
    ]


class _Numerics(TypedDict, total=False):
    autocast: Annotated[
        "str | bool | torch.dtype | None",
        Option(
            "With bfloat16, the model and the loss run under autocast. The weights keep their type.",
            ValueKind(Literal["bfloat16"], str, _precision),
            recorded=True,
        ),
    ]
    skip_nonfinite: Annotated[
        bool, Option("Skip a batch whose gradients are not finite.", SWITCH, default=False, recorded=True)
    ]


class _Step(TypedDict, total=False):
    outputs: Annotated[bool, Option("Keep the model's outputs in each step's result.", SWITCH, default=False)]
    memory_budget_mb: Annotated[
        float | None,
        Option(
            "Recompute activations until a step on the example batch fits into this many megabytes.",
            ValueKind(_AboveZero, float, _megabytes),
            details="The budget counts what the step takes above the resting state, on the fx backend.",
        ),
    ]


class _SavedValues(TypedDict, total=False):
    recompute: Annotated[
        bool, Option("Have ``forward`` save as few bytes as it can without repeating a matrix product.", default=False)
    ]


class _Tracing(TypedDict, total=False):
    dynamic_shapes: Annotated[
        Mapping[str, object] | Sequence[object] | None,
        Option("The axes whose size may change, as in ``torch.export``. By default, each input's first axis may."),
    ]
    reference: Annotated[
        "torch.nn.Module | None",
        Option("With a program as the source: the original model, to check against and to take eval mode from."),
    ]


class _Evaluation(TypedDict, total=False):
    eval_source: Annotated[
        "torch.nn.Module | torch.export.ExportedProgram | str | PathLike[str] | None",
        Option("With a program as the source: the same model, exported in eval mode.", ValueKind(flag=Path)),
    ]


class _Backends(TypedDict, total=False):
    onnx: Annotated[bool, Option("Also write the graphs in ONNX.", ValueKind(flag=bool), default=False)]
    native: Annotated[
        bool,
        Option("Also compile the step for this machine, with its C++ compiler.", ValueKind(flag=bool), default=False),
    ]


class BuildOptions(_Loss, _Update, _Accumulation, _Numerics, _Step, _Tracing, _Evaluation, _Backends):
    """The options that ``build`` takes, in the order of its signature."""


class StageOptions(_Update, _Numerics, _SavedValues, _Tracing):
    """The options that ``build_stage`` takes, in the order of its signature."""


class Options(BuildOptions, StageOptions):
    """All the options, as the builder reads them. Once they are ``checked``, every key is there."""


def described(group: type) -> dict[str, Option]:
    """A group's options by name, in order."""
    return {name: get_args(hint)[1] for name, hint in group.__annotations__.items()}


def checked(given: Mapping[str, object], taken: type, function: str) -> Options:
    """The options that were given to a ``function`` which takes the group ``taken``, and the defaults of all others."""
    for name in given:
        if name not in described(taken):
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
    values = {
        name: option.default if given.get(name) is None else option.kind.check(name, given[name])
        for name, option in described(Options).items()
    }
    return cast(Options, values)


def recorded(options: Options) -> dict[str, Any]:
    """The values that the manifest keeps."""
    return {name: value for name, value in options.items() if described(Options)[name].recorded}


def spelling_out(group: type) -> Callable[[_Function], _Function]:
    """A decorator that shows each of a group's options in place of ``**options``, in the signature and the docstring.

    It does not wrap the function. Type checkers do not need it: they read ``**options: Unpack[group]``.
    """

    def decorate(function: _Function) -> _Function:
        signature, entries = inspect.signature(function), []
        parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        for name, hint in group.__annotations__.items():
            declared, option = get_args(hint)
            shown = getattr(declared, "__forward_arg__", declared)  # the text of a type that is in quotes
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=shown)
            )
            entries.append(f"{name}: {option.help} {option.details}".rstrip())
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        placeholder = f"**options: See ``{group.__name__}``."
        function.__doc__ = (inspect.getdoc(function) or "").replace(placeholder, "\n    ".join(entries))
        return function

    return decorate
