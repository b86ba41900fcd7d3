"""Sizes that depend on the data, at 0 and 1, where eager may drop an axis or broadcast."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainexport
from cases.oracle import assert_trains_as_eager


class Selecting(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.layer = body, nn.Linear(4, 4)

    def forward(self, x):
        return self.body(self, self.layer(x), x[:, 0] > 0, x[:, 1] > 0)


def batch(first, second=3):
    """The model's two masks select this many of six rows."""
    x = -torch.rand(6, 4) - 0.1
    x[:first, 0], x[6 - second :, 1] = 1, 1
    return (x,)


def built(body, out, **options):
    model = Selecting(body)
    trainexport.build(model, out, batch(3), optimizer=torch.optim.SGD(model.parameters(), lr=0.1), **options)
    return model


def assert_matches(model, trainer, batches):
    model = copy.deepcopy(model)
    assert_trains_as_eager(trainer, model, torch.optim.SGD(model.parameters(), lr=0.1), batches)


def rows(mask):
    return mask.nonzero().squeeze()


def classified(m, h, a, b):
    return F.cross_entropy(m.layer(h[rows(a)].relu()), b.long()[rows(a)])


def overwritten(m, h, a, b):
    h = h.clone()
    h[rows(a)] = h[rows(a)] * 2
    return h.square().sum(0).max() + h.index_select(0, rows(b)).sum(0).square().sum()


TELL_THE_DIFFERENCE = {
    "sum over rows": lambda m, h, a, b: h[rows(a)].square().sum(0).mean(),
    "named axis": lambda m, h, a, b: h[a].squeeze(0).softmax(0).square().sum(),
    "later axis": lambda m, h, a, b: (torch.squeeze(h[a].t()) * torch.arange(4.0).unsqueeze(1)).sum(),
    "shape read in Python": lambda m, h, a, b: h[rows(a)].square().sum() * h[rows(a)].shape[0],
}
DO_NOT = {
    "mean of all": lambda m, h, a, b: (h[rows(a)].tanh() * h[0] + 1).sum(-1).mean(),
    "cross-entropy": classified,
    "assignment": overwritten,
    "other axis": lambda m, h, a, b: h[a.nonzero().squeeze(1)].square().sum(0).mean(),
}


@pytest.mark.parametrize("name", TELL_THE_DIFFERENCE)
def test_a_batch_on_which_eager_drops_the_axis_is_refused(name, out):
    model = built(TELL_THE_DIFFERENCE[name], out)
    trainer = trainexport.load(out)
    with pytest.raises(trainexport.InputError, match="squeeze"):
        trainer.step(*batch(1))
    assert_matches(model, trainer, [batch(2), batch(6)])


@pytest.mark.parametrize("name", DO_NOT)
def test_one_row_trains_where_the_axis_makes_no_difference(name, out):
    assert_matches(built(DO_NOT[name], out), trainexport.load(out), [batch(1, 1), batch(4)])


BROADCASTS = {
    "two counts": lambda m, h, a, b: (h[a] * h[b]).sum(),
    "a count and a constant": lambda m, h, a, b: (h[a] * h[:3]).sum(),
}


@pytest.mark.parametrize(
    "backend", ["fx", *(pytest.param(name, marks=pytest.mark.slow) for name in ("onnx", "native"))]
)
@pytest.mark.parametrize("name", [*BROADCASTS, "sum over rows"])
def test_a_count_of_one_is_refused_and_loses_nothing(name, backend, out):
    model = built((BROADCASTS | TELL_THE_DIFFERENCE)[name], out, onnx=backend == "onnx", native=backend == "native")
    trainer = trainexport.load(out, backend=backend)
    before = copy.deepcopy(trainer.state_dict())
    with pytest.raises(trainexport.InputError):
        trainer.step(*batch(1))
    assert all((tensor == before[key]).all() for key, tensor in trainer.state_dict().items())
    assert_matches(model, trainer, [batch(3)])
