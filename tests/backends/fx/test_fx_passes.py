"""Each optimisation applies where it should, and leaves every result as it was."""

import math

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import nn

import trainexport
from cases.oracle import assert_close, assert_trains_as_eager
from trainexport._torch import running
from trainexport.analysis import aliasing
from trainexport.artifact.reader import Artifact
from trainexport.backends.fx.passes import chunked_loss, chunked_loss_kernel, onednn_products
from trainexport.backends.fx.passes.channels_last import channels_last
from trainexport.backends.fx.passes.reuse import reuse_operands
from trainexport.backends.fx.passes.row_blocks import keep_rows_on_threads
from trainexport.backends.native.passes.compiler_forms import compiler_forms
from trainexport.backends.native.passes.short_attention import keep_short_attention
from trainexport.capture import shapes
from trainexport.capture.batch import Batch
from trainexport.capture.encode import Constants
from trainexport.capture.model import Model
from trainexport.capture.model_call import ModelCall
from trainexport.capture.trace import trace
from trainexport.execution import interpreter
from trainexport.ir import edit
from trainexport.passes.guards.insertion import add_guards
from trainexport.passes.pipeline import fuse_loss_gradient, pool_before_relu, recognise_gelu
from trainexport.passes.tied_embedding import add_rows_directly


class Net(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)

    def forward(self, x, y):
        return self.function(x, y, **self.layers)


def operators_after(passes, model, x, y):
    """Asserts that the passes change no output, and returns the names of the operators that are left."""
    model_call = ModelCall(Model(model), Batch(model.forward, (x, y), {}, None, False))
    traced = trace(model_call, shapes.batch_axes(model_call.batch.tensors), Constants(), dict(model.named_parameters()))
    graph = add_guards(traced.graph)[0]
    before = after = edit.prune(replace(graph, outputs=tuple(port for port in graph.outputs if port.role != "output")))
    for each in passes:
        after = each(after)
    known = model.state_dict() | {"x": x, "y": y}
    with torch.no_grad():
        found, expected = (
            interpreter.run(g, [known[p.key].clone() for p in g.inputs], x.device) for g in (after, before)
        )
    for port, *pair in zip(before.outputs, found, expected, strict=True):
        assert_close(port.key, *pair, 2e-6, 2e-5)
    return [node.op.split(".")[1] for node in after.nodes]


def gpt_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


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


def convolutional(pool, extra=lambda active: 0):
    def function(x, y, conv, norm):
        active = norm(conv(x)).relu()
        return pool(active).square().mean() + extra(active)

    flat = torch.randn(3, 2, 12, 8).round().repeat_interleave(2, 3)  # equal neighbours make ties
    return Net(function, conv=nn.Conv2d(2, 8, 1, bias=False), norm=nn.BatchNorm2d(8)), flat, torch.zeros(3)


@pytest.mark.parametrize(
    ("pool", "tiled"), [(nn.MaxPool2d(2), True), (nn.MaxPool2d((3, 2)), True), (nn.MaxPool2d(3, 2, 1), False)]
)
def test_pooling_layout_and_normalisation(pool, tiled):
    left = operators_after([pool_before_relu], *convolutional(pool))
    assert left.index("max_pool2d_with_indices") < left.index("relu")
    left = operators_after([pool_before_relu], *convolutional(pool, torch.mean))
    assert left.index("max_pool2d_with_indices") > left.index("relu")
    left = operators_after([channels_last, compiler_forms], *convolutional(pool))
    assert {"channels_innermost", "batch_norm_by_rows", "batch_norm_backward_by_rows"} <= set(left)
    assert ("tiled_max_pool" in left, "tiled_max_pool_backward" in left) == (tiled, tiled)


def language_model(bias, tied=False, scale=1, padding=None):
    table, head = nn.Embedding(300, 6, padding_idx=padding), nn.Linear(6, 300, bias=bias)
    head.weight = table.weight if tied else head.weight

    def function(x, y, table, head):
        loss = F.cross_entropy(head(table(x)).flatten(0, 1), y.flatten())
        return loss if scale == 1 else loss * scale

    x, y = torch.randint(9, (7, 23)), torch.randint(300, (7, 23))
    return Net(function, table=table, head=head), x, y.masked_fill(x == 2, -100)


@pytest.mark.parametrize("bias", [False, True])
def test_the_loss_in_chunks(bias, monkeypatch):
    monkeypatch.setattr(chunked_loss, "CHUNK_BYTES", 1)  # three chunks, the last one shorter
    assert "nll_loss_backward" not in operators_after([fuse_loss_gradient], *language_model(bias, scale=3))
    left = operators_after([fuse_loss_gradient, chunked_loss.chunk_loss], *language_model(bias))
    assert chunked_loss_kernel.linear_cross_entropy.__name__ in left and not {"mm", "addmm", "_log_softmax"} & set(left)
    assert "whole_linear_cross_entropy" in operators_after(
        [fuse_loss_gradient, chunked_loss.chunk_loss, compiler_forms], *language_model(bias)
    )
    assert "mm" in operators_after([fuse_loss_gradient, chunked_loss.chunk_loss], *language_model(bias, scale=3))


