"""These need an NVIDIA GPU: `scripts/test -m cuda`. What can be proved without one is in fake_cuda.py's users."""

import shutil
import warnings

import pytest
import torch
from helpers import twin

import trainexport
from cases import survey
from cases.oracle import assert_trains_as_eager
from trainexport.builder.backend_check import add_backend

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]


@pytest.fixture(autouse=True)
def full_precision():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("backend", ["fx", "native"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "gpt"])
def test_built_on_the_cpu_it_trains_on_cuda(workload, name, backend, out):
    model, make_batch, path = workload(name)
    shutil.copytree(path, out)
    if backend == "native":
        add_backend(out, "native", "cuda")
    trainer = trainexport.load(out, "cuda", backend)
    assert_trains_as_eager(trainer, *twin(model), [make_batch() for _ in range(10)])
    x, y = (tensor.cuda() for tensor in make_batch())
    with pytest.raises(trainexport.InputError):
        trainer.step(x, y + 10**6)
    with warnings.catch_warnings(record=True) as synchronisations:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        trainer.step(x, y)
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in synchronisations) <= 1


@pytest.mark.parametrize("name", ["lstm", "transformer_dropout", "dyn_conv", "embedding_max_norm", "mask_rows"])
def test_built_on_cuda_it_trains_on_either_device(name, out):
    model, make_batch, optimizer = survey.fresh(name)
    trainexport.build(model.cuda(), out, [tensor.cuda() for tensor in make_batch(0)], optimizer=optimizer)
    for device in ("cpu", "cuda"):
        model, _, optimizer = survey.fresh(name)
        batches = survey.batches(name, make_batch)
        assert_trains_as_eager(trainexport.load(out, device), model, optimizer, batches, draws=name in survey.DRAWS)
