"""Training state, back in the user's own model, optimizers and schedulers."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainexport._torch.running import epoch_of, refresh_last_lr
from trainexport.artifact.manifest import ACCUMULATED, UPDATES, Group, Manifest, accumulator_state, python_state
from trainexport.artifact.state import typed_state
from trainexport.backends.protocol import Array
from trainexport.errors import InputError, some
from trainexport.objects.modules import gathered
from trainexport.ops.definitions.optimizers import BY_CLASS_NAME, stock_class
from trainexport.ops.definitions.optimizers.description import GroupOptions, set_rate
from trainexport.runtime.handback_objects import ObjectWriter, tensors_of

T = TypeVar("T")


def _listed(value: T | Sequence[T] | None) -> list[T]:
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence) else [value]


def _as_tensor(array: Array) -> Tensor:
    if isinstance(array, np.ndarray) and array.dtype.name == "bfloat16":  # torch does not know NumPy's
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.as_tensor(array)


def _writable(manifest: Manifest, weights: Mapping[str, Array], module: nn.Module) -> dict[str, Tensor]:
    """The weights, less those that the module holds quantised. They were stored as they are, and never change."""
    packed, own = {name for each in manifest.packed.values() for name in each.keys}, module.state_dict()
    return {
        name: _as_tensor(array) for name, array in weights.items() if name not in packed or type(own[name]) is Tensor
    }


def _require_same_model(model: object, weights: Mapping[str, Array]) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected the model to be an nn.Module, and found a {type(model).__name__}.")
    own = {(name, tuple(t.shape)) for name, t in model.state_dict().items() if isinstance(t, Tensor)}
    stored = {(name, tuple(tensor.shape)) for name, tensor in weights.items()}
    if differing := {name for name, _ in own ^ stored}:
        raise InputError(f"This is not the artifact's model: {some(sorted(differing))} differ or are missing.")


def _require_same_rule(number: int, stored: Group, optimizer: Optimizer, group: GroupOptions) -> None:
    """The update counts, not the class: an Adam with decoupled weight decay is an AdamW, and a plain one is not."""
    expected, found = f"Expected group {number} to be {stored.optimizer}'s", type(optimizer).__name__
    stock = stock_class(optimizer)
    if stock is None or stored.optimizer not in BY_CLASS_NAME[stock.__name__].classes:
        raise InputError(f"{expected}, and found {found}.")
    for switch in BY_CLASS_NAME[stored.optimizer].switches:
        wanted, given = bool(stored.options.get(switch)), bool(group.get(switch))
        if given != wanted:
            raise InputError(f"{expected}, with {switch}={wanted}, and found {found} with {switch}={given}.")


def _paired(
    manifest: Manifest, optimizers: list[Optimizer], parameters: Mapping[str, Tensor]
) -> list[tuple[Optimizer, dict[str, Any], Group]]:
    """Each of the optimizers' groups with its owner and the artifact's group, once they have proved to agree."""
    own = [(optimizer, group) for optimizer in optimizers for group in getattr(optimizer, "param_groups", ())]
    if len(own) != len(manifest.recipe.groups):
        raise InputError(f"Expected {len(manifest.recipe.groups)} parameter groups, and found {len(own)}.")
    paired = [(*pair, stored) for pair, stored in zip(own, manifest.recipe.groups, strict=True)]
    for number, (optimizer, group, stored) in enumerate(paired):
        _require_same_rule(number, stored, optimizer, group)
        held = set(map(id, group["params"]))
        if missing := [key for key in stored.parameters if id(parameters.get(key)) not in held]:
            raise InputError(f"Expected group {number} of the optimizer to hold this model's {some(missing)}.")
    return paired


def _advance(scheduler: LRScheduler, epoch: int) -> None:
    """Step a scheduler until it has reached an epoch."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it steps without its optimizer
        for _ in range(epoch - epoch_of(scheduler)):
            scheduler.step()


def _require_same_optimizers(manifest: Manifest, optimizers: list[Optimizer]) -> None:
    kinds = [
        {each.__name__ for each in type(owner).__mro__}
        for owner in optimizers
        for _ in getattr(owner, "param_groups", ())
    ]
    expected = [group.optimizer for group in manifest.recipe.groups]
    if optimizers and (
        len(kinds) != len(expected) or any(name not in own for name, own in zip(expected, kinds, strict=True))
    ):
        found = ", ".join(type(owner).__name__ for owner in optimizers)
        raise InputError(f"Expected parameter groups of {', '.join(expected)}, and found {len(kinds)} of {found}.")


