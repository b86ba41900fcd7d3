"""Each pass on a graph that it must change, and on near misses that it must leave."""

import functools

import pytest
import torch
from tiny_graphs import call, graph, operators, rewritten, tensor

from trainexport.ir.graph import Graph, Input, Output, Size, Special, Value
from trainexport.passes.gelu import recognise_gelu
from trainexport.passes.loss_gradient import fuse_loss_gradient
from trainexport.passes.naming import name_values
from trainexport.passes.pool_first import pool_before_relu
from trainexport.passes.tied_embedding import add_rows_directly


@pytest.mark.parametrize(("half", "recognised"), [(0.5, True), (0.5001, False)])
def test_a_gelu_in_arithmetic_becomes_one_node(half, recognised):
    x, scaled, erf, raised, halved, y = (tensor(f"v{n}", "rows", 4) for n in range(6))
    nodes = [
        call("div.Tensor", scaled, self=x, other=2**0.5),
        call("erf", erf, self=scaled),
        call("add.Tensor", raised, self=erf, other=1),
        call("mul.Tensor", halved, self=x, other=half),
        call("mul.Tensor", y, self=halved, other=raised),
    ]
    before = graph([x], nodes, [y])
    after = rewritten(recognise_gelu, before, torch.randn(3, 4))
    assert operators(after) == (["gelu"] if recognised else operators(before))


def pooled_relu(threshold=0, returns_active=False):
    x, active, unpooled, x_grad = (tensor(name, 1, 2, 4, 4) for name in ("x", "active", "unpooled", "x_grad"))
    top, grad, at = tensor("top", 1, 2, 2, 2), tensor("grad", 1, 2, 2, 2), tensor("at", 1, 2, 2, 2, dtype="int64")
    window = {"kernel_size": (2, 2), "stride": (2, 2), "padding": (0, 0), "dilation": (1, 1), "ceil_mode": False}
    nodes = [
        call("relu", active, self=x),
        call("max_pool2d_with_indices", top, at, self=active, **window),
        call("max_pool2d_with_indices_backward", unpooled, grad_output=grad, self=active, **window, indices=at),
        call("threshold_backward", x_grad, grad_output=unpooled, self=active, threshold=threshold),
    ]
    return graph([x, grad], nodes, [top, x_grad, active] if returns_active else [top, x_grad])


def test_pooling_goes_before_a_relu_both_ways():
    after = rewritten(pool_before_relu, pooled_relu(), torch.randn(1, 2, 4, 4) - 0.8, torch.randn(1, 2, 2, 2))
    expected = "max_pool2d_with_indices relu threshold_backward max_pool2d_with_indices_backward"
    assert operators(after) == expected.split()


@pytest.mark.parametrize("before", [pooled_relu(threshold=1), pooled_relu(returns_active=True)])
def test_a_relu_with_another_use_stays_first(before):
    assert pool_before_relu(before) == before


@pytest.mark.parametrize(("reduction", "min_classes", "fused"), [(1, 5, True), (1, 6, False), (2, 5, False)])
def test_the_gradient_of_a_mean_cross_entropy_is_one_node(reduction, min_classes, fused):
    logs, picked, found = (tensor(name, 3, 5) for name in ("logs", "picked", "found"))
    grad, total, target = tensor("grad"), tensor("total"), tensor("target", 3, dtype="int64")
    options = {"weight": None, "reduction": reduction, "ignore_index": -100, "total_weight": total}
    float32 = Special("dtype", "float32")
    nodes = [
        call("nll_loss_backward", picked, grad_output=grad, self=logs, target=target, **options),
        call("_log_softmax_backward_data", found, grad_output=picked, output=logs, dim=1, input_dtype=float32),
    ]
    before = graph([grad, logs, target, total], nodes, [found])
    inputs = torch.tensor(2.0), torch.randn(3, 5).log_softmax(1), torch.tensor([4, -100, 0]), torch.tensor(2.0)
    after = rewritten(functools.partial(fuse_loss_gradient, min_classes=min_classes), before, *inputs)
    assert operators(after) == (["cross_entropy_backward"] if fused else operators(before))


@pytest.mark.parametrize(
    ("padding", "by_frequency", "direct"), [(-1, False, True), (2, False, True), (-1, True, False)]
)
def test_a_tied_embeddings_rows_are_added_to_the_other_gradient(padding, by_frequency, direct):
    other, table, total = (tensor(name, 5, 4) for name in ("other", "table", "total"))
    grad, ids = tensor("grad", "rows", 3, 4), tensor("ids", "rows", 3, dtype="int64")
    options = {"num_weights": 5, "padding_idx": padding, "scale_grad_by_freq": by_frequency}
    nodes = [
        call("embedding_dense_backward", table, grad_output=grad, indices=ids, **options),
        call("add.Tensor", total, self=table, other=other),
    ]
    inputs = torch.randn(2, 3, 4), torch.tensor([[0, 2, 2], [4, 0, 1]]), torch.randn(5, 4)
    after = rewritten(add_rows_directly, graph([grad, ids, other], nodes, [total]), *inputs)
    assert ("index_add" in operators(after), "embedding_dense_backward" in operators(after)) == (direct, not direct)


def test_tensors_are_named_by_key_or_by_layer_and_operator():
    w, a, b, c, d = (tensor(name, "n") for name in "wabcd")
    nodes = (
        call("_local_scalar_dense", Value("number", "float64"), self=w),
        call("mul.Tensor", a, self=w, other=Size("number"), layer="block.0"),
        call("neg", b, self=a, layer="block.0", phase="backward"),
        call("neg", c, self=b, phase="backward"),
        call("neg", d, self=c, phase="update"),
    )
    outputs = (Output("gradient", "fc.weight", "c"), Output("state", "fc.weight", "d"))
    after = rewritten(name_values, Graph((Input("state", "fc.weight", w),), nodes, outputs), torch.ones(1))
    expected = "fc_weight number block_0_mul block_0_backward_neg fc_weight_grad fc_weight_new"
    assert list(after.values()) == expected.split()
