"""Running the model eagerly before it is traced, to find what a trace would silently turn into a constant."""

import contextlib
import functools
import random
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from trainexport._torch import autograd, patches, tracing
from trainexport.capture import failures, losses
from trainexport.capture.batch import Tensors, tensors_of
from trainexport.capture.mends import cond
from trainexport.capture.model_call import ModelCall
from trainexport.capture.probing import carried_state, safeguards
from trainexport.capture.python_state.data import GeneratorState
from trainexport.capture.python_state.snapshot import Snapshot
from trainexport.errors import BuildError, some


@dataclass
class Probe:
    """What the eager calls showed. ``outputs`` are empty tensors that say which outputs need a gradient.

    ``listed`` has the parameters behind tensors that a custom Function got inside a list, with its name.
    ``changed`` names, in words, each piece of Python-side state that was seen to change. A cache that has settled
    after one call, and that was shown to change no result, is left out.
    ``objection`` is set if the model carries state in Python, and ``doubts`` are warnings that it may.
    """

    outputs: Tensors = field(default_factory=dict)
    listed: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    objection: BuildError | None = None
    doubts: list[str] = field(default_factory=list)


def _watching_functions(model_call: ModelCall, listed: dict[str, str]) -> contextlib.AbstractContextManager[object]:
    key_of = {id(held.tensor): key for key, held in model_call.model.held.items()}

    def watch(function: type, arguments: list[object]) -> None:
        hidden = tensors_of([each for each in arguments if not isinstance(each, Tensor)], "")
        behind = cond.leaves_behind([tensor for tensor in hidden.values() if tensor.requires_grad])
        listed.update((key_of[id(leaf)], function.__name__) for leaf in behind if id(leaf) in key_of)

    return autograd.watching_functions(watch)


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """For an eager run of the example: a failure is the model's own."""
    try:
        yield
    except BuildError:
        raise
    except Exception as error:
        if tracing.is_from_control_flow(error):
            raise failures.explain_trace(error, "") from error
        raise failures.fails_in_eager("the model", error) from error


def _forward(model_call: ModelCall, batch: Tensors, differentiable: Collection[str]) -> tuple[Tensor | None, object]:
    with explained():
        given = {key: tensor.detach().requires_grad_(key in differentiable).clone() for key, tensor in batch.items()}
        return model_call.run(given)


def results_of(loss: Tensor | None, output: object) -> list[Tensor]:
    """The tensors that a backward pass starts from: the loss, or a stage's outputs."""
    return list(tensors_of(output).values()) if loss is None else [loss]


def _backward(model_call: ModelCall, results: list[Tensor]) -> None:
    """The graph is retained, so that a model which keeps a part of it for the next call is refused for just that."""
    model_call.model.clear_gradients()
    roots = [tensor for tensor in results if tensor.requires_grad]
    if roots and not model_call.model.is_evaluating:
        with explained():
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots], retain_graph=True)


def _step(model_call: ModelCall, differentiable: Collection[str], batch: Tensors) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]):
        results = results_of(*_forward(model_call, batch, differentiable))
        _backward(model_call, results)
    return results


def _python_generators(snapshot: Snapshot) -> list[GeneratorState]:
    """A draw from a ``torch.Generator`` is an operator, and is refused when it is traced."""
    generators = [each.generator for each in snapshot.generators if not isinstance(each.generator, torch.Generator)]
    return [GeneratorState(generator) for generator in (random, np.random, *generators)]


def _drawing_line(model_call: ModelCall, snapshot: Snapshot) -> str:
    """Where the model first draws from one of Python's generators, found by running it again line by line."""
    snapshot.restore()
    generators = _python_generators(snapshot)
    with patches.following_lines(failures.is_users, lambda: any(each.has_changed() for each in generators)) as lines:
        _step(model_call, (), model_call.batch.tensors)
    return f" at {lines[-1]}" if lines else ""


def _about_outsiders(snapshot: Snapshot) -> list[str]:
    """Parameters that the backward pass reached, and that are not the model's."""
    reached = [key for key, each in snapshot.tensors.items() if each.tensor.is_leaf and each.tensor.grad is not None]
    if not reached:
        return []
    places = [snapshot.walk.places[key] for key in reached]
    remedy = "To train that, register it in the model, as an attribute or in an nn.ModuleList or nn.ParameterList."
    if any(place.owner == "the loss" for place in places):
        remedy = carried_state.MOVE_THE_LOSS
    return [
        f"A gradient reaches {some(places, 3)}, which is not among the model's parameters and so stays "
        f"constant. If you mean that, call requires_grad_(False) on it. {remedy}"
    ]


def _first_call(model_call: ModelCall, differentiable: Collection[str]) -> Probe:
    found = Probe()
    with torch.random.fork_rng(devices=[]):
        with _watching_functions(model_call, found.listed):
            loss, output = _forward(model_call, model_call.batch.tensors, differentiable)
        if loss is not None and not loss.isfinite():
            raise BuildError(
                f"The loss of the example is {loss.item()}, so nothing could be checked. Use another batch."
            )
        with failures.tolerated(BuildError, "The eager backward pass"):  # the trace, which comes next, knows why
            _backward(model_call, results_of(loss, output))
    found.outputs = {k: t.new_empty(0).requires_grad_(t.requires_grad) for k, t in tensors_of(output).items()}
    found.warnings = losses.doubts(model_call.loss, output)
    return found


def probe(model_call: ModelCall, differentiable: Collection[str]) -> Probe:
    """Call the model, and refuse what a graph could not keep. The model must be borrowed: its buffers change."""
    with safeguards.untouched(model_call) as start, cond.as_branch():
        generators = _python_generators(start)
        found = _first_call(model_call, differentiable)
        if resized := model_call.model.resized_buffers():
            raise BuildError(
                f"The model's first call resizes {some(resized, 3)}, as a quantisation observer's does, and state must "
                "keep its shape. Call the model once on a batch, then build."
            )
        if any(generator.has_changed() for generator in generators):
            raise BuildError(
                f"The model draws from Python's or NumPy's random generator{_drawing_line(model_call, start)}, "
                "and a graph would keep one draw for ever. Draw with torch (torch.rand and torch.where), or turn that "
                "feature off (layerdrop and mask_time_prob in a Hugging Face config)."
            )
        found.warnings += _about_outsiders(start)
        if start.has_changed():
            inquiry = carried_state.StateInquiry(
                model_call, functools.partial(_step, model_call, differentiable), start
            )
            try:
                inquiry.judge()
            except carried_state.CarriedState as objection:
                found.objection = objection
            found.changed, found.doubts = inquiry.changed, inquiry.doubts
            found.warnings += inquiry.warnings
    model_call.model.clear_gradients()
    return found


def example_loss(model_call: ModelCall, weights: Mapping[str, Tensor]) -> float | None:
    """The loss in eager, from these weights and with the same draws each time."""
    model_call.model.load(weights)
    with safeguards.untouched(model_call), cond.as_branch(), torch.random.fork_rng(devices=[]):
        loss, _ = _forward(model_call, model_call.batch.tensors, ())
    return None if loss is None else loss.item()


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    """Leave the generators of torch, Python and NumPy as they are, and start torch's from a fixed point."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            patches.seed_cpu_generator(0)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
