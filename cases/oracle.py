"""A trainer beside eager PyTorch on the original model. It shares no comparison with the build's own check."""

import contextlib
import copy
import math

import torch
from torch.utils import _pytree as pytree

from trainexport.capture.mends.randomness import ExplicitRandomness
from trainexport.ops.definitions.randomness import random_key

RELATIVE, NOISE, NUDGES = 1e-3, 2e-6, 40


def norm(tensor):
    return float(torch.linalg.vector_norm(tensor.detach().to(torch.cdouble if tensor.is_complex() else torch.double)))


def assert_close(name, found, expected, floor=1e-7, relative=RELATIVE):
    found, expected = torch.as_tensor(found).cpu(), expected.detach()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), name
    gap = norm(found.to(torch.cdouble) - expected)
    assert gap <= relative * norm(expected) + floor, f"{name} is off by {gap:.3g}, of {norm(expected):.3g}"


def same_draws(step, seed=0):
    """Makes eager draw what a trainer with this seed draws in its nth step."""
    return ExplicitRandomness(random_key(torch.tensor(seed), torch.tensor(step)))


def weights_of(trainer):
    return {name: torch.as_tensor(value) for name, value in trainer.state_dict().items()}


def assert_gradients(found, model, relative=RELATIVE):
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert found.keys() == expected.keys(), f"only one side has a gradient for {found.keys() ^ expected.keys()}"
    overall = math.hypot(*map(norm, expected.values()))
    for name, gradient in expected.items():
        assert_close(f"the gradient of {name}", found[name], gradient, NOISE * overall, relative)


def _widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def nudged_copies(model, backward):
    """Rounding decides a near tie in a max pool, or a ReLU's input near zero, and one such choice can move a gradient
    by 0.5%. Eager makes the other choice too in the other layout, in float64, or once its weights move in their
    last bits.
    """
    with contextlib.suppress(RuntimeError):  # the model names float32
        backward(exact := copy.deepcopy(model).double(), _widened)
        yield exact.float()
    generator = torch.Generator().manual_seed(0)
    for number in range(NUDGES):
        nudged = copy.deepcopy(model).to(memory_format=torch.contiguous_format if number else torch.channels_last)
        for parameter in nudged.parameters():
            noise = torch.randn(parameter.shape, generator=generator) * 2e-6 * number / NUDGES
            parameter.data += noise * (parameter.data.abs() + (parameter.dim() == 1))
        backward(nudged)
        yield nudged


def assert_any(check, first, others):
    """Raises what ``check(first)`` does, unless one of the others passes. Returns whether that was needed."""
    try:
        check(first)
    except AssertionError:
        for other in others:
            with contextlib.suppress(AssertionError):
                check(other)
                return True
        raise
    return False


def assert_trains_as_eager(trainer, model, optimizer, batches, loss=None, draws=False, relative=RELATIVE, ties=0):
    """Each step starts from the trainer's weights. A batch is a tuple of arguments or a dict of keywords.

    ``loss(model, *batch)`` defaults to the model's own. The model and the optimizer are trained too. In at most
    ``ties`` of the steps, the trainer may agree with one of the model's nudged copies instead, as closely as ever.
    """

    def compare(number, args, kwargs):
        def backward(model, convert=lambda tensor: tensor):
            model.zero_grad()
            given, named = pytree.tree_map_only(torch.Tensor, convert, (args, kwargs))
            with same_draws(number) if draws else contextlib.nullcontext():
                value = loss(model, *given, **named) if loss else model(*given, **named)
                value = getattr(value, "loss", value)
                value.backward()
            return value

        def update(gradients):
            for each, state in zip((model, optimizer), copy.deepcopy(saved), strict=False):
                each.load_state_dict(state)
            for name, parameter in model.named_parameters():
                if name in gradients:
                    parameter.grad = torch.empty_like(parameter).copy_(torch.as_tensor(gradients[name]))
            optimizer.step()
            assert_same_state(weights_of(trainer), model, before, relative)

        before = weights_of(trainer)
        model.load_state_dict(before, strict=True)
        start = copy.deepcopy(model) if ties else None
        expected = backward(model)
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict())) if ties else ()
        found = trainer.gradients(*args, **kwargs)
        copies = nudged_copies(start, backward) if ties else ()
        tied = assert_any(lambda each: assert_gradients(found, each, relative), model, copies)
        assert_close("the loss", trainer.step(*args, **kwargs).loss, expected, 1e-6, relative / 10)
        # A step may run other kernels than `gradients` does, and break a tie the other way.
        copies = nudged_copies(start, backward) if ties else ()
        others = ({name: p.grad for name, p in each.named_parameters()} for each in copies)
        return assert_any(update, found, others) or tied

    calls = [((), batch) if isinstance(batch, dict) else (batch, {}) for batch in batches]
    tied_steps = [number for number, (args, kwargs) in enumerate(calls) if compare(number, args, kwargs)]
    assert len(tied_steps) <= ties, f"the steps {tied_steps} agree only with a nudged model"


def assert_same_state(found, model, before, relative=RELATIVE):
    """Adam takes a whole step on a gradient that is rounding noise, so only weights with a real one count."""
    gradients = {name: p.grad for name, p in model.named_parameters(remove_duplicate=False) if p.grad is not None}
    overall = math.sqrt(
        sum(norm(g) ** 2 for g in gradients.values()) / max(1, sum(g.numel() for g in gradients.values()))
    )
    for name, expected in model.state_dict().items():
        real = (
            gradients[name].abs() > 1e-2 * overall if name in gradients else torch.ones_like(expected, dtype=torch.bool)
        )
        if before[name].shape != expected.shape or not (expected.is_floating_point() or expected.is_complex()):
            assert torch.equal(found[name], expected), name
        else:
            start = before[name][real].nan_to_num(0.0, 0.0, 0.0)
            assert_close(
                f"the change of {name}",
                found[name][real] - start,
                expected[real] - start,
                2e-7 * norm(start) + 1e-7,
                relative,
            )
