"""A model's graph as the capture gives it, without the rest of a build."""

from trainexport.capture.decisions.decider import Lessons
from trainexport.capture.paths.explore import Explorer
from trainexport.capture.routines import ModelRoutine


def trace(call, axes, constants, trained, differentiable=()):
    routine = ModelRoutine(
        call=call, model=call.model, batch=call.batch, axes=axes, trained=trained, differentiable=differentiable
    )
    return Explorer(call.model, constants, Lessons("none")).capture(routine)[0]
