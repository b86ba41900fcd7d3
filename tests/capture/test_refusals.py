"""A refusal names the layer, the line and a remedy, and the remedy works."""

import os

import pytest
import torch
import torch.nn.functional as F
from helpers import Formula, assert_follows_eager, rows
from torch import nn

import trainexport
from trainexport.capture.failures import is_users

LINKS = torch.eye(8).roll(1, 0)


def least_squares(model, y):
    return torch.linalg.lstsq(y[:, :2], y[:, 2:3]).solution.square().sum()


def by_the_normal_equations(model, y):
    return torch.linalg.solve(y[:, :2].T @ y[:, :2], y[:, :2].T @ y[:, 2:3]).square().sum()


def sparse(model, y):
    return torch.sparse.mm(LINKS.to_sparse(), y.T).square().sum()


def dense(model, y):
    return (LINKS @ y.T).square().sum()


def in_eight_bits(model, y):
    return (y * y.detach().to(torch.float8_e4m3fn).float()).sum()


def in_sixteen_bits(model, y):
    return (y * y.detach().bfloat16().float()).sum()


def singular_values(model, y):
    return torch.linalg.svdvals(y).sum()


def counts(model, y):
    return (y * torch.poisson(y.detach().abs())).sum()


def rounded_noise(model, y):
    return (y * (y.detach().abs() + torch.randn_like(y)).round()).sum()


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.numpy() * 2)


def numpy_in_backward(model, y):
    return InBackward.apply(y).square().sum()


@pytest.mark.parametrize(
    ("refused", "words", "remedy"),
    [
        (least_squares, r"linalg\.lstsq.*other torch operations", by_the_normal_equations),
        (sparse, r"torch\.sparse\.mm.*to_dense", dense),
        (in_eight_bits, r"float8_e4m3fn\).*Compute that in one of those", in_sixteen_bits),
        (counts, r"torch\.poisson.*other torch operations", rounded_noise),
        (numpy_in_backward, r"grad\.numpy.*NumPy.*with torch operations", dense),
    ],
)
def test_at_capture(refused, words, remedy, out):
    with pytest.raises(trainexport.BuildError, match=rf"the layer '0' at .*test_refusals.py:\d+ .*{words}") as refusal:
        trainexport.build(nn.Sequential(Formula(refused)), out, rows(6)[0], optimizer="sgd")
    assert "Error" not in str(refusal.value) and "Exception" not in str(refusal.value)
    assert_follows_eager(nn.Sequential(Formula(remedy)), out, rows(6, 9), ["fx"], draws=remedy is rounded_noise)


def test_on_onnx(out):
    model = nn.Sequential(Formula(singular_values))
    with pytest.raises(trainexport.BuildError, match=r"svd in the layer '0' at .*linalg\.svdvals.*Leave ONNX out"):
        trainexport.build(model, out, rows(6)[0], optimizer="sgd", onnx=True)
    assert_follows_eager(model, out, rows(6, 4), ["fx"])


def test_an_error_from_inside_torch_is_left_to_the_cause(out, monkeypatch):
    def broken(*args, **kwargs):
        raise AssertionError

    monkeypatch.setitem(trainexport.capture.mends.functions._STAND_INS, F.softplus, broken)
    monkeypatch.setattr(trainexport.capture.failures, "eager_would_raise", lambda error: False)
    with pytest.raises(
        trainexport.BuildError, match=r"cannot trace `softplus` there.*other torch operations"
    ) as refusal:
        trainexport.build(Formula(lambda model, y: F.softplus(y).sum()), out, rows(6)[0], optimizer="sgd")
    assert isinstance(refusal.value.__cause__, AssertionError)


def test_a_library_whose_name_begins_with_torch_is_not_torch():
    folder = os.path.dirname(torch.__file__)
    assert is_users(f"{folder}_geometric/nn/pool.py") and not is_users(f"{folder}/nn/functional.py")


@pytest.mark.filterwarnings("ignore")
def test_an_observer_that_resizes_its_buffers_must_be_called_first(out):
    from torch.ao import quantization

    model, x = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4)), torch.randn(3, 4)
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    with pytest.raises(trainexport.BuildError, match=r"resizes '1\.weight_fake_quant.*Call the model once"):
        trainexport.build(model, out, (x,), loss="mse", optimizer="sgd")
    expected = model(x)
    trainexport.build(model, out, (x,), loss="mse", optimizer="sgd")
    assert trainexport.load(out).step(x, expected.detach()).loss < 1e-3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_an_observer_that_starts_from_infinities_is_not_refused(out):
    model, x = nn.Sequential(nn.Linear(4, 4), torch.ao.quantization.FakeQuantize()), torch.randn(3, 4)
    trainexport.build(model, out, (x,), loss="mse", optimizer="sgd", dynamic_shapes=(None,))
    torch.testing.assert_close(trainexport.load(out).step(x, x).loss, nn.functional.mse_loss(model(x), x))


def test_a_sparse_gradient_under_adagrad_needs_its_eps(out):
    model = nn.Embedding(9, 3, sparse=True)
    optimizer = torch.optim.Adagrad(model.parameters(), eps=0)
    with pytest.raises(trainexport.BuildError, match="Adagrad with eps=0"):
        trainexport.build(model, out, (torch.tensor([1, 2]),), loss="mse", optimizer=optimizer)
