"""Capturing what ``build`` was given: the model with its loss, an update that has no formula of ours, and methods."""

from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from trainexport.artifact.manifest import reached_key
from trainexport.builder import methods
from trainexport.builder.draft import ArtifactDraft
from trainexport.builder.request import BuildRequest
from trainexport.capture.batch import Batch
from trainexport.capture.decisions.decider import Lessons
from trainexport.capture.paths.explore import Explorer
from trainexport.capture.probing.probe import Probe
from trainexport.capture.python_state.reachable import Walk
from trainexport.capture.routines import FunctionRoutine, ModelRoutine
from trainexport.capture.running.eager import rehearse
from trainexport.capture.traced import Traced
from trainexport.capture.variables.group import ObjectGroup
from trainexport.errors import BuildError, some
from trainexport.ir import edit
from trainexport.recipe.captured import UpdateRoutine
from trainexport.recipe.plan import UpdatePlan


@dataclass
class Captured:
    """Each routine with its graph. The ``plan`` is for the parameters that get a gradient."""

    explorer: Explorer
    plan: UpdatePlan
    model: tuple[ModelRoutine, Traced]
    update: tuple[UpdateRoutine, Traced] | None = None
    methods: dict[str, tuple[FunctionRoutine, Traced]] = field(default_factory=dict)


def _model_group(request: BuildRequest) -> ObjectGroup:
    call = request.model_call
    return ObjectGroup(
        "model", {"model": call.model.module, "loss": call.loss}, call.model.names(), has_gradients=False
    )


def _with_one_flag_each(traced: Traced, trained: list[str]) -> dict[str, str]:
    """For each parameter that some paths give no gradient, its flag. Of equal flags, the graph keeps the first."""
    values = {port.key: port.value for port in traced.graph.outputs if port.role == "gradient"}
    first: dict[str, str] = {}
    flags = {key: reached_key(key) for key in trained if reached_key(key) in values}
    found = {key: first.setdefault(values[flag], flag) for key, flag in flags.items()}
    repeated = set(flags.values()) - set(found.values())
    outputs = tuple(port for port in traced.graph.outputs if port.role != "gradient" or port.key not in repeated)
    traced.graph = edit.prune(msgspec.structs.replace(traced.graph, outputs=outputs))
    return found


def _schedulers_of_methods(request: BuildRequest, plan: UpdatePlan) -> tuple[bool, list[Any]]:
    """Whether a method can reach an optimizer, and the schedulers that only methods step."""
    reached = [
        place.value for place in Walk(("a method", each.function) for each in request.methods.values()).places.values()
    ]
    optimizers, stepped = set(map(id, plan.optimizers)), set(map(id, plan.schedulers))
    has_step = [each for each in reached if callable(getattr(type(each), "step", None)) and hasattr(each, "__dict__")]
    schedulers = [
        each for each in has_step if id(vars(each).get("optimizer")) in optimizers and id(each) not in stepped
    ]
    return any(id(each) in optimizers for each in reached), schedulers


def _update_routine(
    request: BuildRequest, plan: UpdatePlan, others: list[Any], groups: list[ObjectGroup]
) -> UpdateRoutine:
    model = request.model_call.model
    objects = {"optimizers": plan.optimizers, "schedulers": [*plan.schedulers, *others], "updates": 0}
    names = {**model.names(), **plan.names}
    closed = {identity for group in groups for identity in group.base.first} | set(map(id, model.module.modules()))
    return UpdateRoutine(
        model=model,
        batch=Batch(lambda: None, (), {}, None, by_name=False),
        axes={},
        groups=[ObjectGroup("update", objects, names, closed - names.keys())],
        objects=objects,
        stepping=len(plan.schedulers),
        trained=plan.trained,
        reached=plan.reached,
    )


def capture(
    request: BuildRequest, plan: UpdatePlan, draft: ArtifactDraft, seen: Probe, lessons: Lessons, *, watching: bool
) -> Captured:
    """While ``watching``, all that the model and the loss keep in Python is state too."""
    tangents = [key for key, tensor in seen.outputs.items() if tensor.requires_grad] if plan.is_stage else []
    if plan.is_stage and not tangents:
        raise BuildError("None of the stage's outputs needs a gradient, so there is no backward pass to build.")
    groups = [_model_group(request)] if watching else []
    routine = replace(request.routine(plan.trained, groups), tangents=tangents, objection=seen.objection)
    if watching:
        rehearse(routine, draft.initial, has_logs=True)
    explorer = Explorer(draft.model, draft.constants, lessons)
    (traced,) = explorer.capture(routine)
    if not watching and request.may_watch and any(path.answers for path in traced.paths) and len(traced.paths) > 1:
        return capture(request, plan, draft, seen, lessons, watching=True)  # the probe saw only the example's side

    plan = plan.only({port.key for port in traced.graph.outputs if port.role == "gradient"})
    plan = replace(plan, reached=_with_one_flag_each(traced, plan.trained))
    if plan.reached and plan.is_stage:
        raise BuildError(f"A branch decides whether {some(plan.reached)} get a gradient, which a stage cannot do.")
    shares_optimizer, others = _schedulers_of_methods(request, plan)
    update = None
    if plan.trained and (plan.is_captured or plan.reached or shares_optimizer):
        plan = replace(plan, is_captured=True)
        update = _update_routine(request, plan, others, groups)
        rehearse(update, draft.initial)
        groups = [*groups, *update.groups]
    functions = {entry: methods.as_routine(entry, each, draft.model, groups) for entry, each in request.methods.items()}
    if update is None and not functions:
        return Captured(explorer, plan, (routine, traced))

    routines = [routine, *([update] if update else []), *functions.values()]
    graphs = dict(zip(routines, explorer.capture(*routines), strict=True))
    _with_one_flag_each(graphs[routine], plan.trained)
    draft.add_objects(groups, [each.graph for each in graphs.values()])
    return Captured(
        explorer,
        plan,
        (routine, graphs[routine]),
        (update, graphs[update]) if update else None,
        {entry: (function, graphs[function]) for entry, function in functions.items()},
    )
