"""`interpolate` with fractional scales, where eager's kernels ignore the scale of an axis that keeps or doubles."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trainexport
from cases.oracle import assert_trains_as_eager
from trainexport.artifact.reader import Artifact

SCALES = (1.2, 2.2, 1.1)
MODES = {
    1: ("nearest", "nearest-exact", "linear"),
    2: ("nearest", "nearest-exact", "bilinear", "bicubic"),
    3: ("nearest", "nearest-exact", "trilinear"),
}
# Axes that keep their size, double it, or do neither. The 2-D kernel is another one for large images.
LENGTHS = {1: [(7,), (4,), (5,)], 2: [(7, 6), (4, 4), (4, 6), (4, 70), (120, 4)], 3: [(7, 6, 11), (4, 4, 3)]}


class Resizing(nn.Module):
    def __init__(self, count, modes, scales=SCALES, prepare=torch.Tensor.contiguous, **options):
        super().__init__()
        self.conv = getattr(nn, f"Conv{count}d")(2, 4, 1)
        self.resize = lambda x: [F.interpolate(prepare(x), None, scales[:count], mode, **options) for mode in modes]

    def forward(self, x):
        """Each position has a weight of its own."""
        found = self.resize(self.conv(x))
        return sum((h * torch.arange(h[0].numel()).view(h.shape[1:]).sin()).square().mean() for h in found)


def assert_matches(model, out, backend, lengths, dynamic=True):
    batches = [(torch.randn(rows, 2, *each),) for rows, each in enumerate(lengths, 2)]
    axes = dict.fromkeys([0, *(range(2, batches[0][0].dim()) if dynamic else ())], torch.export.Dim.DYNAMIC)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"onnx": backend == "onnx", "native": backend == "native"}
    trainexport.build(model, out, batches[0], optimizer=optimizer, dynamic_shapes=(axes,), **options)
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert_trains_as_eager(trainexport.load(out, backend=backend), model, optimizer, batches)


@pytest.mark.parametrize(
    "backend", ["fx", *(pytest.param(name, marks=pytest.mark.slow) for name in ("onnx", "native"))]
)
@pytest.mark.parametrize("count", MODES)
def test_every_mode_at_dynamic_sizes(count, backend, out):
    assert_matches(Resizing(count, MODES[count]), out, backend, LENGTHS[count])
    if backend == "native":
        (library,) = Artifact(out).manifest.native["cpu"].libraries
        assert not any("==" in condition for condition in library.conditions), library.conditions


@pytest.mark.parametrize("backend", ["fx", "onnx"])
def test_static_sizes_that_both_stay(backend, out):
    assert_matches(Resizing(2, MODES[2], (1.2, 1.1)), out, backend, [(4, 6)], dynamic=False)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"antialias": True}, {"align_corners": True}, {"recompute_scale_factor": True}])
def test_other_options(options, out):
    assert_matches(Resizing(2, ("bilinear", "bicubic"), **options), out, "fx", LENGTHS[2])


def test_nearest_follows_the_kernel_for_channels_last(out):
    model = Resizing(2, ("nearest",), prepare=lambda x: x.contiguous(memory_format=torch.channels_last))
    assert_matches(model, out, "fx", [(4, 70)], dynamic=False)
