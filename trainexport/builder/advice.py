"""What the build tells its user about a model that it can export, but that may not train as they expect."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from trainexport._torch import modules
from trainexport.builder.request import BuildRequest
from trainexport.capture.model import Model
from trainexport.capture.programs import erased, signs
from trainexport.errors import some
from trainexport.ir import edit
from trainexport.ir.graph import Graph
from trainexport.recipe.plan import UpdatePlan

_FROZEN = "frozen"
_LEFT_OUT = "in no optimizer"


def untrained(model: Model, plan: UpdatePlan, graph: Graph, listed: Mapping[str, str]) -> dict[str, str]:
    """For each parameter that the artifact will not train, why."""
    reached = {port.key for port in graph.outputs if port.role == "gradient"}
    roots = [port.value for port in graph.outputs if port.role == ("output" if plan.is_stage else "loss")]
    live = edit.needed(graph, roots)[1]
    used = {port.key for port in graph.inputs if port.role == "state" and port.value.name in live}
    wanted = set(plan.trained)
    found = {}
    for key, held in model.held.items():
        if held.kind != "parameter" or key in reached:
            continue
        if key not in wanted:
            found[key] = _LEFT_OUT if held.tensor.requires_grad else _FROZEN
        elif key in listed:
            found[key] = (
                f"handed to {listed[key]} inside a list, where autograd does not look; pass the tensors as *args"
            )
        elif key in used:
            found[key] = "behind no_grad, detach or an operation with no derivative"
        else:
            found[key] = "unused: the loss does not depend on it"
    return found


def about_gradients(untrained: Mapping[str, str]) -> list[str]:
    """Warnings about the parameters that the user meant to train, and that get no gradient."""
    by_reason = defaultdict(list)
    for key, why in untrained.items():
        if why not in (_FROZEN, _LEFT_OUT):
            by_reason[why].append(key)
    return [
        f"No gradient reaches {some(keys, 50)} ({why}). Training leaves that as it is."
        for why, keys in by_reason.items()
    ]


def about_mode(module: torch.nn.Module, *, is_program: bool) -> list[str]:
    """A warning if the whole model is in eval mode. A frozen layer may be so on purpose."""
    if is_program:
        left_in_eval = signs.is_in_eval_mode(module)
    else:
        kinds = (modules.BatchNorm, modules.Dropout)
        has_modes = any(isinstance(layer, kinds) for layer in module.modules())
        any_layer_trains = any(layer.training for layer in module.modules() if layer is not module)
        left_in_eval = not module.training or (has_modes and not any_layer_trains)
    text = (
        "The model is in eval mode, so it will train without dropout and with fixed BatchNorm statistics. "
        f"Call model.train() before {'exporting' if is_program else 'building'} unless you mean that."
    )
    return [text] if left_in_eval else []


def about_erased(request: BuildRequest, plan: UpdatePlan) -> list[str]:
    """What ``torch.export`` left out of a program, found on the live model if there is one."""
    if request.source.program is None:
        return []
    if request.reference is None:
        return signs.lost_behaviour(request.source.model.module)
    return erased.judge(request.model_call, request.reference, plan.trained, request.differentiable)