@pytest.mark.parametrize("padding", [None, 3])
def test_a_tied_embedding_needs_no_table_of_zeros(padding):
    left = operators_after([add_rows_directly], *language_model(False, tied=True, padding=padding))
    assert "index_add" in left and "embedding_dense_backward" not in left


@pytest.mark.parametrize(("length", "kind"), [(5, "causal"), (5, "masked"), (5, "plain"), (129, "causal")])
def test_short_attention_keeps_its_weights(length, kind):
    def function(x, y, fc):
        query, key, value = fc(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        mask = y > 0 if kind == "masked" else None
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=kind == "causal").square().mean()

    y = torch.randn(3, 1, length, length)
    y[0, 0, 1] = -1  # a row that attends to nothing
    model = Net(function, fc=nn.Linear(4, 24))
    left = operators_after([keep_short_attention, compiler_forms], model, torch.randn(3, length, 4), y)
    assert ("short_attention_backward" in left, "attention_backward" in left) == (length == 5, length > 5)
    assert "product_then_bias" in left


def wide_layers(batch):
    """One weight is used transposed, with a bias, and the other as it is stored."""

    def function(x, y, first, second):
        return F.mse_loss(first(x).tanh() @ second.weight, y)

    model = Net(function, first=nn.Linear(200, 192), second=nn.Linear(200, 192, bias=False))
    return model, torch.randn(batch, 200), torch.randn(batch, 200)


@pytest.mark.parametrize(("batch", "threads", "applies"), [(5, 2, True), (5, 3, True), (70, 2, True), (5, 5, False)])
def test_threads_keep_their_rows_of_a_weight(batch, threads, applies):
    left = operators_after([lambda graph: keep_rows_on_threads(graph, threads)], *wide_layers(batch))
    forms = {"blocks_of_outputs", "blocks_of_terms", "blocks_of_gradient"}
    assert {*left} & {*forms, "mm", "addmm"} == (forms if applies else {"mm", "addmm"})


@pytest.fixture
def onednn_everywhere(monkeypatch):
    """Every product goes to oneDNN, whatever its size and the processor. The list gains an item for each."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    calls, product = [], running.onednn_product
    monkeypatch.setattr(running, "onednn_product", lambda *pair: calls.append(None) or product(*pair))
    for name, value in {"onednn_is_faster": lambda: True, "MIN_WORK": 1, "MIN_MATRIX": 1}.items():
        monkeypatch.setattr(onednn_products, name, value)
    return calls


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("backend", ["fx", pytest.param("native", marks=pytest.mark.slow)])
def test_both_forms_of_product_train_as_eager_at_any_batch_size(backend, out, onednn_everywhere, two_threads):
    def function(x, y, first, second, odd):
        return F.mse_loss(odd(first(x).tanh() @ second.weight), y)

    layers = {"first": nn.Linear(200, 192), "second": nn.Linear(200, 192, bias=False), "odd": nn.Linear(200, 37)}
    model, batches = Net(function, **layers), [(torch.randn(n, 200), torch.randn(n, 37)) for n in (6, 1, 2, 65, 300)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    trainexport.build(model, out, batches[0], optimizer=optimizer, native=backend == "native")
    assert_trains_as_eager(trainexport.load(out, backend=backend), model, optimizer, batches)
    assert onednn_everywhere


def test_gradients_round_as_the_step_does_on_wide_layers(out, two_threads):
    """Muon magnifies a last bit, so the build's check would refuse if the graphs took different forms."""
    model = nn.Sequential(nn.Linear(256, 512, bias=False), nn.Tanh(), nn.Linear(512, 256, bias=False))
    x, y = torch.randn(32, 256), torch.randn(32, 256)
    optimizer = torch.optim.Muon(model.parameters(), lr=0.02)
    trainexport.build(model, out, (x,), loss="mse", target=y, optimizer=optimizer)
    artifact = Artifact(out)
    for name in ("step", "gradients"):
        graph = artifact.graph(name)
        assert keep_rows_on_threads(graph, 2) != graph


def test_large_products_on_onednn(onednn_everywhere):
    left = operators_after([onednn_products.use_onednn], *wide_layers(9))
    assert left.count("large_product") == len(onednn_everywhere) == 5 and not {"mm", "addmm"} & set(left)
    onednn_everywhere.clear()
    operators_after([fuse_loss_gradient, chunked_loss.chunk_loss], *language_model(True))
    assert len(onednn_everywhere) == 2


def test_only_dead_operands_are_written_over():
    def function(x, y, fc):
        hidden = fc(x)
        view = hidden.t()
        return ((hidden + y).relu() + x.sigmoid() + (hidden * 2).tanh()).sum() + (view * view).sum()

    reuse = lambda graph: reuse_operands(graph, aliasing.owners(graph.nodes))  # noqa: E731
    left = operators_after([reuse], Net(function, fc=nn.Linear(4, 4)), torch.randn(6, 4), torch.randn(6, 4))
    assert {"relu_", "tanh_", "add_", "add", "sigmoid"} <= set(left)
