"""Small models for the tests of passes, and a check that a pass changes no result."""

import math

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import nn
from tracing import trace

from cases.oracle import assert_close
from trainexport.backends.fx import kernels  # noqa: F401 (it registers the kernels' functions)
from trainexport.backends.fx.target import Target
from trainexport.capture import shapes
from trainexport.capture.batch import Batch
from trainexport.capture.encode import Constants
from trainexport.capture.model import Model
from trainexport.capture.model_call import ModelCall
from trainexport.execution import interpreter
from trainexport.ir import edit, sizes
from trainexport.ir.pipeline import Pipeline
from trainexport.passes.guards.insertion import add_guards


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x, y):
        return self.function(x, y, **self.layers)


def traced_graph(model, x, y):
    model_call = ModelCall(Model(model), Batch(model.forward, (x, y), {}, None, False))
    traced = trace(model_call, shapes.batch_axes(model_call.batch.tensors), Constants(), dict(model.named_parameters()))
    graph = add_guards(traced.graph)[0]
    return edit.prune(replace(graph, outputs=tuple(port for port in graph.outputs if port.role != "output")))


def operators_after(passes, model, x, y, **target):
    """Asserts that the passes change no output, and that each value has the type that the graph declares.

    Returns the names of the operators that are left.
    """
    before = traced_graph(model, x, y)
    after = Pipeline("test", passes).run(before, target=Target(**target), device=x.device)
    known = model.state_dict() | {"x": x, "y": y}
    with torch.no_grad():
        found, expected = (
            interpreter.run(graph, [known[port.key].clone() for port in graph.inputs], x.device, assert_declared_types)
            for graph in (after, before)
        )
    for port, *pair in zip(before.outputs, found, expected, strict=True):
        assert_close(port.key, *pair, 2e-6, 2e-5)
    return [node.op.split(".")[1] for node in after.nodes]


def assert_declared_types(node, scope):
    for value in node.values():
        declared = getattr(torch, value.dtype), [sizes.evaluate(size, scope) for size in value.dims]
        assert (scope[value.name].dtype, list(scope[value.name].shape)) == declared, node


def gpt_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def convolutional(pool, extra=lambda active: 0):
    def function(x, y, conv, norm):
        active = norm(conv(x)).relu()
        return pool(active).square().mean() + extra(active)

    flat = torch.randn(3, 2, 12, 8).round().repeat_interleave(2, 3)  # equal neighbours make ties
    return Net(function, conv=nn.Conv2d(2, 8, 1, bias=False), norm=nn.BatchNorm2d(8)), flat, torch.zeros(3)


def language_model(bias, tied=False, scale=1, padding=None):
    table, head = nn.Embedding(300, 6, padding_idx=padding), nn.Linear(6, 300, bias=bias)
    head.weight = table.weight if tied else head.weight

    def function(x, y, table, head):
        loss = F.cross_entropy(head(table(x)).flatten(0, 1), y.flatten())
        return loss if scale == 1 else loss * scale

    x, y = torch.randint(9, (7, 23)), torch.randint(300, (7, 23))
    return Net(function, table=table, head=head), x, y.masked_fill(x == 2, -100)


def wide_layers(batch):
    """One weight is used transposed, with a bias, and the other as it is stored."""

    def function(x, y, first, second):
        return F.mse_loss(first(x).tanh() @ second.weight, y)

    model = Net(function, first=nn.Linear(200, 192), second=nn.Linear(200, 192, bias=False))
    return model, torch.randn(batch, 200), torch.randn(batch, 200)


def attention(length, kind="causal", width=4):
    def function(x, y, fc):
        query, key, value = fc(x).unflatten(2, (3, 2, width)).permute(2, 0, 3, 1, 4)
        mask = y > 0 if kind == "masked" else None
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=kind == "causal").square().mean()

    y = torch.randn(3, 1, length, length)
    y[0, 0, 1] = -1  # a row that attends to nothing
    return Net(function, fc=nn.Linear(4, 6 * width)), torch.randn(3, length, 4), y
