"""Python-side state becomes state or is refused if it matters, is ignored if it does not, and always put back."""

import collections
import copy
import functools
import itertools
import random
import sys
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainexport
from trainexport import BuildError, BuildWarning
from trainexport.capture.batch import Batch
from trainexport.capture.model import Model
from trainexport.capture.model_call import ModelCall
from trainexport.capture.probing.probe import probe

X, Y = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
SGD = {"name": "sgd", "lr": 0.1}
tally = {"calls": 0}


class Net(nn.Module):
    """Computes ``body(self, h)`` between two layers. Keyword arguments become attributes."""

    def __init__(self, body=lambda m, h: h, **parts):
        super().__init__()
        self.first, self.last, self.body = nn.Linear(4, 4), nn.Linear(4, 4), body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.last(self.body(self, self.first(x)))


def build(out, model=None, loss=F.mse_loss):
    return trainexport.build(model or Net(), out, (X,), loss=loss, target=Y, optimizer=SGD)


def probed(model=None, loss=F.mse_loss):
    """What a build does first. It is far quicker than the rest."""
    held = Model(model or Net())
    with held.borrowed():
        return probe(ModelCall(held, Batch(held.module.forward, (X,), {}, Y, by_name=False), loss), ())


def assert_builds_quietly_and_trains_as_eager(out, model, loss=F.mse_loss):
    with warnings.catch_warnings():
        warnings.simplefilter("error", BuildWarning)
        assert_builds_and_trains_as_eager(out, model, loss)


def assert_builds_and_trains_as_eager(out, model, loss=F.mse_loss):
    trainer = trainexport.load(build(out, model, loss))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        x, y = torch.randn(2, 6, 4)
        optimizer.zero_grad()
        wanted = loss(model(x), y)
        wanted.backward()
        optimizer.step()
        assert trainer.step(x, y).loss == pytest.approx(wanted.item(), rel=1e-4)


def late(output, target, calls):
    """A loss whose count matters only long after any check has ended."""
    return F.mse_loss(output, target) * (2.0 if calls > 1000 else 1.0)


# Each returns a loss that counts its calls, and a function that reads the count.


def in_an_object():
    class Counting:
        calls = 0

        def __call__(self, output, target):
            self.calls += 1
            return late(output, target, self.calls)

    loss = Counting()
    return loss, lambda: loss.calls


def in_slots_behind_a_method():
    class Counting:
        __slots__ = ("calls",)

        def compute(self, output, target):
            self.calls += 1
            return late(output, target, self.calls)

    counting = Counting()
    counting.calls = 0
    return counting.compute, lambda: counting.calls


def in_a_closure():
    calls = 0

    def loss(output, target):
        nonlocal calls
        calls += 1
        return late(output, target, calls)

    return loss, lambda: calls


def in_a_default_argument():
    def loss(output, target, calls=[0]):  # noqa: B006
        calls[0] += 1
        return late(output, target, calls[0])

    return loss, lambda: loss.__defaults__[0][0]


def in_a_partials_array():
    def loss(calls, output, target):
        calls += 1
        return late(output, target, calls[0])

    array = np.zeros(1)
    return functools.partial(loss, array), lambda: array[0]


def in_a_partials_iterator():
    loss = functools.partial(lambda calls, output, target: late(output, target, next(calls)), itertools.count())
    return loss, lambda: next(loss.args[0])


def in_a_generator():
    calls = (n for n in range(10**6))
    return lambda output, target: late(output, target, next(calls)), lambda: next(calls)


def in_a_function_attribute():
    def loss(output, target):
        loss.calls += 1
        return late(output, target, loss.calls)

    loss.calls = 0
    return loss, lambda: loss.calls


def count_globally():
    tally["calls"] += 1
    return tally["calls"]


def in_a_helpers_global():
    return lambda output, target: late(output, target, count_globally()), lambda: tally["calls"]


def in_a_string():
    state = types.SimpleNamespace(marks="")

    def loss(output, target):
        state.marks += "|"
        return late(output, target, len(state.marks))

    return loss, lambda: len(state.marks)


def in_a_tensor_changed_in_place():
    calls = torch.zeros(())
    return lambda output, target: F.mse_loss(output, target) * (1 + (calls.add_(1) > 1000)), calls.item


def in_a_frozen_parameter():
    calls = nn.Parameter(torch.zeros(()), requires_grad=False)
    return lambda output, target: F.mse_loss(output, target) * (1 + (calls.data.add_(1) > 1000)), calls.item


def in_a_custom_backward():
    class Counting(torch.autograd.Function):
        calls = 0

        @staticmethod
        def forward(ctx, h):
            return h.clone()

        @staticmethod
        def backward(ctx, gradient):
            Counting.calls += 1
            return gradient * (2.0 if Counting.calls > 1000 else 1.0)

    return lambda output, target: F.mse_loss(Counting.apply(output), target), lambda: Counting.calls


