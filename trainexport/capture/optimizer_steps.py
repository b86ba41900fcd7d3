"""An optimizer's ``step`` while it is traced. A stock one's is a node for each parameter. Any other is its own."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainexport._torch import optim
from trainexport.capture.layers import LayerTracker
from trainexport.capture.numbers.number import Number, scalar
from trainexport.execution.custom_ops import ops
from trainexport.ops.definitions.optimizers import BY_CLASS_NAME, stock_class
from trainexport.ops.definitions.optimizers.description import GroupOptions, OptimizerDescription

_RATES = ("params", "lr", "momentum", "betas", "initial_lr")


def is_stock(optimizer: object) -> bool:
    """Whether its update is one that an operator of ours makes."""
    stock = stock_class(optimizer)
    return stock is not None and isinstance(optimizer, Optimizer) and not optim.changes_step(optimizer, stock)


def _fits_one_node(optimizer: Optimizer) -> bool:
    """The operators take only the rate and the momentum as tensors, and only real parameters."""
    for group in optimizer.param_groups:
        fixed = [value for name, value in group.items() if name in optimizer.defaults and name not in _RATES]
        if any(type(each) is Number or isinstance(each, Tensor) for each in (*fixed, *group.get("betas", ())[1:])):
            return False
        if group.get("differentiable") or any(parameter.is_complex() for parameter in group["params"]):
            return False
    return True


def _as_rate(value: Any) -> Tensor | None:
    found = value.reshape(()) if isinstance(value, Tensor) else scalar(value)
    return None if found is None else found.double()


def _update(description: OptimizerDescription, group: GroupOptions, parameter: Tensor, state: dict[str, Any]) -> None:
    """It keeps the state as torch does, which makes each tensor at the parameter's first step."""
    first = description.first_slots(group, parameter.detach())
    if description.counts_steps:
        step = state.setdefault("step", torch.zeros(())).add_(1).reshape(()).long()
    else:
        step = torch.full((), 2 if any(state.get(name) is not None for name in first) else 1)
    slots = {name: start.clone() if state.get(name) is None else state[name] for name, start in first.items()}
    momentum = group["betas"][0] if "betas" in group else group.get("momentum")
    given = {"param": parameter, "grad": parameter.grad, "step": step}
    given |= {"lr": _as_rate(group["lr"]), "momentum": _as_rate(momentum)}
    results = getattr(ops, description.update.__name__)(*description.arguments(group, parameter, given | slots))
    for old, new in zip((parameter, *slots.values()), results, strict=True):
        old.copy_(new)
    state |= slots


def _stock_step(optimizer: Optimizer, layers: LayerTracker, closure: Callable[[], object] | None = None) -> object:
    with torch.enable_grad(), layers.in_phase("forward"):
        loss = closure() if closure else None
    description = BY_CLASS_NAME[stock_class(optimizer).__name__]  # type: ignore[union-attr]
    with torch.no_grad():
        for group in optimizer.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                state = optimizer.state.get(parameter, {})
                _update(description, group, parameter, state)
                if state:
                    optimizer.state[parameter] = state
    return loss


def _stand_in(optimizer: Optimizer, layers: LayerTracker) -> Callable[..., object]:
    usual, stock = optimizer.step, is_stock(optimizer)

    @functools.wraps(usual)  # a scheduler looks for its own mark on it
    def step(*args: Any, **kwargs: Any) -> object:
        optim.mark_as_stepped(optimizer)
        with layers.in_phase("update"):
            if stock and _fits_one_node(optimizer):
                return _stock_step(optimizer, layers, *args, **kwargs)
            return usual(*args, **kwargs)

    return step


@contextlib.contextmanager
def standing_in_for_steps(optimizers: Iterable[Optimizer], layers: LayerTracker) -> Iterator[None]:
    """A context in which these optimizers have the stand-in."""
    with contextlib.ExitStack() as stack:
        for optimizer in optimizers:
            stack.callback(_restore_step, optimizer, vars(optimizer).get("step"))
            vars(optimizer)["step"] = _stand_in(optimizer, layers)
        yield


def _restore_step(optimizer: Optimizer, own: object) -> None:
    vars(optimizer).pop("step")
    if own is not None:
        vars(optimizer)["step"] = own
