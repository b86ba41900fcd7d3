"""Running the model eagerly before it is traced, to find what a trace would silently turn into a constant."""

import contextlib
import random
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from trainexport.builder.capture import failures, losses, python_state
from trainexport.builder.capture.batch import Tensors, describe
from trainexport.builder.capture.encode import place
from trainexport.builder.capture.task import Task
from trainexport.errors import BuildError, first_line


@dataclass
class Probe:
    """``listed`` has the parameters behind tensors that a custom Function got inside a list, with its name.

    ``changed`` names, in words, each piece of Python-side state that was seen to change.
    """

    outputs: Tensors = field(default_factory=dict)
    listed: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)


def _generator_states(task: Task) -> list[Any]:
    held = [value for layer in task.model.module.modules() for value in vars(layer).values()]
    states: list[Any] = [each.getstate() for each in (random, *held) if each is random or type(each) is random.Random]
    states += [repr(each.bit_generator.state) for each in held if isinstance(each, np.random.Generator)]
    legacy = (
        each.get_state() for each in (np.random, *held) if each is np.random or isinstance(each, np.random.RandomState)
    )
    return states + [(state[1].tobytes(), *state[2:]) for state in legacy]  # type: ignore[index]


def _leaves(tensors: list[Tensor]) -> Iterator[Tensor]:
    yield from (tensor for tensor in tensors if tensor.grad_fn is None)
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if hasattr(node, "variable"):
            yield node.variable
        fresh = {following for following, _ in node.next_functions if following} - seen
        seen |= fresh
        waiting += fresh


def _watching_functions(task: Task, listed: dict[str, str]) -> Any:
    key_of = {id(held.tensor): key for key, held in task.model.held.items()}
    apply = vars(torch.autograd.Function)["apply"]  # a class method, written in C from torch 2.14 on

    def watched(function: type, *args: Any, **kwargs: Any) -> Any:
        hidden: Tensors = {}
        describe([each for each in (*args, *kwargs.values()) if not isinstance(each, Tensor)], "", hidden, strict=False)
        behind = _leaves([tensor for tensor in hidden.values() if tensor.requires_grad])
        listed.update((key_of[id(leaf)], function.__name__) for leaf in behind if id(leaf) in key_of)
        return apply.__get__(None, function)(*args, **kwargs)

    return mock.patch.object(torch.autograd.Function, "apply", classmethod(watched))


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """For an eager run of the example: a failure is the model's own."""
    try:
        yield
    except BuildError:
        raise
    except Exception as error:
        raise BuildError(
            f"The model fails on the example in eager PyTorch{failures.source_line(error)}: "
            f"{type(error).__name__}: {first_line(error)}"
        ) from error


def _run(task: Task, differentiable: Collection[str] = ()) -> tuple[Tensor | None, Any]:
    with explained():
        return task.run(
            {k: t.clone().requires_grad_(k in differentiable).clone() for k, t in task.batch.tensors.items()}
        )


def _drawing_line(task: Task) -> str:
    """Where the model first draws from one of Python's generators, found by running it again line by line."""
    before, lines = _generator_states(task), []

    def follow(frame: Any, event: str, argument: Any) -> Any:
        if _generator_states(task) != before:
            sys.settrace(None)
            return None
        if failures.is_users(frame.f_code.co_filename):
            lines.append(f" at {frame.f_code.co_filename}:{frame.f_lineno}")
            return follow
        return None

    previous = sys.gettrace()
    sys.settrace(follow)
    try:
        _run(task)
    finally:
        sys.settrace(previous)
    return lines[-1] if lines else ""


def _python_state(task: Task) -> tuple[dict[python_state.Place, Any], dict[python_state.Place, int]]:
    return python_state.numbers(task.model.module), python_state.lengths(task.model.module)


def _unsettled(task: Task, before: Any) -> list[str]:
    """A cached size settles after one call, and a counter does not. A list that grows may be only a log."""
    if (once := _python_state(task)) == before:
        return []
    _run(task)
    numbers, lengths = _python_state(task)
    for (layer, name), value in numbers.items():
        # A new item of a container is growth, which is only warned of. A new attribute of a layer is a change.
        if once[0].get((layer, name), value if "." in name else None) != value:
            raise BuildError(
                f"The Python attribute {name!r} of {place(layer)} changes at every call, and a graph would "
                "keep its first value. Make it a tensor with register_buffer, or remove it."
            )
    return [
        f"The Python attribute {name!r} of {place(layer)} grows at every call, and in the artifact it does not. "
        "If the model reads it, training will differ: keep that state in a buffer."
        for (layer, name), length in lengths.items()
        if once[1].get((layer, name), length) < length
    ]


def probe(task: Task, differentiable: Collection[str]) -> Probe:
    """The model must be borrowed: this changes its buffers."""
    found = Probe()
    with task.model.restoring():
        generators, before = _generator_states(task), _python_state(task)
        with _watching_functions(task, found.listed):
            loss, output = _run(task, differentiable)
        describe(output, "output", found.outputs, strict=False)
        found.outputs = {k: t.new_empty(0).requires_grad_(t.requires_grad) for k, t in found.outputs.items()}
        if _generator_states(task) != generators:
            raise BuildError(
                f"The model draws from Python's or NumPy's random generator{_drawing_line(task)}, and a graph would "
                "keep one draw for ever. Draw with torch (torch.rand and torch.where), or turn that feature off "
                "(layerdrop and mask_time_prob in a Hugging Face config)."
            )
        if loss is not None and not loss.isfinite():
            raise BuildError(
                f"The loss of the example is {loss.item()}, so nothing could be checked. Use another batch."
            )
        found.warnings = _unsettled(task, before) + losses.doubts(task.loss, output)
    return found


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    """Leave the generators of torch, Python and NumPy as they are, and start torch's from a fixed point."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
