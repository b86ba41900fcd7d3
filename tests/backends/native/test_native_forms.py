"""The forms that the native path gives to Inductor, and the operators that it keeps from it."""

import copy
import itertools
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import python
from torch import nn

import trainexport
from cases.oracle import assert_trains_as_eager
from trainexport.artifact.reader import Artifact
from trainexport.backends.native import pipeline
from trainexport.backends.native.passes import compiler_forms, short_attention, tiled_pooling
from trainexport.backends.native.passes.aten_calls import CALL_ATEN

EDGES = (math.nan, math.inf, -math.inf, 0.0, 1.0)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_tiled_max_pool_picks_the_element_that_aten_picks():
    windows = torch.tensor([*itertools.product(EDGES, repeat=4)]).view(-1, 1, 2, 2).requires_grad_()
    expected = F.max_pool2d(windows, 2)
    grad = torch.randn_like(expected)
    found, places = tiled_pooling.tiled_max_pool(windows.detach(), [2, 2])
    assert_same(found, expected.detach())
    spread = tiled_pooling.tiled_max_pool_backward(grad, [2, 2], places)
    assert_same(spread, torch.autograd.grad(expected, windows, grad)[0])


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("where", ["query", "mask element", "mask row"])
def test_short_attention_on_edge_values(where, edge):
    query, key, value, grad = torch.randn(4, 1, 2, 5, 8)
    mask = torch.zeros(1, 2, 5, 5)
    {"query": query[0, 0, 1, 2], "mask element": mask[0, 0, 1, 2], "mask row": mask[0, 0, 1]}[where].fill_(edge)
    found, weights = short_attention.short_attention(query, key, value, mask, False, 0.5)
    gradients = short_attention.short_attention_backward(grad, query, key, value, weights, 0.5)
    leaves = [each.clone().requires_grad_() for each in (query, key, value)]
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*leaves, mask, scale=0.5)
    assert_same((found, *gradients), (expected.detach(), *torch.autograd.grad(expected, leaves, grad)))


@pytest.mark.parametrize("edge", EDGES)
@pytest.mark.parametrize("labels", [(1, -100, 2), (-100, -100, -100)])
def test_linear_cross_entropy_on_edge_values(labels, edge):
    hidden, weight, bias, target = torch.randn(3, 4), torch.randn(4, 5), torch.randn(5), torch.tensor(labels)
    bias[0] = edge
    found = compiler_forms.whole_linear_cross_entropy(hidden, weight, bias, target, -100, ("hidden", "weight"))
    leaves = [each.clone().requires_grad_() for each in (hidden, weight)]
    loss = F.cross_entropy(leaves[0] @ leaves[1] + bias, target)
    assert_same(found, (loss.detach(), *torch.autograd.grad(loss, leaves)))


@pytest.mark.parametrize("edge", EDGES)
def test_batch_norm_by_rows_on_edge_values(edge):
    images, grad = torch.randn(2, 2, 3, 4, 4)
    images[1, 1, 2, 3], images[:, 2] = edge, 1.0
    weight, bias, mean, variance = torch.rand(4, 3)
    found, batch_mean, scale, *_ = compiler_forms.batch_norm_by_rows(
        images, weight, bias, mean, variance, True, 0.1, 0.1
    )
    gradients = compiler_forms.batch_norm_backward_by_rows(grad, images, weight, batch_mean, scale)
    leaves = [each.clone().requires_grad_() for each in (images, weight, bias)]
    expected = F.batch_norm(leaves[0], mean, variance, *leaves[1:], True, 0.1, 0.1)
    assert_same((found, *gradients), (expected.detach(), *torch.autograd.grad(expected, leaves, grad)))


@pytest.mark.parametrize("name", ["mlp", "cnn", pytest.param("gpt", marks=pytest.mark.slow)])
def test_the_usual_layers_are_all_fused(name, workload):
    graph = pipeline.for_compiler(Artifact(workload(name)[2]).graph("step"), torch.device("cpu"))
    called = {node.args["operator_name"] for node in graph.nodes if node.op == CALL_ATEN}
    # Inductor has no scan and no convolution of its own on the CPU.
    assert called <= {"aten.cumsum.default", "aten.convolution.default", "aten.convolution_backward.default"}


class Net(nn.Module):
    """Gives each position of each of its body's results a weight of its own."""

    def __init__(self, layer, body):
        super().__init__()
        self.layer, self.body = layer, body

    def forward(self, x):
        results = self.body(self.layer(x))
        return sum((h - torch.linspace(-1, 2, h[0].numel()).view(h.shape[1:])).square().mean() for h in results)


def assert_native_matches(model, shape, out):
    batches = [(torch.randn(rows, *shape),) for rows in (8, 5, 13)]
    trainexport.build(model, out, batches[0], optimizer={"name": "sgd", "lr": 0.1}, native=True)
    library = Artifact(out).manifest.native["cpu"].libraries[0]
    assert all(eval(condition, {"batch": len(x)}) for condition in library.conditions for (x,) in batches)
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert_trains_as_eager(trainexport.load(out, backend="native"), model, optimizer, batches)


def pools(h):
    found = [F.max_pool2d(h, 3, 2, ceil_mode=True), F.adaptive_avg_pool2d(h, 3), F.lp_pool2d(h, 2, 3, 2, True)]
    for padding, counted in ((0, True), (1, True), (1, False)):
        found.append(F.avg_pool1d(h.flatten(2), 3, 2, padding, True, counted))
        found.append(F.avg_pool2d(h, 3, 2, padding, True, counted))
        found.append(F.avg_pool3d(h.unsqueeze(1), 3, 2, padding, True, counted))
    return [*found, F.avg_pool2d(h, 3, 2, ceil_mode=True, divisor_override=2), F.avg_pool3d(h.unsqueeze(1), 2), h % 0.7]


@pytest.mark.slow
def test_pooling_with_windows_that_overhang(out):
    assert_native_matches(Net(nn.Conv2d(2, 4, 1), pools), (2, 8, 8), out)


def accumulations(h):
    """All three add channels-last values into a contiguous tensor."""
    patches = h.unflatten(2, (16, 16, 3)).permute(0, 4, 2, 3, 1).reshape(-1, 768, 4)
    columns = h.unflatten(2, (256, 3)).transpose(2, 3)
    added = torch.zeros(h.shape[0], 2, 3, 256).index_add(1, torch.tensor([0, 1, 1, 0]), columns)
    picked = (h.view(-1, 4, 3, 256) * 2)[:, torch.tensor([0, 3, 3])].transpose(2, 3)
    return F.fold(patches, (32, 32), 16, stride=16), added, picked


@pytest.mark.slow
def test_accumulating_channels_last_values(out):
    """In a process of its own, as Inductor's code for this wrote past its buffer."""
    python(
        "import sys; sys.path[:0] = sys.argv[2:]; from test_native_forms import *\n"
        "torch.manual_seed(0); assert_native_matches(Net(nn.Linear(4, 768), accumulations), (4, 4), sys.argv[1])",
        out,
        Path(__file__).parent,
        Path(__file__).parents[2],
    )
