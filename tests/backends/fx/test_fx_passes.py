"""Each pass of the fx backend applies where it should, and leaves every result as it was."""

import functools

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
    wide_layers,
)
from torch import nn

import trainexport
from cases.oracle import assert_trains_as_eager
from trainexport._torch import running
from trainexport.artifact.reader import Artifact
from trainexport.backends.fx import kernels
from trainexport.backends.fx.passes import products
from trainexport.backends.fx.passes.bind_attention import bind_cpu_attention, bind_cuda_attention
from trainexport.backends.fx.passes.channels_last import channels_last
from trainexport.backends.fx.passes.products import keep_rows_on_threads
from trainexport.backends.fx.passes.raise_early import raise_early
from trainexport.backends.fx.target import Target
from trainexport.errors import Fault
from trainexport.execution import interpreter
from trainexport.ir import sizes
from trainexport.ir.pipeline import Pipeline
from trainexport.passes import chunked_loss, partition
from trainexport.passes.pipeline import fuse_loss_gradient


def test_attention_runs_on_the_cpu_kernel():
    left = operators_after([bind_cpu_attention], *attention(5, "masked"))
    assert [name for name in left if "attention" in name] == ["cpu_attention", "cpu_attention_backward"]


def test_the_cuda_kernel_takes_only_widths_that_it_can_align():
    graph = traced_graph(*attention(5, width=3))
    assert bind_cuda_attention(graph, Target("cuda")) == graph


def test_the_log_sum_exp_of_the_cuda_kernel_is_cut_to_size_only_between_graphs():
    graph = traced_graph(*attention(5))
    bind = functools.partial(Pipeline("test", [bind_cuda_attention]).run, target=Target("cuda"))
    forward, backward = (node for node in bind(graph).nodes if "cuda_attention" in node.op)
    assert backward.ref("logsumexp") == forward.results[1].name
    assert sizes.evaluate(forward.results[1].dims[2], {}) == 32
    first, second = map(bind, partition.split(graph))
    assert "aten.slice.Tensor" in {node.op for node in first.nodes}
    (padding,) = (node for node in second.nodes if node.op == "aten.constant_pad_nd.default")
    assert sizes.evaluate(padding.args["pad"][1].expression, {}) == 27


def test_an_image_is_converted_once_for_both_passes():
    left = operators_after([channels_last], *convolutional(nn.MaxPool2d(2)))
    assert (left.count("channels_innermost"), left.count("in_layout_of")) == (1, 1)


def test_a_guard_raises_at_once():
    model, x, y = language_model(False)
    left = operators_after([raise_early], model, x, y)
    assert "check_index" in left and not {"guard_index", "first_fault"} & set(left)
    graph, known = raise_early(traced_graph(model, x, y)), model.state_dict() | {"x": x + 300, "y": y}
    with pytest.raises(Fault):
        interpreter.run(graph, [known[port.key] for port in graph.inputs], x.device)


@pytest.mark.parametrize("bias", [False, True])
def test_the_loss_in_chunks(bias, monkeypatch):
    monkeypatch.setattr(chunked_loss, "CHUNK_BYTES", 1)  # three chunks, the last one shorter
    assert "nll_loss_backward" not in operators_after([fuse_loss_gradient], *language_model(bias, scale=3))
    for scale in (1, 3):
        left = operators_after([fuse_loss_gradient, chunked_loss.chunk_loss], *language_model(bias, scale=scale))
        assert "linear_cross_entropy" in left and not {"mm", "addmm", "_log_softmax"} & set(left)


@pytest.mark.parametrize(("batch", "threads", "applies"), [(5, 2, True), (5, 3, True), (70, 2, True), (5, 5, False)])
def test_threads_keep_their_rows_of_a_weight(batch, threads, applies):
    left = operators_after([keep_rows_on_threads], *wide_layers(batch), threads=threads)
    forms = {"blocks_of_outputs", "blocks_of_terms", "blocks_of_gradient"}
    assert {*left} & {*forms, "mm", "addmm"} == (forms if applies else {"mm", "addmm"})


@pytest.fixture
def onednn_everywhere(monkeypatch):
    """Every product goes to oneDNN, whatever its size and the processor. The list gains an item for each."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    calls, product = [], running.onednn_product
    monkeypatch.setattr(running, "onednn_product", lambda *pair: calls.append(None) or product(*pair))
    monkeypatch.setattr(kernels.products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(kernels.products, "MIN_WORK", 1)
    monkeypatch.setattr(kernels.products, "MIN_ROUND_WORK", 1)
    monkeypatch.setattr(products, "MIN_MATRIX", 1)
    return calls


@pytest.mark.parametrize(("rows", "terms", "columns"), [(512, 64, 128), (128, 64, 512), (200, 3, 130)])
def test_a_weights_gradient_on_onednn_is_contiguous_whichever_factor_is_copied(rows, terms, columns, onednn_everywhere):
    left, right = torch.randn(terms, rows).t(), torch.randn(terms, columns)
    found = kernels.products.large_product(left, right)
    torch.testing.assert_close(found, left @ right, rtol=1e-5, atol=1e-4)
    assert found.is_contiguous() and len(onednn_everywhere) == 1


def test_a_mid_sized_product_goes_to_onednn_only_at_round_sizes(onednn_everywhere, monkeypatch):
    monkeypatch.setattr(kernels.products, "MIN_WORK", 1 << 26)
    kernels.products.large_product(torch.randn(33, 256), torch.randn(256, 256))
    assert not onednn_everywhere
    kernels.products.large_product(torch.randn(32, 256), torch.randn(256, 256))
    assert onednn_everywhere


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("backend", ["fx", pytest.param("native", marks=pytest.mark.slow)])
def test_both_forms_of_product_train_as_eager_at_any_batch_size(
    backend, out, onednn_everywhere, two_threads, monkeypatch
):
    monkeypatch.setattr(kernels.products, "MIN_WORK", 1 << 20)  # so that the small batches go in blocks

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
        assert keep_rows_on_threads(graph, Target(threads=2)) != graph


def test_large_products_on_onednn(onednn_everywhere):
    left = operators_after([products.use_onednn], *wide_layers(9), onednn=True)
    assert left.count("large_product") == len(onednn_everywhere) == 5 and not {"mm", "addmm"} & set(left)
    onednn_everywhere.clear()
    operators_after([fuse_loss_gradient, chunked_loss.chunk_loss], *language_model(True))
    assert len(onednn_everywhere) == 4  # the logits, and the gradients of the hidden state, the weight and the bias
