"""Capturing and checking the entry points that train."""

from dataclasses import dataclass, replace

import msgspec

from trainexport import progress
from trainexport.analysis.schedule import Schedule
from trainexport.artifact.manifest import Verification
from trainexport.artifact.signature import example_dims
from trainexport.backends.fx import pipeline as fx_pipeline
from trainexport.builder import advice, entries, stages
from trainexport.builder.attempts import best_attempt
from trainexport.builder.capturing import Captured, capture
from trainexport.builder.draft import ArtifactDraft
from trainexport.builder.eager_check import EagerCheck
from trainexport.builder.methods import add_methods
from trainexport.builder.request import BuildRequest
from trainexport.builder.routine_check import RoutineCheck
from trainexport.capture import failures, shared_memory
from trainexport.capture.decisions.decider import Lessons
from trainexport.capture.probing.probe import Probe, probe
from trainexport.errors import BuildError, some
from trainexport.ir import edit
from trainexport.ir.graph import Graph
from trainexport.passes import partition
from trainexport.passes.memory_budget import within_budget
from trainexport.passes.recompute import cheapest_to_recompute
from trainexport.recipe.plan import CapturedUpdate, UpdatePlan
from trainexport.recipe.update import initial_state, update_graph
from trainexport.verify.sides import StateArrays


@dataclass
class Training:
    """A draft with the entry points that train, what was captured and checked for it, and a state in mid-training."""

    draft: ArtifactDraft
    captured: Captured
    verification: Verification
    state: StateArrays


def _note_findings(
    request: BuildRequest, plan: UpdatePlan, draft: ArtifactDraft, captured: Captured, seen: Probe
) -> None:
    routine, traced = captured.model
    shared_memory.require_own_memory(traced, draft.model, draft.initial, draft.constants.originals)
    draft.untrained = advice.untrained(request.model_call.model, plan, traced.graph, seen.listed)
    if not any(port.role == "gradient" for port in traced.graph.outputs):
        reasons = some((f"{key}: {why}" for key, why in draft.untrained.items()), 3)
        raise BuildError(f"There is nothing to train: no parameter gets a gradient from the loss ({reasons}).")
    static = request.static_note(routine, traced.signature)
    draft.warnings += (
        seen.warnings + ([] if routine.groups else seen.doubts) + ([routine.static_warning or static] if static else [])
    )
    draft.warnings += advice.about_gradients(draft.untrained)
    traced.signature = msgspec.structs.replace(traced.signature, static_note=static)
    draft.trained, draft.reached = captured.plan.trained, dict(captured.plan.reached)
    draft.add_objects(routine.groups, [traced.graph])
    draft.add_paths("train", traced)


def _stage_graphs(joint: Graph, writing: dict[str, Graph], *, recompute: bool) -> tuple[Graph, dict[str, Graph]]:
    """The two halves joined again for the check, and the entry points."""
    forward, backward = partition.split(joint, cheapest_to_recompute(joint) if recompute else ())
    graphs = {
        "forward": edit.compose(forward, writing["after_forward"]),
        "backward": edit.compose(backward, writing["after_backward"]),
        "flush": writing["flush"],
    }
    return edit.compose(forward, backward, consumed=("saved",)), graphs


def _attempt(
    request: BuildRequest, whole_plan: UpdatePlan, draft: ArtifactDraft, seen: Probe, lessons: Lessons, watching: bool
) -> Training:
    progress.enter(stages.TRACING)
    captured = capture(request, whole_plan, draft, seen, lessons, watching=watching)
    _note_findings(request, whole_plan, draft, captured, seen)
    plan, (routine, traced) = captured.plan, captured.model
    outputs = ["output"] if request.options["outputs"] or plan.is_stage else []
    joint, signature = entries.finished(traced, ["loss", "gradient", "pending", *outputs])

    def schedule(graph: Graph) -> Schedule:
        return fx_pipeline.schedule(draft.packed(graph))

    if megabytes := request.options["memory_budget_mb"]:
        joint = within_budget(joint, example_dims(signature), megabytes * 1e6, schedule)
    draft.initial |= initial_state(plan, draft.initial)
    draft.add_rates(len(plan.groups))
    if captured.update:
        graph, own = entries.finished(captured.update[1], ["pending"])
        plan = replace(plan, update=CapturedUpdate(captured.update[0], graph, len(own.guards), len(signature.guards)))
        signature = msgspec.structs.replace(signature, guards=signature.guards + own.guards)
        draft.add_paths("train", captured.update[1])
    pending = [port.key for port in joint.outputs if port.role == "pending"]
    kinds = ["after_forward", "after_backward"] if plan.is_stage else ["update"]
    if plan.accumulates:
        kinds.append("flush")
    writing = {kind: update_graph(kind, plan, draft.initial, pending, draft.constants) for kind in kinds}
    if plan.is_stage:
        joint, draft.graphs = _stage_graphs(joint, writing, recompute=request.options["recompute"])
    else:
        draft.graphs = {"step": _step_graph(joint, writing["update"]), "gradients": joint, **writing}
    draft.graphs |= {entry: entries.whole(each, is_step=False)[0] for entry, (_, each) in captured.methods.items()}

    progress.enter(stages.CHECKING)
    graphs = draft.graphs | {"gradients": joint}
    check = EagerCheck(draft, graphs, signature, request, (routine, traced), seen, plan, whole_plan.trained)
    draft.signatures["train"], verification, state = check.training()
    for entry, each in (("gradients", captured.model), ("optimize", captured.update)):
        if each and (len(each[1].paths) > 1 or each[1].raising) and not plan.is_stage:
            RoutineCheck(draft, entry, each[0], each[1], plan.trained, len(plan.groups)).paths(state)
    add_methods(draft, captured.methods, state, plan.trained, len(plan.groups))
    return Training(draft, captured, verification, state)


def _step_graph(joint: Graph, update: Graph) -> Graph:
    """An update that can refuse a batch itself has the last word on the fault."""
    has_fault = any(port.role == "fault" for port in update.outputs)
    return edit.compose(joint, update, ("gradient", "pending", *(["fault"] if has_fault else [])))


def add_training(request: BuildRequest, plan: UpdatePlan, draft: ArtifactDraft) -> Training:
    """The ``draft`` stays as it is, and the result has a new one."""
    seen = probe(request.checked_call, request.differentiable)
    if seen.objection and not request.may_watch:
        raise seen.objection

    def best(*, watching: bool) -> Training:
        return best_attempt(
            lambda lessons: _attempt(request, plan, draft.copy(), seen, lessons, watching),
            lambda found: found.draft.signatures.values(),
        )

    if seen.objection or request.methods:
        return best(watching=True)
    if seen.doubts and request.may_watch:
        with failures.tolerated(BuildError, "Taking the model's Python-side state as state"):
            seen.objection = BuildError(seen.doubts[0])
            return best(watching=True)
        seen.objection = None
    return best(watching=False)
