"""Capturing and checking ``evaluate`` and ``predict``. A model that cannot give them still trains."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from trainexport.builder import entries
from trainexport.builder.attempts import best_attempt
from trainexport.builder.draft import ArtifactDraft
from trainexport.builder.eager_check import EagerCheck
from trainexport.builder.request import BuildRequest
from trainexport.builder.routine_check import RoutineCheck
from trainexport.builder.training import Training
from trainexport.capture.decisions.decider import Lessons
from trainexport.capture.failures import without_paths
from trainexport.capture.model import Model
from trainexport.capture.other_form import matching_keys, rekeyed
from trainexport.capture.paths.explore import Explorer
from trainexport.capture.prediction import prediction
from trainexport.capture.probing.probe import Probe, probe
from trainexport.capture.programs import eval_mode
from trainexport.capture.routines import ModelRoutine
from trainexport.capture.sources import open_source
from trainexport.capture.traced import Traced
from trainexport.errors import BuildError
from trainexport.verify.sides import StateArrays


@contextlib.contextmanager
def _in_eval_mode(model: Model) -> Iterator[None]:
    with model.restoring():
        with model.guarded():
            model.module.eval()
        yield


def _add(request: BuildRequest, training: Training, *, derived: bool) -> None:
    """Add both entry points. ``request`` has the model in eval mode, which is ``derived`` if we edited a program."""
    seen = probe(request.checked_call, ())
    is_same_model = request.model_call.model is training.draft.model
    groups = training.captured.model[0].groups if is_same_model else ()
    if seen.objection and not groups:
        raise seen.objection

    def attempt(lessons: Lessons) -> ArtifactDraft:
        draft = training.draft.copy()
        explorer = (
            training.captured.explorer if groups else Explorer(request.model_call.model, draft.constants, lessons)
        )
        explorer.lessons = lessons
        routine = request.routine(None, groups)
        _add_traced(request, draft, (routine, explorer.capture(routine)[0]), seen, training.state, derived=derived)
        return draft

    vars(training.draft).update(vars(best_attempt(attempt, lambda draft: [draft.signatures["evaluate"]])))


def _add_traced(
    request: BuildRequest,
    draft: ArtifactDraft,
    captured: tuple[ModelRoutine, Traced],
    seen: Probe,
    trained_state: StateArrays,
    *,
    derived: bool,
) -> None:
    model, (routine, traced) = request.model_call.model, captured
    draft.add_objects(routine.groups, [traced.graph])
    if derived:
        changes = any(port.role == "pending" for port in traced.graph.outputs)
        eval_mode.require_inert(changes, any(node.op == "trainexport.random_key" for node in traced.graph.nodes))
    matching_keys(draft.model, model, "eval_source")  # it refuses a model that lacks a parameter
    traced.graph = rekeyed(traced.graph, model, matching_keys(model, draft.model, "source"), draft.constants)
    whole, signature = entries.finished(traced, ("loss", "output"))
    settled = EagerCheck(draft, {"evaluate": whole}, signature, request, captured, seen).evaluation(trained_state)
    if model is draft.model and len(traced.paths) > 1:
        RoutineCheck(draft, "evaluate", routine, traced, draft.trained, 0).paths(trained_state)
    draft.add_paths("evaluate", traced)
    note = draft.signatures["train"].static_note
    traced.signature = msgspec.structs.replace(
        traced.signature, dims=settled.dims, constraints=settled.constraints, static_note=note
    )
    roles = ["loss", "output"] if request.options["outputs"] else ["loss"]
    draft.graphs["evaluate"], draft.signatures["evaluate"] = entries.finished(traced, roles)
    try:
        predicting = prediction(traced, loss_is_output=request.model_call.loss is None)
    except BuildError as error:
        draft.unavailable["predict"] = str(error)
    else:
        draft.graphs["predict"], draft.signatures["predict"] = entries.finished(predicting, ("output",))


def _from_second_source(request: BuildRequest, source: object, training: Training, *, derived: bool = False) -> bool:
    """Evaluate with a program or module other than the one that trains. Returns whether its source code was found."""
    second = open_source(source, request.source.args, request.source.kwargs, like=training.draft.model)
    complete = eval_mode.switch_to_eval(second.model.module) if derived else True
    axes = second.axes(request.model_call.batch, None) if second.program is not None else request.axes
    request = replace(request, source=second, model_call=replace(request.model_call, model=second.model), axes=axes)
    with second.model.borrowed(), contextlib.ExitStack() as modes:
        if second.program is None:
            modes.enter_context(_in_eval_mode(second.model))
        if request.reference is not None:
            modes.enter_context(_in_eval_mode(request.reference))
        _add(request, training, derived=derived)
    return complete


def add_evaluation(request: BuildRequest, training: Training) -> str:
    """Returns where eval mode came from, for the manifest. It is checked from a state whose statistics have moved."""
    draft = training.draft
    if request.options["eval_source"] is not None:
        try:
            _from_second_source(request, request.options["eval_source"], training)
        except BuildError as error:
            raise BuildError(f"Cannot use eval_source: {error}") from error
        return "from eval_source"
    try:
        if request.source.program is None:
            with _in_eval_mode(request.model_call.model):
                _add(request, training, derived=False)
            return "from the model in eval mode"
        if request.reference is not None:
            _from_second_source(replace(request, reference=None), request.reference.module, training)
            return "from the reference in eval mode"
        if _from_second_source(request, request.source.program, training, derived=True):
            return "derived from the program"
    except BuildError as error:
        draft.unavailable |= dict.fromkeys(("evaluate", "predict"), without_paths(str(error)))
        return "unavailable"
    draft.warnings.append(
        "Eval mode was derived by turning off dropout and batch statistics. The model's source was not found, so a "
        "branch of its own on self.training would be missed. If it has one, pass eval_source=."
    )
    return "derived from the program, without its source"
