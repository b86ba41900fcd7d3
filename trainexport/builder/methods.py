"""The user's own functions as routines, and adding methods to a draft."""

import re
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from trainexport.artifact.manifest import METHOD, METHOD_NAME
from trainexport.builder.draft import ArtifactDraft
from trainexport.builder.routine_check import RoutineCheck
from trainexport.capture import failures, shapes
from trainexport.capture.batch import Batch, as_arguments
from trainexport.capture.model import Model
from trainexport.capture.routines import FunctionRoutine
from trainexport.capture.running.eager import rehearse
from trainexport.capture.traced import Traced
from trainexport.capture.variables.group import ObjectGroup
from trainexport.errors import BuildError
from trainexport.method import Method
from trainexport.verify.sides import StateArrays


def checked_methods(methods: object) -> dict[str, Method]:
    """The methods by the names of their entry points."""
    if not isinstance(methods, Mapping | None):
        raise BuildError(f"Expected methods to be a dict of trainexport.Method, and found a {type(methods).__name__}.")
    found: dict[str, Method] = {}
    for name, method in (methods or {}).items():
        if not isinstance(name, str) or not re.fullmatch(METHOD_NAME, name):
            raise BuildError(
                f"Expected a method's name to be ASCII letters, digits and underscores, and found {name!r}."
            )
        if f"{METHOD}{name}".lower() in map(str.lower, found):
            raise BuildError(f"Two methods differ only in case from {name!r}, and so would their files.")
        if not isinstance(method, Method):
            raise BuildError(
                f"Expected the method {name!r} to be a trainexport.Method(function, args=(...)), and found a "
                f"{type(method).__name__}."
            )
        found[METHOD + name] = method
    return found


def as_routine(entry: str, method: Method, model: Model, groups: Sequence[ObjectGroup]) -> FunctionRoutine:
    title = "the step" if entry == "step" else f"the method {entry.removeprefix(METHOD)!r}"
    if not callable(method.function):
        raise BuildError(f"Expected {title} to be a function, and found a {type(method.function).__name__}.")
    declared = getattr(method.function, "forward", method.function)  # a module's own takes anything
    batch = Batch(declared, *as_arguments(method.args, method.kwargs), None, by_name=False, title=title)
    flexible = method.dynamic_shapes is None
    axes = shapes.batch_axes(batch.tensors) if flexible else shapes.declared_axes(batch, method.dynamic_shapes)
    return FunctionRoutine(
        title=title, function=method.function, model=model, batch=batch, axes=axes, flexible=flexible, groups=groups
    )


def rehearse_methods(routines: Iterable[FunctionRoutine], draft: ArtifactDraft) -> None:
    """It only saves traces. A method may need a later state, and its trace explains any other failure."""
    for routine in routines:
        with failures.tolerated(BuildError, f"Rehearsing {routine.title}"):
            rehearse(routine, draft.initial)
    draft.model.load(draft.initial)


def add_methods(
    draft: ArtifactDraft,
    captured: Mapping[str, tuple[FunctionRoutine, Traced]],
    state: StateArrays,
    trained: list[str],
    groups: int,
) -> None:
    """Check each method from a state in mid-training."""
    for entry, (routine, traced) in captured.items():
        signature, _ = RoutineCheck(draft, entry, routine, traced, trained, groups).all(state)
        draft.signatures[entry] = replace(signature, static_note=routine.static_note)
        draft.add_paths(entry, traced)