@pytest.mark.parametrize("make", [each for name, each in list(globals().items()) if name.startswith("in_")][1:])
def test_a_loss_that_counts_is_refused_and_put_back(make, out):
    loss, count = make()
    with pytest.raises(BuildError, match=r"'[\w.]+' of the loss changes at every call"):
        build(out, loss=loss)
    assert count() == 0


def test_a_loss_object_that_counts_goes_on_counting_in_the_artifact(out):
    loss, count = in_an_object()
    loss.calls = 998
    assert_builds_quietly_and_trains_as_eager(out, Net(), loss)
    assert count() == 1002


def test_a_counter_in_another_file_is_refused(out, monkeypatch):
    settings = types.ModuleType("run_settings")
    settings.step = 0
    monkeypatch.setitem(sys.modules, "run_settings", settings)

    def loss(output, target):
        import run_settings

        run_settings.step += 1
        return late(output, target, run_settings.step)

    with pytest.raises(BuildError, match=r"'run_settings.step' of the loss"):
        build(out, loss=loss)
    assert settings.step == 0


def test_a_counter_in_a_parameters_hook_is_refused(out):
    model, seen = Net(), collections.Counter(calls=0)
    model.first.weight.register_hook(lambda gradient: seen.update(calls=1))
    with pytest.raises(BuildError, match=r"'seen.calls' of the layer 'first'"):
        build(out, model)
    assert seen["calls"] == 0


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_loss_that_draws_in_python_is_refused_and_its_generator_rewound(make, out):
    generator = make(5)
    with pytest.raises(BuildError, match=r"random generator at .*test_carried_state.py"):
        build(out, loss=lambda output, target: F.mse_loss(output, target) * generator.random())
    assert generator.random() == make(5).random()


def running_mean(m, h):
    m.state = h.detach().mean() if m.state is None else 0.9 * m.state + 0.1 * h.detach().mean()
    return torch.where(m.state > 1000, 0, h)


def first_batch(m, h):
    if m.state is None:
        m.state = h.detach().std(0)
    return h / m.state


def recurrent(m, h):
    m.state = h if m.state is None else (h + m.state).tanh()
    return m.state


def memory_bank(m, h):
    m.state = [*(m.state or []), h.detach()][-3:]
    return h - torch.cat(m.state).mean(0)


def two_calls_ago(m, h):
    older, old = m.state or (None, None)
    m.state = (old, h.detach())
    return h if older is None else h + older


def cached_weight(m, h):
    if m.state is None:
        m.state = m.last.weight.detach().flip(0)
    return h @ m.state


@pytest.mark.parametrize("body", [running_mean, first_batch, memory_bank, two_calls_ago, cached_weight])
def test_a_tensor_that_is_carried_to_a_later_call_becomes_state(body, out):
    model = Net(body, state=None)
    assert "'state" in str(probed(model).objection)
    assert_builds_and_trains_as_eager(out, model)


def test_a_tensor_that_is_carried_with_its_autograd_graph_is_refused(out):
    model = Net(recurrent, state=None)
    with pytest.raises(BuildError, match=r"second call.*backward through the graph a second time"):
        build(out, model)
    assert model.state is None


def test_a_set_up_on_the_first_call_happens_once_in_the_artifact_too(out):
    def normalise_once(m, h):
        if not m.ready:
            m.gain.data.copy_(1 / h.detach().std(0))
            m.ready = True
        return h * m.gain

    model = Net(normalise_once, ready=False, gain=nn.Parameter(torch.ones(4)))
    assert_builds_quietly_and_trains_as_eager(out, model)


def test_a_number_that_the_next_call_reads_becomes_state(out):
    def damp_after_a_spike(m, h):
        scale = 0.1 if m.peak > 1000 else 1.0
        m.peak = h.max().item()
        return h * scale

    model = Net(damp_after_a_spike, peak=2000.0)
    (doubt,) = probed(model).doubts
    assert "'peak' of the model is set at every call and read by the next" in doubt
    assert_builds_quietly_and_trains_as_eager(out, model)


def mask_cache(m, h):
    if m.state is None or len(m.state) < h.shape[1]:
        m.state = h.new_ones(8, 8).tril()
    return h @ m.state[:4, :4]


def table_cache(m, h):
    m.state = m.state or {}
    if h.dtype not in m.state:
        m.state[h.dtype] = torch.outer(torch.arange(4.0), m.rates).cos()
    return h @ m.state[h.dtype].to(h)


def tensor_log(m, h):
    m.state = h.softmax(1).detach()
    return h


def number_log(m, h):
    m.state = (h.mean().item(), {"largest": h.max().item()})
    return h


def average_log(m, h):
    m.state = h.detach().mean() if m.state is None else 0.9 * m.state + 0.1 * h.detach().mean()
    return h


