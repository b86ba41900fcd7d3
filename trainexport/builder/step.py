"""``build_step``: the user's own loop body, captured, checked and written."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from msgspec.structs import replace

from trainexport import progress
from trainexport.artifact.manifest import Group, Recipe, Verification
from trainexport.artifact.reader import StrPath
from trainexport.builder import cuda_code, entries, freezing, methods, stages
from trainexport.builder.attempts import best_attempt
from trainexport.builder.draft import ArtifactDraft
from trainexport.builder.finishing import backends_asked_for, finish, staging
from trainexport.builder.routine_check import RoutineCheck
from trainexport.capture import shared_memory
from trainexport.capture.decisions.decider import Lessons
from trainexport.capture.frozen import torchao_weights
from trainexport.capture.model import Model
from trainexport.capture.paths.explore import Explorer
from trainexport.capture.running.eager import rehearse
from trainexport.capture.variables.group import ObjectGroup
from trainexport.capture.variables.keys import parameter_groups
from trainexport.capture.variables.sparse import dense_within
from trainexport.errors import BuildError
from trainexport.method import Method
from trainexport.objects.modules import gathered
from trainexport.recipe.optimizers import recorded_options
from trainexport.recipe.options import StepOptions, checked, taking_options


@taking_options(StepOptions)
def build_step(
    step: Callable[..., Any],
    out: StrPath,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[StepOptions],
) -> Path:
    """Export the body of your own training loop as an artifact, once it has matched eager PyTorch.

    The function may do whatever a loop does: any number of backward passes, optimizer and scheduler steps, moving
    averages, counters and branches. ``load`` opens the artifact, and ``Trainer.step`` then does what the function does.
    The objects in ``state`` and the global random generators are left as they were.

    Args:
        step: The function. What it returns becomes each step's ``outputs``, with numbers as scalar tensors.
        out: The folder to write, as for ``build``.
        args: Its positional arguments for one example batch. Only tensors may differ in later calls.
        kwargs: Its keyword arguments for that batch.
        state: A dict, by any names, of all that the step keeps between calls: modules, optimizers, schedulers, tensors,
            and dicts, lists or plain objects that hold those or Python numbers.
        methods: A ``Method`` for each further function that the artifact should have, by name.
        frozen: How to store the matrices that no call changes, as for ``build``.
        dynamic_shapes: The axes of the step's arguments whose size may change, as for ``build``.
        onnx: If true, also write the graphs in ONNX.
        native: If true, also compile the step for this kind of machine.

    Returns:
        The folder ``out``.

    Raises:
        BuildError: An argument is not valid, the step changes something that is not under ``state``, it cannot be
            traced, or its graph does not do what it does. The message names the cause, and ``out`` is left as it was.
    """
    chosen = checked(options, StepOptions, "build_step")
    state = chosen["state"]
    if not isinstance(state, dict) or not state or not all(isinstance(name, str) for name in state):
        raise BuildError(
            'Expected state to be a dict of all that the step keeps, as in {"model": model, "optimizer": optimizer}.'
        )
    functions = {"step": Method(step, args or (), kwargs, chosen["dynamic_shapes"])}
    functions |= methods.checked_methods(chosen["methods"])
    added_backends = backends_asked_for(chosen)
    module = gathered(state)
    with (
        staging(out, stages.listed(added_backends, evaluates=False)) as folder,
        dense_within(state),
        torchao_weights.as_plain(module) as quantised,
    ):
        model = Model(module, with_attributes=False)

        def capture() -> tuple[ArtifactDraft, Recipe, Verification]:
            start = ArtifactDraft.of(model)
            group = ObjectGroup("state", state, model.names())  # before borrowing, which puts the gradients aside
            with model.borrowed():
                return best_attempt(
                    lambda lessons: _capture(start.copy(), group, functions, chosen["frozen"], lessons),
                    lambda found: found[0].signatures.values(),
                )

        optimized, given = _optimized(model, state), [model.tensors(), args, kwargs]
        draft, recipe, verification = freezing.with_frozen_weights(
            model, optimized, chosen["frozen"], quantised, lambda: cuda_code.capture_for_its_device(capture, given)
        )
        finish(folder, draft, recipe, verification, added_backends)
    return Path(out)


def _optimized(model: Model, state: dict[str, Any]) -> set[str]:
    """The parameters that need a gradient, and that an optimizer holds unless there is none."""
    groups = parameter_groups(ObjectGroup("state", state, model.names()).optimizers)
    held = {id(tensor) for _, options in groups for tensor in options["params"]}
    wanted = {key: each.tensor for key, each in model.held.items() if each.tensor.requires_grad}
    return {key for key, tensor in wanted.items() if id(tensor) in held or not held}


def _capture(
    draft: ArtifactDraft, group: ObjectGroup, functions: Mapping[str, Method], frozen: str | None, lessons: Lessons
) -> tuple[ArtifactDraft, Recipe, Verification]:
    routines = {entry: methods.as_routine(entry, each, draft.model, [group]) for entry, each in functions.items()}
    methods.rehearse_methods((each for entry, each in routines.items() if entry != "step"), draft)
    rehearse(routines["step"], draft.initial)
    progress.enter(stages.TRACING)
    captured = dict(
        zip(routines, Explorer(draft.model, draft.constants, lessons).capture(*routines.values()), strict=True)
    )
    draft.add_objects([group], [traced.graph for traced in captured.values()])
    for entry, traced in captured.items():
        shared_memory.require_own_memory(traced, draft.model, draft.initial, draft.constants.originals)
        draft.graphs[entry], _ = entries.whole(traced, is_step=entry == "step")
    step, traced = routines.pop("step"), captured.pop("step")
    recipe = _recipe(draft, group, traced.written)
    progress.enter(stages.CHECKING)
    check = RoutineCheck(draft, "step", step, traced, draft.trained, len(recipe.groups))
    signature, later = check.all()
    draft.signatures["train"] = replace(signature, static_note=step.static_note)
    draft.add_paths("train", traced)
    draft.warnings += [each.static_warning for each in (step, *routines.values()) if each.static_warning]
    pairs = {entry: (routines[entry], captured[entry]) for entry in routines}
    methods.add_methods(draft, pairs, later, draft.trained, len(recipe.groups))
    draft.unavailable |= dict.fromkeys(
        ("evaluate", "predict"), "it is your own step. Give build_step a method for that."
    )
    draft.unavailable["gradients"] = "it is your own step, which may take any number of them."
    draft.warnings += freezing.about_rounding(draft.model, frozen, check.example_loss)
    done = check.comparison
    return draft, recipe, Verification("model", done.steps, tuple(done.sizes), "unavailable", done.needed_float64)


def _recipe(draft: ArtifactDraft, group: ObjectGroup, written: Collection[str]) -> Recipe:
    """It also notes in the draft which parameters are trained. Without an optimizer, all are that the step changes."""
    parameters = {key: held.tensor for key, held in draft.model.held.items() if held.kind == "parameter"}
    groups = []
    for optimizer, options in parameter_groups(group.optimizers):
        keys = [group.names[id(tensor)] for tensor in options["params"] if group.names.get(id(tensor)) in written]
        groups.append(Group(type(optimizer).__name__, recorded_options(optimizer, options), dict.fromkeys(keys, 0)))
    optimized = {key for each in groups for key in each.parameters}
    draft.trained = [key for key in parameters if key in written and (key in optimized or not groups)]
    draft.add_rates(len(groups))
    for key in parameters.keys() - set(draft.trained):
        if key in written:
            draft.untrained[key] = "changed by the step, in no optimizer"
        else:
            draft.untrained[key] = "never updated" if parameters[key].requires_grad else "frozen"
    return Recipe("the step's own", tuple(groups))
