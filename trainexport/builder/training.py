"""Capturing and checking the entry points that train."""

import msgspec

from trainexport.artifact.manifest import Verification
from trainexport.artifact.signature import example_dims
from trainexport.backends.fx import pipeline as fx_pipeline
from trainexport.builder import advice, entries
from trainexport.builder.draft import ArtifactDraft
from trainexport.builder.eager_check import EagerCheck
from trainexport.builder.request import BuildRequest
from trainexport.capture import shared_memory
from trainexport.capture.probing.probe import Probe, probe
from trainexport.capture.trace import Traced
from trainexport.errors import BuildError, some
from trainexport.ir import edit
from trainexport.ir.graph import Graph
from trainexport.passes import partition
from trainexport.passes.memory_budget import within_budget
from trainexport.passes.recompute import cheapest_to_recompute
from trainexport.recipe.plan import UpdatePlan
from trainexport.recipe.update import initial_state, update_graph
from trainexport.verify.sides import StateArrays


def _capture(request: BuildRequest, plan: UpdatePlan, draft: ArtifactDraft) -> tuple[Traced, UpdatePlan, Probe]:
    """The trace, the plan for the parameters that get a gradient in it, and what an eager call showed."""
    seen = probe(request.checked_call, request.differentiable)
    tangents = [key for key, tensor in seen.outputs.items() if tensor.requires_grad] if plan.is_stage else []
    if plan.is_stage and not tangents:
        raise BuildError("None of the stage's outputs needs a gradient, so there is no backward pass to build.")
    traced, static = request.traced(draft.constants, plan.trained, tangents)
    shared_memory.require_own_memory(traced, draft.model, draft.initial, draft.constants.originals)
    reached = {port.key for port in traced.graph.outputs if port.role == "gradient"}
    draft.untrained = advice.untrained(request.model_call.model, plan, traced.graph, seen.listed)
    if not reached:
        reasons = some((f"{key}: {why}" for key, why in draft.untrained.items()), 3)
        raise BuildError(f"There is nothing to train: no parameter gets a gradient from the loss ({reasons}).")
    draft.warnings += seen.warnings + ([static] if static else []) + advice.about_gradients(draft.untrained)
    traced.signature = msgspec.structs.replace(traced.signature, static_note=static)
    return traced, plan.only(reached), seen


def _stage_graphs(joint: Graph, writing: dict[str, Graph], *, recompute: bool) -> tuple[Graph, dict[str, Graph]]:
    """The two halves joined again for the check, and the entry points."""
    forward, backward = partition.split(joint, cheapest_to_recompute(joint) if recompute else ())
    graphs = {
        "forward": edit.compose(forward, writing["after_forward"]),
        "backward": edit.compose(backward, writing["after_backward"]),
        "flush": writing["flush"],
    }
    return edit.compose(forward, backward, consumed=("saved",)), graphs


def add_training(
    request: BuildRequest, plan: UpdatePlan, draft: ArtifactDraft
) -> tuple[UpdatePlan, Verification, StateArrays]:
    """Returns the plan for the parameters that get a gradient, what was checked, and a state in mid-training."""
    wanted = plan.trained
    traced, plan, seen = _capture(request, plan, draft)
    outputs = ["output"] if request.options["outputs"] or plan.is_stage else []
    joint, signature = entries.finished(traced, ["loss", "gradient", "pending", *outputs])
    if megabytes := request.options["memory_budget_mb"]:
        joint = within_budget(joint, example_dims(signature), megabytes * 1e6, fx_pipeline.schedule)
    draft.initial |= initial_state(plan, draft.initial)
    pending = [port.key for port in joint.outputs if port.role == "pending"]
    kinds = ["after_forward", "after_backward"] if plan.is_stage else ["update"]
    if plan.accumulates:
        kinds.append("flush")
    writing = {kind: update_graph(kind, plan, draft.initial, pending, draft.constants) for kind in kinds}
    if plan.is_stage:
        joint, draft.graphs = _stage_graphs(joint, writing, recompute=request.options["recompute"])
    else:
        draft.graphs = {"step": edit.compose(joint, writing["update"]), "gradients": joint, **writing}

    check = EagerCheck(draft, draft.graphs | {"gradients": joint}, signature, request, traced, seen, plan, wanted)
    draft.signatures["train"], verification, state = check.training()
    return plan, verification, state
