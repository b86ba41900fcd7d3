"""The user's scheduler as a function of the update count: by its formula where that is known, or else by a table."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau, SequentialLR

from trainexport._torch.optim import milestones, parts_of, restart
from trainexport._torch.running import epoch_of
from trainexport.capture.optimizer_steps import is_stock
from trainexport.errors import BuildError, first_line
from trainexport.ops.definitions.optimizers.description import rates_of, set_rate
from trainexport.recipe.captured import takes_count
from trainexport.recipe.schedule_rules import RULES, Rates, one_cycle

DEFAULT_TABLE_STEPS = 100_000
_STEPS_COMPARED = 200
_RUN_OUT = (ArithmeticError, LookupError, TypeError, ValueError)  # how a schedule fails past its end

# (group, updates since the build as float64, lr, momentum) -> the rates for the next update
Advance = Callable[[int, Tensor, Tensor, Tensor], Rates]


@dataclass
class Schedule:
    """The user's scheduler, the same as a function on tensors, and what the manifest and the build say of it."""

    scheduler: LRScheduler
    advance: Advance
    description: str
    warning: str = ""


def detached(scheduler: LRScheduler) -> LRScheduler:
    """A copy that moves the rates of a copy of the optimizer's groups."""
    shell = copy.copy(scheduler.optimizer)
    shell.param_groups = [
        {name: value.clone() if isinstance(value, Tensor) else value for name, value in group.items()}
        for group in shell.param_groups
    ]
    return copy.deepcopy(scheduler, {id(scheduler.optimizer): shell})


def _rates(scheduler: LRScheduler) -> list[tuple[float, float]]:
    """Each group's learning rate and momentum, which is 0 if it has none."""
    return [(rates["lr"], rates.get("momentum", 0.0)) for rates in map(rates_of, scheduler.optimizer.param_groups)]


def _simulate(scheduler: LRScheduler, steps: int) -> Iterator[list[tuple[float, float]]]:
    """Each group's rates after each step, until the schedule itself runs out."""
    scheduler = detached(scheduler)
    for taken in range(steps):
        try:
            scheduler.step()
            yield _rates(scheduler)
        except _RUN_OUT as error:
            if not taken:
                raise BuildError(f"{type(scheduler).__name__}.step() failed: {first_line(error)}") from error
            return


def _single(scheduler: LRScheduler, first_epoch: int) -> Advance:
    """The formula of one of the schedulers in ``RULES``, whose epoch at the build is ``first_epoch``."""

    def advance(group: int, updates: Tensor, lr: Tensor, momentum: Tensor) -> Rates:
        epoch = updates + first_epoch
        if isinstance(scheduler, OneCycleLR) and scheduler.cycle_momentum:
            momentum = one_cycle(scheduler, group, epoch, "momentum")
        return RULES[type(scheduler)](scheduler, group, epoch, lr), momentum

    return advance


def _chained(parts: list[LRScheduler]) -> Advance:
    def advance(group: int, updates: Tensor, lr: Tensor, momentum: Tensor) -> Rates:
        for part in parts:
            lr, momentum = _single(part, part.last_epoch)(group, updates, lr, momentum)
        return lr, momentum

    return advance


def _sequential(scheduler: SequentialLR, parts: list[LRScheduler]) -> Advance:
    """Every part that is still to come is computed, and the update's number chooses among them."""
    starts = [0, *milestones(scheduler)]
    current = max(number for number, start in enumerate(starts) if start <= scheduler.last_epoch)
    later = []
    for part, start in list(zip(parts, starts, strict=True))[current + 1 :]:
        restarted = detached(part)
        restart(restarted)
        later.append((start - scheduler.last_epoch, _single(part, scheduler.last_epoch - start), _rates(restarted)))

    def advance(group: int, updates: Tensor, lr: Tensor, momentum: Tensor) -> Rates:
        next_lr, next_momentum = _single(parts[current], parts[current].last_epoch)(group, updates, lr, momentum)
        for start, part, first in later:
            own_lr, own_momentum = part(group, updates, lr, momentum)
            next_lr = torch.where(updates >= start, own_lr.masked_fill(updates == start, first[group][0]), next_lr)
            if own_momentum is not next_momentum:
                next_momentum = torch.where(updates >= start, own_momentum, next_momentum)
        return next_lr, next_momentum

    return advance


