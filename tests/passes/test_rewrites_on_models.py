"""Each rewrite of a traced model applies where it should, and leaves every result as it was."""

import math

import pytest
import torch
import torch.nn.functional as F
from pass_models import (
    Net,
    convolutional,
    gpt_gelu,
    language_model,
    operators_after,
)
from torch import nn

from trainexport.backends.native.passes.compiler_forms import compiler_forms
from trainexport.passes.pipeline import pool_before_relu, recognise_gelu
from trainexport.passes.tied_embedding import add_rows_directly


@pytest.mark.parametrize(
    ("activation", "recognised"),
    [
        (gpt_gelu, True),
        (lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))), True),
        (lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))), True),
        (lambda x: gpt_gelu(x, 0.0447), False),
        (lambda x: x * (1 + (x * 0.8 + 0.1).tanh()), False),
    ],
)
def test_gelu_is_recognised_by_its_values(activation, recognised):
    model = Net(lambda x, y, fc: F.mse_loss(activation(fc(x)), y), fc=nn.Linear(4, 4))
    left = operators_after([recognise_gelu], model, torch.randn(6, 4) * 4, torch.randn(6, 4))
    assert ("gelu" in left, "gelu_backward" in left, "tanh" in left or "erf" in left) == (
        recognised,
        recognised,
        not recognised,
    )
    operators_after([recognise_gelu, compiler_forms], model, torch.randn(6, 4) * 4, torch.randn(6, 4))


def test_a_gelu_whose_gradient_is_changed_keeps_that_gradient():
    def activation(x):
        return 0.5 * x * (1.0 + torch.erf(x.detach() / math.sqrt(2.0)))

    model = Net(lambda x, y, fc: F.mse_loss(activation(fc(x)), y), fc=nn.Linear(4, 4))
    assert "gelu_backward" not in operators_after([recognise_gelu], model, torch.randn(6, 4), torch.randn(6, 4))


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.MaxPool2d((3, 2)), nn.MaxPool2d(3, 2, 1)])
def test_pooling_comes_before_a_relu_that_nothing_else_reads(pool):
    left = operators_after([pool_before_relu], *convolutional(pool))
    assert left.index("max_pool2d_with_indices") < left.index("relu")
    left = operators_after([pool_before_relu], *convolutional(pool, torch.mean))
    assert left.index("max_pool2d_with_indices") > left.index("relu")


@pytest.mark.parametrize("padding", [None, 3])
def test_a_tied_embedding_needs_no_table_of_zeros(padding):
    left = operators_after([add_rows_directly], *language_model(False, tied=True, padding=padding))
    assert "index_add" in left and "embedding_dense_backward" not in left