def gradient_log(m, h):
    if h.requires_grad:
        h.register_hook(lambda gradient: setattr(m, "state", gradient))
    return h


def scratch(m, h):
    m.state = h.square()
    return h + m.state


HARMLESS = [mask_cache, table_cache, tensor_log, number_log, average_log, gradient_log, scratch]


@pytest.mark.parametrize("body", HARMLESS)
def test_caches_and_logs_draw_no_warning_and_only_logs_can_be_blamed(body):
    model = Net(body, state=None, rates=torch.linspace(0, 1, 4))
    found = probed(model)
    assert found.warnings == found.doubts == []
    assert ("'state' of the model" in found.changed) == (body not in (mask_cache, table_cache))
    assert model.state is None


def test_a_model_with_caches_and_logs_trains_as_eager(out):
    layers = [Net(body, state=None, rates=torch.linspace(0, 1, 4)) for body in HARMLESS]
    assert_builds_quietly_and_trains_as_eager(out, nn.Sequential(*layers))


def test_a_model_with_no_python_state_has_nothing_to_blame():
    norm = nn.BatchNorm1d(4)
    assert probed(Net(lambda m, h: m.norm(h), norm=norm)).changed == []


def test_a_cache_of_weights_is_right_in_eval_mode(out):
    def cached_in_eval(m, h):
        if m.training:
            return h + m.first.bias.exp()
        if m.state is None:
            m.state = m.first.bias.exp()
        return h + m.state

    model = Net(cached_in_eval, state=None)
    trainer = trainexport.load(build(out, model))
    assert trainer.evaluate(X, Y).loss == pytest.approx(F.mse_loss(model.eval()(X), Y).item(), rel=1e-5)


class Centred(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, output, target):
        loss = F.mse_loss(output, target - self.centre)
        if self.in_place:
            self.centre.lerp_(target.mean(0), 0.5)
        else:
            self.centre = self.centre.lerp(target.mean(0), 0.5)
        return loss


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return F.mse_loss(output * self.scale, target)


class WithLoss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.model, self.loss = Net(), loss

    def forward(self, x, y):
        return self.loss(self.model(x), y)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_loss_whose_buffer_moves_trains_as_eager(in_place, out):
    assert_builds_quietly_and_trains_as_eager(out, Net(), Centred(in_place))


def test_a_loss_with_a_parameter_draws_a_warning_and_keeps_its_gradient(out):
    loss = Tempered()
    loss.scale.grad = gradient = torch.tensor(7.0)
    with pytest.warns(BuildWarning, match=r"'scale' of the loss.*stays constant.*make the loss a layer"):
        build(out, loss=loss)
    assert loss.scale.grad is gradient and gradient == 7


@pytest.mark.parametrize("loss", [Centred(in_place=True), Tempered()])
def test_such_a_loss_trains_as_eager_once_it_is_a_layer(loss, out):
    model = WithLoss(copy.deepcopy(loss))
    trainer = trainexport.load(trainexport.build(model, out, (X, Y), optimizer=SGD))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        trainer.step(X, Y)
        optimizer.zero_grad()
        model(X, Y).backward()
        optimizer.step()
    torch.testing.assert_close(dict(trainer.state_dict()), dict(model.state_dict()))


class Perceptual(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh()).eval().requires_grad_(False)
        self.register_buffer("weights", torch.linspace(1, 2, 8))
        self.register_buffer("total", torch.zeros(()))
        self.last_loss = None

    def forward(self, output, target):
        self.last_loss = ((self.features(output) - self.features(target)).square() * self.weights).mean()
        self.total += self.last_loss.detach()
        return self.last_loss


def test_a_loss_with_a_frozen_network_constants_and_logs_trains_as_eager(out):
    assert_builds_quietly_and_trains_as_eager(out, Net(), Perceptual())


def test_frozen_weights_are_not_copied():
    loss = Perceptual()
    model_call = ModelCall(Model(Net()), None, loss)
    with model_call.restoring() as snapshot:
        assert [snapshot.tensors[id(weight)].values for weight in loss.parameters()] == [None] * 4


def test_a_failed_trace_leaves_no_tensor_behind(out):
    @functools.cache
    def doubled(tensor):
        return tensor * 2

    kept = types.SimpleNamespace(last=None, nested={"a": {"b": {"c": {"d": []}}}})

    def loss(output, target):
        kept.last = doubled(output)
        kept.nested["a"]["b"]["c"]["d"][:] = [output]
        return F.mse_loss(output, target) * len(range(int(output.abs().sum())))

    with pytest.raises(BuildError, match="length of a loop"):
        build(out, loss=loss)
    assert vars(kept) == {"last": None, "nested": {"a": {"b": {"c": {"d": []}}}}}
    assert doubled.cache_info().currsize == 0
