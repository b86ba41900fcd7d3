"""Optimizers and schedulers that are given by name and options, made into torch's own objects."""

import fnmatch
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor, optim
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from trainexport.errors import BuildError, first_line, some, suggest
from trainexport.ops.definitions.optimizers import STOCK_CLASSES

T = TypeVar("T")
Spec = str | Mapping[str, object]  # a name, or a "name" with options


def _warmup(optimizer: optim.Optimizer, warmup_steps: int, total_steps: int, decay: str = "linear") -> LRScheduler:
    """From zero up to the optimizer's rate, and then down to zero by a line or a cosine, or constant."""
    shapes = {"linear": lambda t: 1 - t, "cosine": lambda t: (1 + math.cos(math.pi * t)) / 2, "constant": lambda t: 1.0}
    if decay not in shapes:
        raise ValueError(f"decay must be one of {some(shapes)}")

    def factor(step: int) -> float:
        if step < warmup_steps:
            return step / warmup_steps
        return shapes[decay](min(1.0, (step - warmup_steps) / max(1, total_steps - warmup_steps)))

    return lr_scheduler.LambdaLR(optimizer, factor)


OPTIMIZERS = {name.lower(): stock for name, stock in STOCK_CLASSES.items()}
SCHEDULERS: dict[str, Callable[..., LRScheduler]] = {
    "step": lr_scheduler.StepLR,
    "multi_step": lr_scheduler.MultiStepLR,
    "exponential": lr_scheduler.ExponentialLR,
    "linear": lr_scheduler.LinearLR,
    "constant": lr_scheduler.ConstantLR,
    "polynomial": lr_scheduler.PolynomialLR,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "cosine_restarts": lr_scheduler.CosineAnnealingWarmRestarts,
    "one_cycle": lr_scheduler.OneCycleLR,
    "sequential": lr_scheduler.SequentialLR,
    "warmup": _warmup,
}
_LENGTH_OPTIONS = ("total_steps", "T_max")


def _split(spec: Spec, what: str, table: Mapping[str, object]) -> tuple[str, dict[str, Any]]:
    """The name as the table has it, and the options."""
    options = {"name": spec} if isinstance(spec, str) else dict(spec)
    given = options.pop("name", None)
    name = str(given).lower().replace("-", "_")
    if name not in table:
        raise BuildError(
            f"Expected the {what} to be one of {', '.join(table)}, and found {given!r}.{suggest(name, table)}"
        )
    return name, options


def _known(options: Mapping[str, object], make: Callable[..., object], name: str) -> dict[str, object]:
    """The options as ``make`` takes them, once it has proved to have them all. TOML has lists where it wants pairs."""
    accepted = dict(list(inspect.signature(make).parameters.items())[1:])
    for option in options:
        if option not in accepted:
            raise BuildError(
                f"{name} has no option {option!r}.{suggest(option, accepted)} It has {', '.join(accepted)}."
            )
    pairs = [option for option, each in accepted.items() if isinstance(each.default, tuple)]
    return {
        option: tuple(value) if option in pairs and isinstance(value, list) else value
        for option, value in options.items()
    }


def _make(make: Callable[..., T], name: str, first: object, options: Mapping[str, object]) -> T:
    try:
        return make(first, **_known(options, make, name))
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise BuildError(f"Cannot make {name} with these options: {first_line(error)}") from error


def _take(
    patterns: str | Sequence[str], left: dict[str, Tensor], names: Mapping[str, Sequence[str]]
) -> dict[str, Tensor]:
    """Remove and return the parameters that have a name that matches."""
    taken: dict[str, Tensor] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        keys = [key for key in names if any(fnmatch.fnmatchcase(name, pattern) for name in names[key])]
        if not keys:
            raise BuildError(f"The pattern {pattern!r} matches no trainable parameter. There are {some(names, 8)}.")
        taken |= {key: left.pop(key) for key in keys if key in left}
    return taken


def make_optimizer(spec: Spec, left: dict[str, Tensor], names: Mapping[str, Sequence[str]]) -> optim.Optimizer:
    """An optimizer over the parameters in ``left`` that it asks for (all by default), which it removes from there."""
    name, options = _split(spec, "optimizer", OPTIMIZERS)
    own = _take(options.pop("parameters", "*"), left, names)
    groups = []
    for group in map(dict, options.pop("groups", ())):
        if "parameters" not in group:
            raise BuildError("Each of an optimizer's groups needs `parameters`: patterns such as '*.bias'.")
        chosen = list(_take(group.pop("parameters"), own, names).values())
        groups.append({"params": chosen, **_known(group, OPTIMIZERS[name], name)})
    if own:
        groups.insert(0, {"params": list(own.values())})
    return _make(OPTIMIZERS[name], name, groups, options)


def make_scheduler(spec: Spec, optimizer: optim.Optimizer, total_steps: int | None) -> LRScheduler:
    """``total_steps`` is its length, unless its options give one."""
    name, options = _split(spec, "scheduler", SCHEDULERS)
    accepted = inspect.signature(SCHEDULERS[name]).parameters
    if total_steps is not None:
        options = {option: total_steps for option in _LENGTH_OPTIONS if option in accepted} | options
    if name == "one_cycle":
        options.setdefault("max_lr", [group["lr"] for group in optimizer.param_groups])
    if name == "sequential":
        options["schedulers"] = [make_scheduler(each, optimizer, total_steps) for each in options.get("schedulers", ())]
    return _make(SCHEDULERS[name], f"the scheduler {name}", optimizer, options)
