"""What models do with the operators that ONNX has by decomposition, at other sizes than the example's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Formula, assert_follows_eager, rows
from torch import distributions, nn
from torch.ao import quantization

import trainexport


def image(y):
    return (y[:, :, None] * y[:, None, :].cos()).view(-1, 2, 4, 8)


def spatial_transformer(y, mode, padding):
    grid = F.affine_grid(y[:, :6].view(-1, 2, 3), [y.shape[0], 2, 3, 5], align_corners=False)
    return F.grid_sample(image(y), grid, mode, padding, align_corners=False)


def spectrogram(y):
    return torch.stft(image(y).flatten(1), 16, 4, window=torch.hann_window(16), return_complex=True).abs()


def volume_rendering(y):
    return torch.cumprod(1 - y.relu().clamp(max=1), 1) * y


def gaussian(y):
    covariance = y.view(-1, 2, 4) @ y.view(-1, 2, 4).mT + torch.eye(2)
    return distributions.MultivariateNormal(y[:, :2], covariance).log_prob(y[:, 2:4]) + covariance.inverse().logdet()


FORMULAS = {
    "bilinear_sampling": lambda y: spatial_transformer(y, "bilinear", "reflection"),
    "bicubic_sampling": lambda y: spatial_transformer(y, "bicubic", "border"),
    "padding_and_pooling": lambda y: F.adaptive_max_pool2d(F.pad(image(y), (1, 2, 1, 0), "replicate"), (2, 3)),
    "antialiasing": lambda y: F.interpolate(image(y), (3, 3), mode="bilinear", antialias=True),
    "bilinear": lambda y: F.bilinear(y[:, :2], y[:, :4], torch.arange(24.0).view(3, 2, 4) / 9 * y.mean()),
    "windows_of_rows": lambda y: y.unfold(0, 2, 1),
    "contrastive": lambda y: (y @ y.T).diagonal() + torch.cdist(y, y * 2, p=1).sum(1) + F.pdist(y).sum(),
    "products": lambda y: y.prod(1, keepdim=True) + y.prod(0) + y.cumprod(0),
    "volume_rendering": volume_rendering,
    "masks": lambda y: y.masked_scatter(y > 0, y * 3).sum() + y.masked_select(y < 0).sum(),
    "medians": lambda y: y.median(0).values + y.median() + y.cummax(0).values,
    "gamma_functions": lambda y: distributions.Beta(y.exp(), y.sigmoid()).entropy(),
    "spectrogram": spectrogram,
    "along_the_rows": lambda y: torch.fft.irfft(torch.fft.rfft(y, dim=0) * 1j, y.shape[0], dim=0),
    "rotary": lambda y: torch.view_as_real(
        torch.view_as_complex(y.view(-1, 4, 2)) * torch.polar(y[:, :4].exp(), y[:, 4:])
    ),
    "index_fill": lambda y: y.index_fill(1, torch.tensor([1, 1, 3]), y.mean()),
    "covariance": lambda y: torch.cov(y.T) + torch.corrcoef(y.T),
    "gaussian": gaussian,
}


LONG = {"gaussian", "bicubic_sampling", "bilinear_sampling", "gamma_functions", "index_fill", "along_the_rows"}


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.slow if n in LONG else ()) for n in FORMULAS])
def test_a_formula(name, out):
    model = Formula(lambda model, y: ((FORMULAS[name](y) + 0.3).sin() + 1).sum())
    assert_follows_eager(model, out, rows(6, 9, 8) if name == "along_the_rows" else rows(4, 7, 3))


def test_complex_weights_and_outputs(out):
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.turn = nn.Parameter(torch.randn(3, 3) * 1j), nn.Buffer(torch.randn(3, dtype=torch.cfloat))

        def forward(self, x):
            spectrum = torch.fft.rfft(x) @ self.weight * self.turn
            return spectrum.abs().mean(), spectrum

    model, batches = Spectral(), rows(4, 6)
    trainexport.build(model, out, batches[0], optimizer="adam", outputs=True, onnx=True)
    trainer, optimizer = trainexport.load(out, backend="onnx"), torch.optim.Adam(model.parameters())
    loss, spectrum = model(*batches[1])
    loss.backward()
    optimizer.step()
    np.testing.assert_allclose(trainer.step(*batches[1]).outputs[1], spectrum.detach(), atol=1e-5)
    np.testing.assert_allclose(trainer.state_dict()["weight"], model.weight.detach(), atol=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_training_for_quantisation(out):
    layers = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 4), nn.ReLU(), quantization.DeQuantStub())
    layers.qconfig = quantization.get_default_qat_qconfig("x86")
    model = Formula(lambda model, y: model.layers(y).square().sum(), layers=quantization.prepare_qat(layers))
    model(*rows(4)[0])  # the observers of channels get their shapes
    assert_follows_eager(model, out, rows(4, 7, 3))


@pytest.mark.slow
def test_mixup_draws_from_a_beta_distribution(out):
    def mixed(model, y):
        share = distributions.Beta(0.4, 0.4).sample((y.shape[0], 1))
        return (share * y + (1 - share) * y.flip(0)).square().mean()

    assert_follows_eager(Formula(mixed), out, rows(4, 7), draws=True)


@pytest.mark.slow
def test_gradients_pass_through_gamma_and_beta_draws_on_fx(out):
    def drawn(model, y):
        return (distributions.Beta(y.exp(), 2.0).rsample() * distributions.Gamma(y.exp(), 1.0).rsample()).sum()

    assert_follows_eager(Formula(drawn), out, rows(4, 7), ["fx"], draws=True)


@pytest.mark.parametrize("shape", [0.05, 0.7, 1.0, 3.0, 200.0])
def test_gamma_draws_have_the_right_distribution(shape):
    from cases.oracle import same_draws

    with same_draws(0):
        drawn = distributions.Gamma(torch.tensor(shape, dtype=torch.float64), 1.0).sample((40_000,))
    shares = torch.special.gammainc(torch.tensor(shape, dtype=torch.float64), drawn.sort().values)
    assert (shares - torch.linspace(0, 1, 40_000)).abs().max() < 0.01  # Kolmogorov's bound at 0.1% is 0.0098


def test_a_determinants_gradient_does_not_depend_on_the_layout(out):
    def function(model, y, matrices):
        shifted = matrices + model.shift
        return shifted.det().tanh().sum() + torch.linalg.slogdet(shifted.mT).logabsdet.sum() + y.sum()

    def batch(count):
        return torch.randn(count, 5), torch.randn(count, 3, 3) + 3 * torch.eye(3)

    x, matrices = batch(4)
    model = Formula(function, shift=nn.Parameter(torch.randn(3, 3) / 4))
    assert_follows_eager(model, out, [batch(3), batch(2), (x, matrices.mT)])