def _copy_objects(
    manifest: Manifest,
    read: Callable[[str], Array],
    weights: Mapping[str, Array],
    module: nn.Module,
    roots: dict[str, Any],
) -> None:
    """Objects whose own code was captured get all that they keep, a buffer outside the state dict too."""
    _require_same_model(module, weights)
    if manifest.kind == "loop":
        routes = [route for forms in manifest.objects for route, _ in (*forms.common, *itertools.chain(*forms.forms))]
        if missing := {route[0] for route in routes} - roots.keys() - _made_by_steps(manifest):
            raise InputError(f"These objects lack {some(sorted(map(str, missing)))}, which the build's state had.")
    writers = [ObjectWriter(manifest, forms, read, roots, module) for forms in manifest.objects]
    writable = _writable(manifest, weights, module)
    with torch.no_grad():
        for name, tensor in tensors_of(module).items():
            if name in writable or name in manifest.state:
                tensor.copy_(writable[name] if name in writable else _as_tensor(read(name)))
    for writer in writers:
        writer.write()


def _made_by_steps(manifest: Manifest) -> set[str | int]:
    """The names that the build's state lacked, and that a step adds to it."""
    return {
        route[0] for forms in manifest.objects for route, content in forms.forms[0] if len(route) == 1 and not content
    }


def _copy_accumulated(manifest: Manifest, read: Callable[[str], Array], model: nn.Module) -> None:
    """As a loop that divides each loss by ``accumulate`` would hold the gradients."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key in (key for key in parameters if accumulator_state(key) in manifest.state):
        total = _as_tensor(read(accumulator_state(key))).to(parameters[key].device)
        parameters[key].grad = total / manifest.recipe.accumulate if int(read(ACCUMULATED)) else None


def copy_to(
    manifest: Manifest,
    read: Callable[[str], Array],
    weights: Mapping[str, Array],
    model: nn.Module | dict[str, Any],
    optimizer: Optimizer | Sequence[Optimizer] | None,
    scheduler: LRScheduler | Sequence[LRScheduler] | None,
) -> None:
    """``read`` gives the state under a key, and ``weights`` is the state dict. If it refuses, nothing has changed."""
    if manifest.kind == "loop":
        if not isinstance(model, dict) or optimizer is not None or scheduler is not None:
            raise InputError("Expected one dict of objects, like the state that build_step was given.")
        return _copy_objects(manifest, read, weights, gathered(model), model)
    _require_same_model(model, weights)
    assert isinstance(model, nn.Module)
    roots: dict[str, object] = {"model": model}
    if any(forms.key == python_state("update/form") for forms in manifest.objects):
        roots |= {name: _listed(each) for name, each in (("optimizers", optimizer), ("schedulers", scheduler)) if each}
        _require_same_optimizers(manifest, _listed(optimizer))
        _copy_objects(manifest, read, weights, model, roots)
        return _copy_accumulated(manifest, read, model) if optimizer else None
    writers = [ObjectWriter(manifest, forms, read, roots, model) for forms in manifest.objects]
    parameters, updates = dict(model.named_parameters(remove_duplicate=False)), int(read(UPDATES))
    groups = [] if optimizer is None else _paired(manifest, _listed(optimizer), parameters)
    epochs = {id(owner): stored.schedule_epoch + updates for owner, _, stored in groups if stored.schedule}
    for each in _listed(scheduler):
        if id(each.optimizer) not in epochs or epoch_of(each) > epochs[id(each.optimizer)]:
            raise InputError("Expected a scheduler of the given optimizer, as it stood at the build or before.")
    model.load_state_dict(_writable(manifest, weights, model), strict=False)
    for writer in writers:
        writer.write()
    for each in _listed(scheduler):
        _advance(each, epochs[id(each.optimizer)])
    rates: dict[int, dict[str, str]] = defaultdict(dict)  # the key of each rate, by group
    slots: dict[str, dict[str, str]] = defaultdict(dict)  # the key of each slot, by parameter
    for key, typed in typed_state(manifest).items():
        if typed.slot and typed.group is not None:
            rates[typed.group][typed.slot] = key
        elif typed.slot and typed.parameter:
            slots[typed.parameter][typed.slot] = key
    for number, (owner, group, stored) in enumerate(groups):
        for name, key in rates[number].items():
            rate, own = float(read(key)), group.get(name)
            set_rate(group, name, own.new_tensor(rate) if isinstance(own, Tensor) else rate)
        for key, taken in stored.parameters.items():
            parameter = parameters[key]
            state = {name: _as_tensor(read(slot)).to(parameter.device) for name, slot in slots[key].items()}
            if BY_CLASS_NAME[stored.optimizer].counts_steps:
                on_device = group.get("fused") or group.get("capturable")
                state["step"] = torch.tensor(float(taken + updates), device=parameter.device if on_device else "cpu")
            if taken + updates and state:
                owner.state[parameter] = state
    if groups:
        _copy_accumulated(manifest, read, model)
    for each in _listed(scheduler):
        refresh_last_lr(each)
