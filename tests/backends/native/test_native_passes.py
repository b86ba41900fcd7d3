"""Each pass of the native path applies where it should, and leaves every result as it was."""

import pytest
import torch
import torch.nn.functional as F
from pass_models import (
    Net,
    attention,
    convolutional,
    language_model,
    operators_after,
    traced_graph,
)
from torch import nn

from trainexport import ops
from trainexport.backends.fx.passes.channels_last import channels_last
from trainexport.backends.native.passes.aten_calls import _GENERATED, CALL_ATEN, aten_calls
from trainexport.backends.native.passes.compiler_forms import compiler_forms
from trainexport.backends.native.passes.short_attention import keep_short_attention
from trainexport.backends.native.passes.tiled_pooling import pool_by_tiles
from trainexport.passes import chunked_loss, partition
from trainexport.passes.pipeline import fuse_loss_gradient


@pytest.mark.parametrize(
    ("pool", "tiled"), [(nn.MaxPool2d(2), True), (nn.MaxPool2d((3, 2)), True), (nn.MaxPool2d(3, 2, 1), False)]
)
def test_pooling_layout_and_normalisation(pool, tiled):
    left = operators_after([channels_last, pool_by_tiles, compiler_forms], *convolutional(pool))
    assert {"channels_innermost", "batch_norm_by_rows", "batch_norm_backward_by_rows"} <= set(left)
    assert ("tiled_max_pool" in left, "tiled_max_pool_backward" in left) == (tiled, tiled)


@pytest.mark.parametrize(("length", "kind"), [(5, "causal"), (5, "masked"), (5, "plain"), (129, "causal")])
def test_short_attention_keeps_its_weights(length, kind):
    left = operators_after([keep_short_attention, compiler_forms], *attention(length, kind))
    assert ("short_attention_backward" in left, "attention_backward" in left) == (length == 5, length > 5)
    assert "product_then_bias" in left


def test_attention_whose_backward_is_in_another_graph_keeps_its_log_sum_exp():
    for graph in partition.split(traced_graph(*attention(5))):
        assert keep_short_attention(graph) == graph


@pytest.mark.parametrize("bias", [False, True])
def test_the_loss_is_computed_in_one_piece(bias):
    passes = [fuse_loss_gradient, chunked_loss.chunk_loss, compiler_forms]
    assert "whole_linear_cross_entropy" in operators_after(passes, *language_model(bias))


def test_only_a_rare_operator_is_kept_from_inductor():
    model = Net(lambda x, y, fc: F.mse_loss(fc(x).cumsum(1).tanh(), y), fc=nn.Linear(4, 4))
    graph = aten_calls(traced_graph(model, torch.randn(6, 4), torch.randn(6, 4)), torch.device("cpu"))
    called = {node.args["operator_name"] for node in graph.nodes if node.op == CALL_ATEN}
    assert called == {"aten.cumsum.default", "aten.flip.default"}


def test_each_operator_that_is_left_to_inductor_is_in_the_table():
    assert {row.name for row in ops.rows()} >= _GENERATED
