"""Reading ``torch.optim`` optimizers: their groups, options and state, in terms of the update operators."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, optim

from trainexport._torch.dispatch import outside_modes
from trainexport.capture.optimizer_steps import is_stock
from trainexport.errors import BuildError, some
from trainexport.objects.tree import is_optimizer
from trainexport.ops.definitions.optimizers import BY_CLASS_NAME, stock_class
from trainexport.ops.definitions.optimizers.description import GroupOptions, OptimizerDescription

# These choose an implementation or describe the group, and do not change the update.
_NOT_OPTIONS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


@dataclass
class ParameterGroup:
    """One of the user's parameter groups.

    ``position`` is its place in ``optimizer.param_groups``, and ``kind`` the name of the class
    whose update it makes. ``parameters`` are the optimizer's own, by state key.
    """

    optimizer: optim.Optimizer
    position: int
    kind: str
    options: GroupOptions
    parameters: dict[str, Tensor]

    @property
    def description(self) -> OptimizerDescription:
        return BY_CLASS_NAME[self.kind]

    def slots(self, key: str) -> dict[str, Tensor]:
        """The optimizer's tensors for a parameter, as they stand."""
        param = self.parameters[key]
        known = self.optimizer.state.get(param, {})
        fresh = self.description.first_slots(self.options, param.detach())
        return {
            name: zero if known.get(name) is None else known[name].detach().to("cpu", zero.dtype)
            for name, zero in fresh.items()
        }

    def slot_names(self, key: str) -> list[str]:
        with outside_modes():
            return list(self.slots(key))

    def steps_taken(self, key: str) -> int:
        """The parameter's updates so far. An optimizer that keeps no count shows only whether there was one."""
        known = self.optimizer.state.get(self.parameters[key], {})
        with outside_modes():
            return int(known.get("step", any(known.get(slot) is not None for slot in self.description.slots)))


def _kind_of(optimizer: optim.Optimizer) -> str:
    """The name of the torch optimizer whose update this one makes, or else its own."""
    if not is_optimizer(optimizer):
        raise BuildError(
            f"Expected the optimizer to be a name, or an object with param_groups and step(), and found a "
            f"{type(optimizer).__name__}."
        )
    return (stock_class(optimizer) if is_stock(optimizer) else type(optimizer)).__name__  # type: ignore[union-attr]


def _plain(value: object) -> object:
    """An option without tensors or NumPy numbers in it."""
    if isinstance(value, list | tuple) and all(item is None or hasattr(item, "__float__") for item in value):
        return tuple(None if item is None else float(item) for item in value)
    return value.item() if math.prod(getattr(value, "shape", (0,))) == 1 and hasattr(value, "item") else value


def _options(optimizer: optim.Optimizer, group: GroupOptions) -> dict[str, object]:
    names = getattr(optimizer, "defaults", group)
    return {name: _plain(group[name]) for name in names if name in group and name not in _NOT_OPTIONS}


def _is_recordable(value: object) -> bool:
    """JSON has no infinity."""
    if isinstance(value, tuple):
        return all(item is None or (isinstance(item, float) and math.isfinite(item)) for item in value)
    return value is None or isinstance(value, str) or (isinstance(value, int | float) and abs(value) < 2**63)


def recorded_options(optimizer: optim.Optimizer, group: GroupOptions) -> dict[str, Any]:
    """Those of a group's options that a manifest can hold."""
    return {name: value for name, value in _options(optimizer, group).items() if _is_recordable(value)}


def read_groups(optimizers: Sequence[optim.Optimizer], key_of: Callable[[Tensor], str | None]) -> list[ParameterGroup]:
    """Every group of every optimizer, in order. ``key_of`` finds a parameter in the model."""
    groups, seen = [], set()
    for optimizer in optimizers:
        kind = _kind_of(optimizer)
        for position, group in enumerate(optimizer.param_groups):
            keys = [key_of(param) for param in group["params"]]
            if strangers := [list(p.shape) for p, key in zip(group["params"], keys, strict=True) if key is None]:
                raise BuildError(
                    f"The optimizer holds {len(strangers)} tensors that are not parameters of this model (of shapes "
                    f"{some(strangers, 3)}). Make it from this model's parameters(), and register any other as one."
                )
            if twice := [key for n, key in enumerate(keys) if key in seen or key in keys[:n]]:
                raise BuildError(f"{some(twice)} would be updated twice. Give each parameter to one optimizer, once.")
            seen.update(keys)
            options = _options(optimizer, group)
            parameters = {str(key): param for key, param in zip(keys, group["params"], strict=True)}
            groups.append(ParameterGroup(optimizer, position, kind, options, parameters))
    return groups
