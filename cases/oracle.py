"""A trainer beside eager PyTorch on the original model. It shares no comparison with the build's own check."""

import contextlib
import math

import torch

from trainexport.builder.capture.randomness import ExplicitRandomness
from trainexport.lowering.definitions.randomness import random_key

RELATIVE, NOISE = 1e-3, 2e-6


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


def assert_trains_as_eager(trainer, model, optimizer, batches, loss=None, draws=False, relative=RELATIVE):
    """Each step starts from the trainer's weights. A batch is a tuple of arguments or a dict of keywords.

    ``loss(model, *batch)`` defaults to the model's own. The model and the optimizer are trained too.
    """
    for number, batch in enumerate(batches):
        args, kwargs = ((), batch) if isinstance(batch, dict) else (batch, {})
        before = weights_of(trainer)
        model.load_state_dict(before, strict=True)
        model.zero_grad()
        with same_draws(number) if draws else contextlib.nullcontext():
            expected = loss(model, *args, **kwargs) if loss else model(*args, **kwargs)
            expected = getattr(expected, "loss", expected)
            expected.backward()
        found = trainer.gradients(*args, **kwargs)
        assert_gradients(found, model, relative)
        for name, parameter in model.named_parameters():
            if name in found:
                parameter.grad = torch.empty_like(parameter).copy_(torch.as_tensor(found[name]))
        optimizer.step()
        assert_close("the loss", trainer.step(*args, **kwargs).loss, expected, 1e-6, relative / 10)
        assert_same_state(weights_of(trainer), model, before, relative)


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
