"""Capturing and checking ``evaluate`` and ``predict``. A model that cannot give them still trains."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from trainexport.builder import entries
from trainexport.builder.draft import ArtifactDraft
from trainexport.builder.eager_check import EagerCheck, matching_keys
from trainexport.builder.sources import open_source
from trainexport.builder.training import BuildRequest, traced_with_fallback
from trainexport.capture import program_eval
from trainexport.capture.failures import without_paths
from trainexport.capture.model import Model
from trainexport.capture.probe import probe
from trainexport.errors import BuildError
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Input
from trainexport.verify import trials
from trainexport.verify.sides import State
from trainexport.verify.small_sizes import SmallSizes
from trainexport.verify.tensors import as_arrays


@contextlib.contextmanager
def _in_eval_mode(model: Model) -> Iterator[None]:
    with model.restoring():
        model.module.eval()
        yield


def _rekeyed(graph: Graph, keys: dict[str, str], model: Model, draft: ArtifactDraft) -> Graph:
    """A graph over another form of the model, reading the artifact's state. What only that form holds is a constant."""
    inputs: dict[tuple[str, str], Input] = {}
    same = {}
    for port in graph.inputs:
        if port.role == "state" and port.key in model.held:
            port = msgspec.structs.replace(
                port, key=keys.get(port.key) or draft.constants.key(model.held[port.key].tensor)
            )
        if (first := inputs.setdefault((port.role, port.key), port)) is not port:
            same[port.value.name] = first.value.name
    nodes = tuple(edit.redirect(node, same) for node in graph.nodes)
    return Graph(tuple(inputs.values()), nodes, edit.redirect_outputs(graph.outputs, same))


def _add(request: BuildRequest, draft: ArtifactDraft, trained_state: State, derived: bool) -> None:
    """``request`` has the model in eval mode."""
    model, seen = request.model_call.model, probe(request.checked_call, ())
    traced, _ = traced_with_fallback(request, draft, None)
    if derived:
        changes = any(port.role == "pending" for port in traced.graph.outputs)
        program_eval.require_inert(changes, any(node.op == "trainexport.random_key" for node in traced.graph.nodes))
    matching_keys(draft.model, model, "eval_source")
    traced.graph = _rekeyed(traced.graph, matching_keys(model, draft.model, "source"), model, draft)
    whole, signature = entries.finished(traced, ("loss", "output"))
    check, rows = EagerCheck(draft, {"evaluate": whole}, signature, request.checked_call), as_arrays(traced.example)
    with check.refusing("in eval mode the graph differs from the model", seen.changed, request.reference is not None):
        trials.check_inference(check.comparison, "evaluate", trained_state, rows)
        if request.reference is not None or request.source.program is None:
            check.require_plain_switch(trained_state, rows)
        small = SmallSizes(check.comparison, "evaluate", trained_state, rows)
        settled = small.settled_signature(traced.floors, request.unverifiable(signature))
    note = draft.signatures["train"].static_note
    traced.signature = msgspec.structs.replace(
        traced.signature, dims=settled.dims, constraints=settled.constraints, static_note=note
    )
    draft.graphs["evaluate"], draft.signatures["evaluate"] = entries.finished(
        traced, ("loss", *["output"] * request.keep_outputs)
    )
    try:
        predicting = entries.prediction(traced, loss_is_output=request.model_call.loss is None)
    except BuildError as error:
        draft.unavailable["predict"] = str(error)
    else:
        draft.graphs["predict"], draft.signatures["predict"] = entries.finished(predicting, ("output",))


def _from_second_source(
    request: BuildRequest, source: Any, draft: ArtifactDraft, state: State, derived: bool = False
) -> bool:
    """Evaluate with a program or module other than the one that trains. Returns whether its source code was found."""
    second = open_source(source, request.source.args, request.source.kwargs, draft.model)
    complete = program_eval.switch_to_eval(second.model.module) if derived else True
    axes = second.axes(request.model_call.batch, None) if second.program is not None else request.axes
    request = replace(request, source=second, model_call=replace(request.model_call, model=second.model), axes=axes)
    with second.model.borrowed(), contextlib.ExitStack() as modes:
        for model in (None if second.program is not None else second.model, request.reference):
            if model is not None:
                modes.enter_context(_in_eval_mode(model))
        _add(request, draft, state, derived)
    return complete


def add_evaluation(request: BuildRequest, draft: ArtifactDraft, eval_source: Any, state: State) -> str:
    """Returns where eval mode came from, for the manifest. ``state`` has been trained, so its statistics have moved."""
    if eval_source is not None:
        try:
            _from_second_source(request, eval_source, draft, state)
        except BuildError as error:
            raise BuildError(f"Cannot use eval_source: {error}") from error
        return "from eval_source"
    try:
        if request.source.program is None:
            with _in_eval_mode(request.model_call.model):
                _add(request, draft, state, derived=False)
            return "from the model in eval mode"
        if request.reference is not None:
            _from_second_source(replace(request, reference=None), request.reference.module, draft, state)
            return "from the reference in eval mode"
        if _from_second_source(request, request.source.program, draft, state, derived=True):
            return "derived from the program"
    except BuildError as error:
        draft.unavailable |= dict.fromkeys(("evaluate", "predict"), without_paths(str(error)))
        return "unavailable"
    draft.warnings.append(
        "Eval mode was derived by turning off dropout and batch statistics. The model's source was not found, so a "
        "branch of its own on self.training would be missed. If it has one, pass eval_source=."
    )
    return "derived from the program, without its source"
