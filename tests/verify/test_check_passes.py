"""The check passes right models, however their rounding, their groups or their example may look."""

import copy

import pytest
import torch
from helpers import build_small, cross_entropy, labelled, small_model
from torch import nn

import trainexport
from cases.oracle import assert_close, assert_trains_as_eager, norm

AUTO = torch.export.Dim.AUTO


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("kind", ["frozen", "unused", "empty"])
def test_a_group_that_trains_nothing(kind, scheduled, out):
    model = small_model()
    model.spare = nn.Parameter(torch.ones(2), requires_grad=kind == "unused")
    groups = [
        {"params": [] if kind == "empty" else [model.spare], "lr": 1e-5},
        {"params": list(model.parameters())[1:]},
    ]
    optimizer = torch.optim.AdamW(groups)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0) if scheduled else None
    trainer = trainexport.load(build_small(out, model, optimizer=optimizer, scheduler=scheduler))
    assert trainer.lr == [1e-5, 1e-3]
    assert_trains_as_eager(trainer, model, optimizer, [labelled(), labelled(3)], cross_entropy)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_gradients_that_are_rounding_noise(optimizer, out):
    """A bias before BatchNorm has no true gradient, and here starts at zero, where every bit of an update shows."""
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    nn.init.zeros_(model[0].bias), nn.init.zeros_(model[3].bias)
    x, y = torch.randn(8, 3, 12, 12), torch.randint(3, (8,))
    trainexport.build(model, out, (x,), loss="cross_entropy", target=y, optimizer=optimizer, onnx=True)
    assert_close("the loss", trainexport.load(out, backend="onnx").step(x, y).loss, cross_entropy(model, x, y))


class Adapted(nn.Module):
    """As peft leaves a bfloat16 model: a frozen 16-bit layer, and float32 adapters of which one starts at zero."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(5, 3).bfloat16().requires_grad_(False)
        self.down, self.up = nn.Linear(5, 2, bias=False), nn.Linear(2, 3, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return (self.base(x.bfloat16()) + self.up(self.down(x)).bfloat16()).float()


class Narrow(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).float()


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "adafactor"])
@pytest.mark.parametrize("make", [Adapted, lambda: Narrow(5, 3).bfloat16()], ids=["adapters", "weights"])
def test_sixteen_bits(make, optimizer, out):
    model, (x, y) = make(), labelled()
    trainer = trainexport.load(build_small(out, model, optimizer=optimizer))
    assert_close("the loss", trainer.step(x, y).loss, cross_entropy(model, x, y))


def test_a_model_that_has_learnt_its_example(out):
    """Its gradients are what is left when a probability is taken from 1, so that they are mostly rounding."""
    model, (x, y) = small_model(), labelled(seed=0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3, betas=(0.9, 0.9))
    while (loss := cross_entropy(model, x, y)) > 2e-6:
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    trainer = trainexport.load(build_small(out, model, onnx=True), backend="onnx")
    assert 0 <= trainer.step(x, y).loss < 1e-5


def test_weights_that_must_stay_positive(out):
    class Rooted(nn.Linear):
        def __init__(self):
            super().__init__(5, 3)
            self.variance = nn.Parameter(torch.zeros(3))

        def forward(self, x):
            return super().forward(x) * (self.variance + 1e-4).sqrt()

    model = Rooted()
    trainer, eager = trainexport.load(build_small(out, model, optimizer="sgd")), copy.deepcopy(model)
    assert_trains_as_eager(trainer, eager, torch.optim.SGD(eager.parameters()), [labelled()], cross_entropy)


class Language(nn.Embedding):
    def __init__(self, time_first):
        super().__init__(9, 9)
        self.time_first = time_first

    def forward(self, ids, labels):
        logits = super().forward(ids.t() if self.time_first else ids)
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("time_first", [False, True])
def test_a_square_example_takes_a_single_row_and_a_single_token(time_first, out):
    def batch(rows, length):
        return torch.randint(9, (length, rows) if time_first else (rows, length)), torch.randint(9, (rows, length))

    model, free = Language(time_first), ({0: AUTO, 1: AUTO},) * 2
    trainexport.build(model, out, batch(4, 4), dynamic_shapes=free, optimizer="sgd")
    batches = [batch(1, 7), batch(5, 1), batch(1, 1), batch(2, 6)]
    assert_trains_as_eager(trainexport.load(out), model, torch.optim.SGD(model.parameters()), batches)


def test_another_path_at_size_one_is_found_behind_zeros(out):
    class Centred(nn.Module):
        def forward(self, x):
            return x - x.mean(0) if x.shape[0] > 1 else x

    model = small_model(Centred())
    nn.init.zeros_(model[-1].weight)
    nn.init.zeros_(model[0].weight), nn.init.zeros_(model[0].bias)
    assert len(trainexport.inspect(build_small(out, model))["paths"]["train"]) == 2


def test_size_one_is_refused_where_a_squeeze_changes_the_result(out):
    class Squeezes(nn.Module):
        def forward(self, x):
            return x * x.squeeze().dim()

    with pytest.raises(trainexport.InputError, match="another path at size 1"):
        trainexport.load(build_small(out, small_model(Squeezes()))).step(*labelled(1))


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm2d(8), lambda: nn.GroupNorm(2, 8), lambda: nn.LayerNorm(14)])
def test_normalisation_under_autocast_on_onnx(make, out):
    """The gradient of the scale cancels over the image, so it needs the mean to more than 16 bits."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3), make(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    x, y = torch.randn(3, 3, 16, 16) + 1, torch.arange(3)
    trainexport.build(model, out, (x,), loss="cross_entropy", target=y, optimizer="sgd", autocast="bfloat16", onnx=True)
    cross_entropy(model, x, y).backward()  # in float32
    onnx, fx = (trainexport.load(out, backend=name).gradients(x, y)["1.weight"] for name in ("onnx", "fx"))
    assert_close("the scale's gradient", onnx, model[1].weight.grad, floor=2 * norm(fx - model[1].weight.grad))
