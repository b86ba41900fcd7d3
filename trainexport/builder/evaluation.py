"""Capturing and checking ``evaluate`` and ``predict``. A model that cannot give them still trains."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from trainexport.artifact import edit
from trainexport.artifact.graph import Graph, Input
from trainexport.builder import entries
from trainexport.builder.capture import program_eval
from trainexport.builder.capture.failures import without_paths
from trainexport.builder.capture.model import Model
from trainexport.builder.capture.probe import probe
from trainexport.builder.draft import Draft
from trainexport.builder.eager_check import EagerCheck, matching_keys
from trainexport.builder.sources import open_source
from trainexport.builder.training import Job, traced_with_fallback
from trainexport.errors import BuildError
from trainexport.verify import trials
from trainexport.verify.sides import State
from trainexport.verify.small_sizes import SmallSizes
from trainexport.verify.tensors import as_arrays


@contextlib.contextmanager
def _in_eval_mode(model: Model) -> Iterator[None]:
    with model.restoring():
        model.module.eval()
        yield


def _rekeyed(graph: Graph, keys: dict[str, str], model: Model, draft: Draft) -> Graph:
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


def _add(job: Job, draft: Draft, trained_state: State, derived: bool) -> None:
    """``job`` has the model in eval mode."""
    model, seen = job.task.model, probe(job.checked_task, ())
    traced, _ = traced_with_fallback(job, draft, None)
    if derived:
        changes = any(port.role == "pending" for port in traced.graph.outputs)
        program_eval.require_inert(changes, any(node.op == "trainexport.random_key" for node in traced.graph.nodes))
    matching_keys(draft.model, model, "eval_source")
    traced.graph = _rekeyed(traced.graph, matching_keys(model, draft.model, "source"), model, draft)
    whole, signature = entries.finished(traced, ("loss", "output"))
    check, rows = EagerCheck(draft, {"evaluate": whole}, signature, job.checked_task), as_arrays(traced.example)
    with check.refusing("in eval mode the graph differs from the model", seen.changed, job.reference is not None):
        trials.check_inference(check.comparison, "evaluate", trained_state, rows)
        if job.reference is not None or job.source.program is None:
            check.require_plain_switch(trained_state, rows)
        small = SmallSizes(check.comparison, "evaluate", trained_state, rows)
        settled = small.settled_signature(traced.floors, job.unverifiable(signature))
    note = draft.signatures["train"].static_note
    traced.signature = msgspec.structs.replace(
        traced.signature, dims=settled.dims, constraints=settled.constraints, static_note=note
    )
    draft.graphs["evaluate"], draft.signatures["evaluate"] = entries.finished(
        traced, ("loss", *["output"] * job.keep_outputs)
    )
    try:
        predicting = entries.prediction(traced, loss_is_output=job.task.loss is None)
    except BuildError as error:
        draft.unavailable["predict"] = str(error)
    else:
        draft.graphs["predict"], draft.signatures["predict"] = entries.finished(predicting, ("output",))


def _from_second_source(job: Job, source: Any, draft: Draft, state: State, derived: bool = False) -> bool:
    """Evaluate with a program or module other than the one that trains. Returns whether its source code was found."""
    second = open_source(source, job.source.args, job.source.kwargs, draft.model)
    complete = program_eval.switch_to_eval(second.model.module) if derived else True
    axes = second.axes(job.task.batch, None) if second.program is not None else job.axes
    job = replace(job, source=second, task=replace(job.task, model=second.model), axes=axes)
    with second.model.borrowed(), contextlib.ExitStack() as modes:
        for model in (None if second.program is not None else second.model, job.reference):
            if model is not None:
                modes.enter_context(_in_eval_mode(model))
        _add(job, draft, state, derived)
    return complete


def add_evaluation(job: Job, draft: Draft, eval_source: Any, state: State) -> str:
    """Returns where eval mode came from, for the manifest. ``state`` has been trained, so its statistics have moved."""
    if eval_source is not None:
        try:
            _from_second_source(job, eval_source, draft, state)
        except BuildError as error:
            raise BuildError(f"Cannot use eval_source: {error}") from error
        return "from eval_source"
    try:
        if job.source.program is None:
            with _in_eval_mode(job.task.model):
                _add(job, draft, state, derived=False)
            return "from the model in eval mode"
        if job.reference is not None:
            _from_second_source(replace(job, reference=None), job.reference.module, draft, state)
            return "from the reference in eval mode"
        if _from_second_source(job, job.source.program, draft, state, derived=True):
            return "derived from the program"
    except BuildError as error:
        draft.unavailable |= dict.fromkeys(("evaluate", "predict"), without_paths(str(error)))
        return "unavailable"
    draft.warnings.append(
        "Eval mode was derived by turning off dropout and batch statistics. The model's source was not found, so a "
        "branch of its own on self.training would be missed. If it has one, pass eval_source=."
    )
    return "derived from the program, without its source"
