"""Training state, back in the user's own model, optimizers and schedulers."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from trainexport._torch.running import epoch_of
from trainexport.artifact.manifest import ACCUMULATED, UPDATES, Group, Manifest, accumulator_state, group_state
from trainexport.errors import InputError, some


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _require_same_model(model: Any, weights: Mapping[str, Any]) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"Expected the model to be an nn.Module, and found a {type(model).__name__}.")
    own = {name: tuple(t.shape) for name, t in model.state_dict().items() if isinstance(t, torch.Tensor)}
    if differing := dict(own.items() ^ {name: tuple(tensor.shape) for name, tensor in weights.items()}.items()):
        raise InputError(f"This is not the artifact's model: {some(sorted(differing))} differ or are missing.")


def _paired(manifest: Manifest, optimizers: list[Any], parameters: Mapping[str, Any]) -> list[tuple[Any, Any, Group]]:
    own = [(optimizer, group) for optimizer in optimizers for group in getattr(optimizer, "param_groups", ())]
    if len(own) != len(manifest.recipe.groups):
        raise InputError(f"Expected {len(manifest.recipe.groups)} parameter groups, and found {len(own)}.")
    for number, ((optimizer, group), stored) in enumerate(zip(own, manifest.recipe.groups, strict=True)):
        if stored.optimizer not in (kind.__name__ for kind in type(optimizer).__mro__[:-2][:2]):
            raise InputError(
                f"Expected group {number} to be {stored.optimizer}'s, and found {type(optimizer).__name__}."
            )
        held = set(map(id, group["params"]))
        if missing := [key for key in stored.parameters if id(parameters.get(key)) not in held]:
            raise InputError(f"Expected group {number} of the optimizer to hold this model's {some(missing)}.")
    return [(*pair, stored) for pair, stored in zip(own, manifest.recipe.groups, strict=True)]


def _advance(scheduler: Any, epoch: int) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it steps without its optimizer
        for _ in range(epoch - epoch_of(scheduler)):
            scheduler.step()


def copy_to(
    manifest: Manifest,
    read: Callable[[str], Any],
    weights: Mapping[str, Any],
    model: Any,
    optimizer: Any,
    scheduler: Any,
) -> None:
    _require_same_model(model, weights)
    parameters, updates = dict(model.named_parameters(remove_duplicate=False)), int(read(UPDATES))
    groups = [] if optimizer is None else _paired(manifest, _listed(optimizer), parameters)
    epochs = {id(owner): stored.schedule_epoch + updates for owner, _, stored in groups if stored.schedule}
    for each in _listed(scheduler):
        if id(each.optimizer) not in epochs or epoch_of(each) > epochs[id(each.optimizer)]:
            raise InputError("Expected a scheduler of the given optimizer, as it stood at the build or before.")
    model.load_state_dict({name: torch.as_tensor(tensor) for name, tensor in weights.items()}, strict=False)
    for each in _listed(scheduler):
        _advance(each, epochs[id(each.optimizer)])
    slots: dict[str, dict[str, str]] = {}
    for key in manifest.state:
        if key.startswith("optimizer/") and key.count("/") > 1:
            slots.setdefault(key.split("/", 2)[2], {})[key.split("/")[1]] = key
    for number, (owner, group, stored) in enumerate(groups):
        rate = float(read(group_state(number, "lr")))
        group["lr"] = group["lr"].new_tensor(rate) if isinstance(group["lr"], torch.Tensor) else rate
        if (momentum := group_state(number, "momentum")) in manifest.state:
            value = float(read(momentum))
            group |= {"betas": (value, group["betas"][1])} if "betas" in group else {"momentum": value}
        for key, taken in stored.parameters.items():
            parameter = parameters[key]
            state = {
                name: torch.as_tensor(read(slot)).to(parameter.device) for name, slot in slots.get(key, {}).items()
            }
            if stored.optimizer not in ("SGD", "Muon"):
                on_device = group.get("fused") or group.get("capturable")
                state["step"] = torch.tensor(float(taken + updates), device=parameter.device if on_device else "cpu")
            if taken + updates and state:
                owner.state[parameter] = state
            if ACCUMULATED in manifest.state:  # as a loop that divides each loss by `accumulate` would hold them
                total = torch.as_tensor(read(accumulator_state(key))).to(parameter.device)
                parameter.grad = total / manifest.recipe.accumulate if int(read(ACCUMULATED)) else None
