"""Capturing and checking the entry points that train."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from trainexport.artifact.manifest import Verification
from trainexport.artifact.signature import Signature, example_dims
from trainexport.builder import advice, entries, shared_memory
from trainexport.builder.draft import ArtifactDraft
from trainexport.builder.eager_check import EagerCheck
from trainexport.builder.sources import Source
from trainexport.capture import failures, program_signs, programs, shapes
from trainexport.capture.model import Model
from trainexport.capture.model_call import ModelCall
from trainexport.capture.probe import Probe, probe
from trainexport.capture.trace import Traced, trace
from trainexport.errors import BuildError, first_line, some
from trainexport.ir import edit
from trainexport.ir.graph import Graph
from trainexport.passes import partition
from trainexport.passes.memory_budget import within_budget
from trainexport.passes.recompute import cheapest_to_recompute
from trainexport.recipe.plan import UpdatePlan
from trainexport.recipe.update import initial_state, update_graph
from trainexport.verify import batches, trials
from trainexport.verify.sides import State
from trainexport.verify.small_sizes import SmallSizes
from trainexport.verify.tensors import as_arrays


@dataclass(frozen=True)
class BuildRequest:
    """What is being built. ``flexible`` axes may turn static if the model cannot be traced with them."""

    source: Source
    model_call: ModelCall
    axes: shapes.Axes
    flexible: bool
    reference: Model | None
    keep_outputs: bool
    memory_budget: float | None = None  # bytes

    @property
    def checked_call(self) -> ModelCall:
        """What eager runs: the reference if there is one, and otherwise the source itself."""
        return replace(self.model_call, model=self.reference or self.model_call.model)

    def unverifiable(self, signature: Signature) -> dict[str, str]:
        """The dimensions at whose size 1 a bare program may be as wrong as its graph."""
        if (
            self.source.program is None
            or self.reference
            or not program_signs.branches_on_batch_size(self.model_call.model.module)
        ):
            return {}
        note = (
            "The model branches on its batch size, and the program lacks that path. Build with reference= to check it."
        )
        return {
            size: note for tensor in signature.tensors.values() for size in tensor.shape[:1] if isinstance(size, str)
        }


def traced_with_fallback(request: BuildRequest, draft: ArtifactDraft, *wanted: Any) -> tuple[Traced, str]:
    """The trace, and if its shapes are static, why."""
    try:
        traced = trace(request.model_call, request.axes, draft.constants, *wanted)
        if (
            request.flexible and not traced.signature.dims and len(request.axes) > 1
        ):  # one input may only look like a batch
            traced = trace(
                request.model_call,
                shapes.batch_axes(request.model_call.batch.tensors, tied=False),
                draft.constants,
                *wanted,
            )
    except BuildError as error:
        if not (request.flexible and request.axes):
            raise
        traced = trace(request.model_call, {}, draft.constants, *wanted)
        why = failures.without_paths(first_line(error.__cause__ or error))
        return traced, f"The model could only be traced at the example's batch size ({why})."
    if traced.signature.dims or not any(tensor.dim() for tensor in request.model_call.batch.tensors.values()):
        return traced, ""
    if request.source.program is not None:
        return traced, programs.STATIC_NOTE
    pinned = (
        "The model pins its batch size to the example's, as a Python loop over the rows, a fixed reshape or len(x) "
        "does. x.shape[0] does not."
    )
    return traced, pinned if request.flexible else ""


def _require_own_memory(draft: ArtifactDraft, traced: Traced) -> None:
    """Plain attributes that the graph neither reads nor writes may share what they like."""
    changing = {*traced.written, *(port.key for port in traced.graph.outputs if port.role == "gradient")}
    used = changing | {port.key for port in traced.graph.inputs if port.role == "state"}
    tensors = {
        repr(key): draft.initial[key]
        for key, held in draft.model.held.items()
        if key in used or held.kind != "attribute"
    }
    for number, tensor in enumerate(draft.constants.originals, 1):
        tensors[f"the outside tensor {number} (of shape {list(tensor.shape)}, in a closure or a list, say)"] = tensor
    shared_memory.require_apart(tensors, {repr(key) for key in changing})


def _capture(
    request: BuildRequest, plan: UpdatePlan, draft: ArtifactDraft, differentiable: Collection[str]
) -> tuple[Traced, UpdatePlan, Probe]:
    seen = probe(request.checked_call, differentiable)
    tangents = [key for key, tensor in seen.outputs.items() if tensor.requires_grad] if plan.is_stage else []
    if plan.is_stage and not tangents:
        raise BuildError("None of the stage's outputs needs a gradient, so there is no backward pass to build.")
    traced, static = traced_with_fallback(request, draft, plan.trained, differentiable, tangents)
    _require_own_memory(draft, traced)
    reached = {port.key for port in traced.graph.outputs if port.role == "gradient"}
    draft.untrained = advice.untrained(request.model_call.model, plan, traced.graph, seen.listed)
    if not reached:
        reasons = some((f"{key}: {why}" for key, why in draft.untrained.items()), 3)
        raise BuildError(f"There is nothing to train: no parameter gets a gradient from the loss ({reasons}).")
    draft.warnings += seen.warnings + [static] * bool(static) + advice.about_gradients(draft.untrained)
    traced.signature = msgspec.structs.replace(traced.signature, static_note=static)
    return traced, plan.only(reached), seen


def _stage_graphs(joint: Graph, writing: dict[str, Graph], recompute: bool) -> tuple[Graph, dict[str, Graph]]:
    """The two halves joined again for the check, and the entry points."""
    forward, backward = partition.split(joint, cheapest_to_recompute(joint) if recompute else ())
    graphs = {
        "forward": edit.compose(forward, writing["after_forward"]),
        "backward": edit.compose(backward, writing["after_backward"]),
        "flush": writing["flush"],
    }
    whole = edit.compose(forward, backward, consumed=("saved",))
    return whole, graphs


def add_training(
    request: BuildRequest,
    plan: UpdatePlan,
    draft: ArtifactDraft,
    differentiable: Collection[str] = (),
    recompute: bool = False,
) -> tuple[UpdatePlan, Verification, State]:
    """Returns the plan for the parameters that get a gradient, what was checked, and a state in mid-training."""
    wanted = plan.trained
    traced, plan, seen = _capture(request, plan, draft, differentiable)
    roles = ("loss", "gradient", "pending", *["output"] * (request.keep_outputs or plan.is_stage))
    joint, signature = entries.finished(traced, roles)
    if request.memory_budget:
        joint = within_budget(joint, example_dims(signature), request.memory_budget)
    draft.initial |= initial_state(plan, draft.initial)
    pending = [port.key for port in joint.outputs if port.role == "pending"]
    kinds = ["after_forward", "after_backward"] if plan.is_stage else ["update"]
    writing = {
        kind: update_graph(kind, plan, draft.initial, pending, draft.constants)
        for kind in kinds + ["flush"] * plan.accumulates
    }
    if plan.is_stage:
        joint, draft.graphs = _stage_graphs(joint, writing, recompute)
    else:
        draft.graphs = {"step": edit.compose(joint, writing["update"]), "gradients": joint, **writing}

    graphs = draft.graphs | {"gradients": joint}
    check = EagerCheck(draft, graphs, signature, request.checked_call, plan, wanted, differentiable)
    comparison, rows = check.comparison, as_arrays(traced.example)
    against: Any = "program" if request.source.program is not None and request.reference is None else "model"
    with check.refusing(f"The graph does not train as the {against} does", seen.changed, request.reference is not None):
        example = batches.resampled(comparison.subject, rows, example_dims(signature))
        state = trials.check_training(comparison, [example], fewest_rows=False)
        small = SmallSizes(comparison, "gradients", state, rows)
        draft.signatures["train"] = small.settled_signature(traced.floors, request.unverifiable(signature))
    return plan, Verification(against, comparison.steps, tuple(comparison.sizes), "", comparison.needed_float64), state
