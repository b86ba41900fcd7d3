"""The private parts of ``torch.optim``'s optimizers and schedulers."""

import inspect
from collections.abc import Iterator, Sequence

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, LRScheduler, OneCycleLR, SequentialLR

# What torch notes in an optimizer or a scheduler only in order to warn, or to profile.
BOOKKEEPING = frozenset({"_opt_called", "_zero_grad_profile_name", "_warned_capturable_if_run_uncaptured"})
unscale_gradients = torch._amp_foreach_non_finite_check_and_unscale_
update_loss_scale = torch._amp_update_scale_


def _method(owner: object, name: str) -> object:
    """Without the wrappers that torch puts round ``step``, to profile it and for a scheduler to count its calls."""
    return inspect.unwrap(getattr(owner, name)) if hasattr(owner, name) else None


def changes_step(optimizer: Optimizer, stock: type[Optimizer]) -> bool:
    """Whether its step is not that of the class ``stock``: it is overridden or replaced, or it has hooks."""
    replaced = vars(optimizer).get("step") is not None and _method(optimizer, "step") is not _method(stock, "step")
    overridden = any(_method(type(optimizer), name) is not _method(stock, name) for name in ("step", "_init_group"))
    return replaced or overridden or bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keep a scheduler from warning that it steps before its optimizer."""
    vars(optimizer)["_opt_called"] = True


def parts_of(scheduler: LRScheduler) -> list[LRScheduler]:
    """The schedulers that torch's own two combinations are made of. Any other is its own only part."""
    return list(vars(scheduler)["_schedulers"]) if type(scheduler) in (SequentialLR, ChainedScheduler) else [scheduler]


def milestones(scheduler: SequentialLR) -> Sequence[int]:
    return scheduler._milestones


def restart(scheduler: LRScheduler) -> None:
    """What ``SequentialLR`` does to a scheduler whose turn has come."""
    scheduler._update_lr(0)


def phases(scheduler: OneCycleLR, group: int, quantity: str) -> Iterator[tuple[float, float, float]]:
    """The epoch at which each phase ends, and a group's "lr" or "momentum" at its start and at its end."""
    options = scheduler.optimizer.param_groups[group]
    for phase in vars(scheduler)["_schedule_phases"]:
        yield phase["end_step"], float(options[phase[f"start_{quantity}"]]), float(options[phase[f"end_{quantity}"]])


def anneals_by_cosine(scheduler: OneCycleLR) -> bool:
    return scheduler._anneal_func_type == "cos"
