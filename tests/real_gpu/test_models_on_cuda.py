"""Models and loops on a real GPU, beside eager PyTorch on the CPU."""

import shutil
import warnings

import pytest
import torch
from helpers import twin

import trainexport
from cases import survey
from cases.architectures import MODELS, with_batches
from cases.hard_models import CASES
from cases.loops import LOOPS, assert_follows_eager
from cases.oracle import assert_trains_as_eager
from trainexport.backends.fx.lowering import same_masks_as_cpu
from trainexport.builder.backend_check import add_backend

pytestmark = pytest.mark.cuda
DOCUMENTED = survey.documented()


def loaded(path, way):
    """``way`` is "fx", "native" or "cuda-graph"."""
    if way == "native":
        add_backend(path, "native", "cuda")
        return trainexport.load(path, "cuda", "native")
    return trainexport.load(path, "cuda", cuda_graph=way == "cuda-graph")


def count_waits(function):
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught)


@pytest.mark.inference
@pytest.mark.parametrize("way", ["native", "fx", "cuda-graph"])
@pytest.mark.parametrize("name", ["gpt", "cnn", "mlp"])
def test_a_workload(workload, name, way, out):
    model, make_batch, path = workload(name)
    trainer, (own, optimizer) = loaded(shutil.copytree(path, out), way), twin(model)
    batches = [[each[:rows] for each in make_batch()] for rows in (None, None, None, 5, 1, None)]
    assert_trains_as_eager(trainer, own, optimizer, batches, ties=len(batches) if name == "cnn" else 0)
    x, y = make_batch()
    own.load_state_dict(trainer.state_dict())
    torch.testing.assert_close(trainer.evaluate(x, y).loss.cpu(), own.eval()(x, y).detach())
    x, y = x.cuda(), y.cuda()
    with pytest.raises(trainexport.InputError):
        trainer.step(x, y + 10**6)
    assert count_waits(lambda: trainer.step(x, y)) <= 1


@pytest.mark.parametrize("name", [name for name in CASES if DOCUMENTED[name]["module"] == "matches"])
def test_a_hard_model(name, out):
    with same_masks_as_cpu():
        found = survey.outcome(name, "module", out, "cuda")
    assert found.verdict == "matches", found


@pytest.mark.parametrize("name", ["lstm", "transformer_dropout", "dyn_conv", "embedding_max_norm", "mask_rows"])
def test_built_on_cuda_it_trains_on_each_device_and_on_native(name, out):
    model, make_batch, optimizer = survey.fresh(name)
    trainexport.build(model.cuda(), out, [tensor.cuda() for tensor in make_batch(0)], optimizer=optimizer)
    for trainer in (trainexport.load(out), loaded(out, "fx"), loaded(out, "native")):
        model, _, optimizer = survey.fresh(name)
        batches = survey.batches(name, make_batch)
        with same_masks_as_cpu():
            assert_trains_as_eager(trainer, model, optimizer, batches, draws=name in survey.DRAWS)


@pytest.mark.parametrize("name", MODELS)
def test_an_architecture(name, out):
    model, example, shapes, batches, ties = with_batches(name)
    trainexport.build(model, out, kwargs=example, optimizer="adamw", dynamic_shapes=shapes)
    assert_trains_as_eager(loaded(out, "fx"), model, torch.optim.AdamW(model.parameters()), batches, ties=ties)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("target_network", "native"),
        *((name, "fx") for name in LOOPS),
        *((name, "cuda-graph") for name in LOOPS if name != "accumulating"),  # its .item() makes the host wait
    ],
)
def test_a_loop(name, way, out):
    if name.startswith("timm"):
        pytest.importorskip("timm")
    assert_follows_eager(loaded(LOOPS[name]().build(out), way), LOOPS[name])