def _formula(scheduler: LRScheduler) -> Advance | None:
    """None unless the scheduler is made of known ones, and the formula follows it over its first steps."""
    parts = parts_of(scheduler)
    if not all(type(part) in RULES for part in parts):
        return None
    advance = _sequential(scheduler, parts) if type(scheduler) is SequentialLR else _chained(parts)
    rates = [tuple(torch.tensor(pair, dtype=torch.float64)) for pair in _rates(scheduler)]
    for updates, expected in enumerate(_simulate(scheduler, _STEPS_COMPARED), 1):
        rates = [advance(group, torch.tensor(updates, dtype=torch.float64), *pair) for group, pair in enumerate(rates)]
        pairs = zip(chain.from_iterable(rates), chain.from_iterable(expected), strict=True)
        if not all(math.isclose(float(found), wanted, rel_tol=1e-6, abs_tol=1e-14) for found, wanted in pairs):
            return None
    return advance


def _declared_length(scheduler: LRScheduler) -> int:
    """Hugging Face's schedules carry their length in a partial function's keywords."""
    functions = [function for part in parts_of(scheduler) for function in getattr(part, "lr_lambdas", ())]
    return max((getattr(f, "keywords", {}).get("num_training_steps") or 0 for f in functions), default=0)


def _table(scheduler: LRScheduler, total_steps: int | None) -> tuple[Advance, int, bool]:
    """The lookup, the updates that it covers, and whether the schedule was still changing at its end."""
    horizon = total_steps or max(DEFAULT_TABLE_STEPS, _declared_length(scheduler) + 1)
    steps = horizon if total_steps is None else max(1, horizon - epoch_of(scheduler))
    rows = torch.tensor([_rates(scheduler), *_simulate(scheduler, steps)], dtype=torch.float64)
    # The axes are the update, the group, and lr or momentum. Rows after the last change are not stored.
    changes = (rows[1:] != rows[:-1]).flatten(1).any(1).nonzero()
    length = int(changes[-1]) + 2 if len(changes) else 1
    columns = [[rows[:length, group, n].clone() for n in range(2)] for group in range(rows.shape[1])]
    cycles = [bool((momenta != momenta[0]).any()) for _, momenta in columns]

    def advance(group: int, updates: Tensor, lr: Tensor, momentum: Tensor) -> Rates:
        row = updates.clamp(0, length - 1).to(torch.int64).reshape(1)
        lr, looked_up = (column.index_select(0, row).reshape(()) for column in columns[group])
        return lr, looked_up if cycles[group] else momentum

    ends_as_declared = length <= _declared_length(scheduler) + 2
    return advance, len(rows) - 1, length > steps // 2 and not ends_as_declared


def require_steppable(scheduler: object) -> None:
    name = type(scheduler).__name__
    if isinstance(scheduler, ReduceLROnPlateau):
        raise BuildError(
            f"{name} needs a validation metric, which the step never sees. Give it to a method instead: "
            'methods={"end_epoch": trainexport.Method(scheduler.step, args=(torch.tensor(1.0),))}.'
        )
    if isinstance(scheduler, type) or not callable(getattr(scheduler, "step", None)):
        raise BuildError(f"Expected the scheduler to be an object with a step() or a name, and found a {name}.")


def has_schedule(scheduler: object) -> bool:
    """Whether a formula or a table can stand for it: it is one of torch's kind, which moves only rates and momenta."""
    if not isinstance(scheduler, LRScheduler) or takes_count(scheduler) or not is_stock(scheduler.optimizer):
        return False

    def other_options(each: LRScheduler) -> str:
        groups = [{name: group[name] for name in each.optimizer.defaults} for group in each.optimizer.param_groups]
        for group in groups:
            set_rate(group, "lr", 0.0)
            set_rate(group, "momentum", 0.0)
        return repr(groups)

    copied = detached(scheduler)
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(*_RUN_OUT):
        for _ in range(_STEPS_COMPARED):
            copied.step()
            if other_options(copied) != other_options(scheduler):
                return False
    return True


def read_schedule(scheduler: LRScheduler, total_steps: int | None) -> Schedule:
    """The schedule from where the scheduler stands now. The scheduler itself is not moved."""
    name = type(scheduler).__name__
    parts = [type(part).__name__ for part in parts_of(scheduler)]
    name = name if parts == [name] else f"{name}({', '.join(parts)})"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the copies step without their optimizer
        if formula := _formula(scheduler):
            return Schedule(scheduler, formula, name)
        advance, steps, unfinished = _table(scheduler, total_steps)
    schedule = Schedule(scheduler, advance, f"{name}, tabulated for {steps} updates")
    if unfinished and total_steps is None:
        schedule.warning = (
            f"{name} is stored as a table of its next {steps} updates, and the rate stays at its last value after "
            "that. Pass total_steps to set the table's length."
        )
    return schedule
