"""What the rest of trainexport knows about an optimizer."""

import inspect
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

GroupOptions = Mapping[str, Any]  # one of torch's ``param_groups``, whose values differ in type by option

_NOT_SLOTS = ("param", "grad", "step", "lr", "momentum")
_TENSOR_TYPES = (Tensor, Tensor | None)


@dataclass(frozen=True)
class OptimizerDescription:
    """One update rule, with its state and its ties to ``torch.optim``.

    A slot is a tensor that the optimizer keeps for each parameter, under its name in ``torch.optim``. ``start`` and
    ``derive`` take a group's options and a parameter. They refuse what the update cannot do, by raising BuildError.

    Attributes:
        update: One parameter's update as a pure function, which is the operator's definition. It takes ``param``,
            ``grad``, the slots, and those that it needs of these scalar tensors: ``step`` (int64, 1 for the first
            update), ``lr`` and ``momentum`` (float64). Then come its options, as Python values. Most have
            ``weight_decay``, the multiple of the parameter that is added to the gradient, and ``maximize``, which
            turns the gradient round. It returns the new parameter, and then each slot that it was given, in order.
        classes: The names in ``torch.optim`` of the classes that make this update.
        start: Slots as they are before the first update. Of those that it leaves out, a ``Tensor`` starts as zeros
            like the parameter, and a ``Tensor | None`` is not kept.
        derive: The options of ``update`` that are not simply the group's options of the same name. A group's
            ``betas`` need no entry: they are always ``momentum`` and ``beta2``.
        switches: The group's options that choose between different rules or different slots. State goes back only
            into an optimizer that agrees on them.
        counts_steps: Whether torch keeps a "step" in its state for each parameter.
        is_elementwise: Whether each element of the results depends on that element of the operands alone, so that
            parameters may be joined and updated as one.
    """

    update: Callable[..., list[Tensor]]
    classes: tuple[str, ...]
    start: Callable[[GroupOptions, Tensor], dict[str, Tensor]] | None = None
    derive: Callable[[GroupOptions, Tensor], dict[str, float]] | None = None
    switches: tuple[str, ...] = ()
    counts_steps: bool = True
    is_elementwise: bool = False

    @cached_property
    def _types(self) -> dict[str, type]:
        return {name: each.annotation for name, each in inspect.signature(self.update).parameters.items()}

    @cached_property
    def slots(self) -> tuple[str, ...]:
        """Every slot that it may keep, in the order of the arguments."""
        return tuple(name for name, kind in self._types.items() if kind in _TENSOR_TYPES and name not in _NOT_SLOTS)

    def first_slots(self, options: GroupOptions, param: Tensor) -> dict[str, Tensor]:
        """The slots that it keeps for this parameter, as they are before the first update."""
        given = self.start(options, param) if self.start else {}
        kept = [slot for slot in self.slots if slot in given or self._types[slot] is Tensor]
        return dict.fromkeys(kept, zeros_like(param)) | given

    def arguments(self, options: GroupOptions, param: Tensor, tensors: Mapping[str, Tensor | None]) -> list[object]:
        """The update's arguments in order, given those that are tensors. Each option is made its declared type."""
        values = {**options, **(self.derive(options, param) if self.derive else {})}
        if "betas" in options:
            values["beta2"] = options["betas"][1]
        return [tensors.get(n) if kind in _TENSOR_TYPES else kind(values[n]) for n, kind in self._types.items()]


def zeros_like(param: Tensor) -> Tensor:
    """A view of a single zero, which takes no memory."""
    return torch.zeros((), dtype=param.dtype).expand(param.shape)


def rates_of(options: GroupOptions) -> dict[str, float]:
    """The options that a schedule moves: "lr", and "momentum" if there is one. Adam's first beta counts as that."""
    momentum = options["betas"][0] if "betas" in options else options.get("momentum")
    return {"lr": float(options["lr"])} | ({} if momentum is None else {"momentum": float(momentum)})


def set_rate(options: MutableMapping[str, Any], name: str, value: float | Tensor) -> None:
    """Set one of the options that ``rates_of`` gives."""
    if name == "momentum" and "betas" in options:
        options["betas"] = (value, options["betas"][1])
    else:
        options[name] = value
