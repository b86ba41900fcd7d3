"""A head of many classes never has its full logits, and spends nothing on rows whose label is ignored."""

import onnx
import pytest
import torch
from helpers import assert_follows_eager
from language_models import CLASSES, FREE, WIDTH, Adapted, text
from torch.profiler import ProfilerActivity, profile

import trainexport
from cases.oracle import assert_close
from trainexport.artifact.reader import Artifact
from trainexport.backends.fx import pipeline
from trainexport.backends.fx.passes import packed_products
from trainexport.backends.onnx.passes import weight_blocks
from trainexport.backends.onnx.rules import loss_head
from trainexport.passes import chunked_loss

pytestmark = pytest.mark.filterwarnings("ignore:.*frozen matrices are stored")
HEADS = {
    "frozen": ({}, None),
    "tied and trained": ({"trains_head": True}, None),
    "trained with a bias": ({"trains_head": True, "tied": False}, None),
    "packed with a bias": ({"tied": False}, "int8"),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for module in (chunked_loss, loss_head):
        monkeypatch.setattr(module, "CHUNK_BYTES", 1)


@pytest.mark.parametrize("name", HEADS)
def test_it_trains_and_evaluates_as_eager(name, out):
    model, batches = Adapted(**HEADS[name][0]), [text(2, 6), text(7, 33), text(2, 5, ignored=1), text(1, 3, ignored=0)]
    assert_follows_eager(model, out, batches, frozen=HEADS[name][1], dynamic_shapes=(FREE, FREE))
    for backend in ("fx", "onnx"):
        trainer, (ids, labels) = trainexport.load(out, backend=backend), batches[1]
        model.load_state_dict({name: torch.as_tensor(each) for name, each in trainer.state_dict().items()})
        assert_close("the loss", trainer.evaluate(ids, labels).loss, model(ids, labels), relative=1e-5)
        nothing = torch.full_like(labels, -100)
        assert torch.as_tensor(trainer.evaluate(ids, nothing).loss).isnan()  # as in eager
        assert not any(each.any() for each in trainer.gradients(ids, nothing).values())
        with pytest.raises(trainexport.InputError, match="'labels'"):
            trainer.step(ids, torch.full_like(labels, CLASSES))
    graph = onnx.shape_inference.infer_shapes(onnx.load(out / "onnx/step.onnx")).graph
    assert "LogSoftmax" not in {node.op_type for node in graph.node}


@pytest.mark.compiled
def test_the_native_library_calls_the_same_kernel(out):
    batches = [text(2, 6), text(7, 33), text(2, 5, ignored=1)]
    assert_follows_eager(Adapted(trains_head=True), out, batches, ["native"], dynamic_shapes=(FREE, FREE))


@pytest.mark.parametrize("frozen", [None, "int4"])
def test_ignored_rows_cost_no_projection(frozen, out):
    trainer = trainexport.load(trainexport.build(Adapted(), out, text(2, 50), optimizer="sgd", frozen=frozen))

    def operations(batch):
        with profile(activities=[ProfilerActivity.CPU], with_flops=True) as profiled:
            trainer.step(*batch)
        return sum(event.flops for event in profiled.events() if "mm" in event.name)

    saved = operations(text(2, 50, ignored=0)) - operations(text(2, 50, ignored=1))
    assert saved >= 99 * 2 * CLASSES * WIDTH


@pytest.mark.parametrize("backends", [["fx", "onnx"], pytest.param(["native"], marks=pytest.mark.compiled)], ids=str)
def test_a_large_packed_weight_is_multiplied_in_blocks(backends, out, monkeypatch):
    class Distilled(Adapted):
        def forward(self, ids, labels):
            return self.logits(ids).logsumexp(2).mean()

    monkeypatch.setattr(weight_blocks, "_BLOCK", 800 * WIDTH)
    monkeypatch.setattr(packed_products, "BLOCK", 23 * WIDTH)
    assert_follows_eager(Distilled(tied=False), out, [text(2, 6), text(3, 6)], backends, frozen="int4")
    nodes = pipeline.schedule(Artifact(out).graph("step")).nodes()
    assert {node.args["is_transposed"] for node in nodes if node.op == packed_products.PACKED_PRODUCT} == {False, True}
