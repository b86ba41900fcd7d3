"""Reading ``torch.optim`` optimizers: their groups, options and state, in terms of the update operators."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim

from trainexport._torch import tracing
from trainexport.errors import BuildError, some
from trainexport.execution import operators

Options = Mapping[str, Any]
SUPPORTED = ("SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "Adafactor", "Muon")
# These choose an implementation or describe the group, and do not change the update.
_NOT_OPTIONS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


def _zeros(param: Tensor, *names: str) -> dict[str, Tensor]:
    """Views of a single zero, which take no memory."""
    return dict.fromkeys(names, torch.zeros((), dtype=param.dtype).expand(param.shape))


def _adagrad_slots(options: Options, param: Tensor) -> dict[str, Tensor]:
    start = options.get("initial_accumulator_value", 0)
    return {"sum": torch.full(param.shape, complex(start, start) if param.is_complex() else start, dtype=param.dtype)}


def _adafactor_slots(options: Options, param: Tensor) -> dict[str, Tensor]:
    if param.dim() < 2:
        return _zeros(param, "variance")
    return _zeros(param[..., :1], "row_var") | _zeros(param[..., :1, :], "col_var")


# For each update operator, the tensors that it keeps for a parameter, by their torch names, before the first step.
_SLOTS: dict[str, Callable[[Options, Tensor], dict[str, Tensor]]] = {
    "sgd": lambda o, p: _zeros(p, *["momentum_buffer"] * bool(o["momentum"])),
    "adam": lambda o, p: _zeros(p, "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * o["amsgrad"]),
    "adagrad": _adagrad_slots,
    "adadelta": lambda o, p: _zeros(p, "square_avg", "acc_delta"),
    "adamax": lambda o, p: _zeros(p, "exp_avg", "exp_inf"),
    "nadam": lambda o, p: _zeros(p, "exp_avg", "exp_avg_sq") | {"mu_product": torch.ones(())},
    "radam": lambda o, p: _zeros(p, "exp_avg", "exp_avg_sq"),
    "rmsprop": lambda o, p: _zeros(
        p, "square_avg", *["grad_avg"] * o["centered"], *["momentum_buffer"] * (o["momentum"] > 0)
    ),
    "adafactor": _adafactor_slots,
    "muon": lambda o, p: _zeros(p, "momentum_buffer"),
}


def _muon_ratio(options: Options, param: Tensor) -> float:
    rows, columns = param.shape
    ratios = {"original": math.sqrt(max(1, rows / columns)), "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns))}
    if (rule := options["adjust_lr_fn"] or "original") not in ratios:
        raise BuildError(f"Expected Muon's adjust_lr_fn to be one of {some(ratios)}, and found {rule!r}.")
    return ratios[rule]


# The operators' arguments that are not simply the option of the same name.
_DERIVED: dict[str, Callable[[Options, Tensor], Any]] = {
    "beta2": lambda o, p: o["betas"][1],
    "eps1": lambda o, p: torch.finfo(p.dtype).eps if o["eps"][0] is None else o["eps"][0],
    "eps2": lambda o, p: o["eps"][1],
    "lr_ratio": _muon_ratio,
}


def momentum_of(options: Options) -> float | None:
    """The option that a one-cycle schedule moves: Adam's first beta counts as its momentum."""
    found = options["betas"][0] if "betas" in options else options.get("momentum")
    return None if found is None else float(found)


@dataclass
class ParameterGroup:
    """``position`` is its place in ``optimizer.param_groups``; ``parameters`` are the optimizer's own, by state key."""

    optimizer: optim.Optimizer
    position: int
    kind: str
    options: dict[str, Any]
    parameters: dict[str, Tensor]

    @property
    def op(self) -> str:
        return "adam" if self.kind == "AdamW" else self.kind.lower()

    def slots(self, key: str) -> dict[str, Tensor]:
        """The optimizer's tensors for a parameter, as they stand."""
        param = self.parameters[key]
        known = self.optimizer.state.get(param, {})
        fresh = _SLOTS[self.op](self.options, param.detach())
        return {
            name: zero if known.get(name) is None else known[name].detach().to("cpu", zero.dtype)
            for name, zero in fresh.items()
        }

    def slot_names(self, key: str) -> list[str]:
        with tracing.outside_modes():
            return list(self.slots(key))

    def steps_taken(self, key: str) -> int:
        known = self.optimizer.state.get(self.parameters[key], {})
        with tracing.outside_modes():
            return int(known.get("step", known.get("momentum_buffer") is not None))  # SGD keeps no count

    def arguments(self, key: str, tensors: Mapping[str, Tensor | None]) -> list[Any]:
        """The update operator's arguments in order, given those that are tensors."""
        found = []
        for name, declared in operators.resolve(f"trainexport.{self.op}").arguments.items():
            kind = str(declared.real_type)
            if "Tensor" in kind:
                found.append(tensors.get(name))
                continue
            value = _DERIVED[name](self.options, self.parameters[key]) if name in _DERIVED else self.options[name]
            convert: Any = {"float": float, "bool": bool, "List[float]": lambda items: [*map(float, items)]}.get(
                kind, int
            )
            found.append(convert(value))
        return found


def _unwrapped(function: Any) -> Any:
    return _unwrapped(function.__wrapped__) if hasattr(function, "__wrapped__") else function


def kind_of(optimizer: Any) -> str:
    """The name of the torch optimizer whose update this one makes."""
    stock = {getattr(optim, name): name for name in SUPPORTED if hasattr(optim, name)}
    found = type(optimizer).__name__
    parent: Any = next((each for each in type(optimizer).__mro__ if each in stock), None)
    if parent is None:
        raise BuildError(f"The optimizer {found} is not supported. Use one of torch.optim's {', '.join(SUPPORTED)}.")
    own_step = vars(optimizer).get("step")  # a scheduler puts a counting wrapper there
    replaced = own_step is not None and _unwrapped(own_step) is not _unwrapped(parent.step)
    overridden = [
        name
        for name in ("step", "_init_group")
        if _unwrapped(getattr(type(optimizer), name, None)) is not _unwrapped(getattr(parent, name, None))
    ]
    if replaced or overridden or tracing.has_step_hooks(optimizer):
        raise BuildError(
            f"The optimizer {found} changes {stock[parent]}'s step, by overriding it or with a hook, and the artifact "
            f"would not do the same. Use torch.optim.{stock[parent]} itself."
        )
    return stock[parent]


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(None if item is None else float(item) for item in value)
    return value.item() if hasattr(value, "item") else value


def read_groups(optimizers: Sequence[optim.Optimizer], key_of: Callable[[Tensor], str | None]) -> list[ParameterGroup]:
    """Every group of every optimizer, in order. ``key_of`` finds a parameter in the model."""
    groups, seen = [], set()
    for optimizer in optimizers:
        kind = kind_of(optimizer)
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
            options = {
                name: _plain(group[name]) for name in optimizer.defaults if name in group and name not in _NOT_OPTIONS
            }
            parameters = {str(key): param for key, param in zip(keys, group["params"], strict=True)}
            groups.append(ParameterGroup(optimizer, position, kind, options, parameters))
    return groups
