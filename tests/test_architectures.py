import copy

import pytest
import torch
from fake_cuda import run_on_fake_cuda
from helpers import python

import trainexport
from cases.architectures import MODELS, TEXT, with_batches
from cases.oracle import assert_trains_as_eager


def compare(path, model, batches, ties, backend="fx"):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    assert_trains_as_eager(trainexport.load(path, backend=backend), model, optimizer, batches, ties=ties)


def names(quick=()):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]


@pytest.mark.parametrize("name", names())
def test_from_the_module(name, out):
    model, example, shapes, batches, ties = with_batches(name)
    trainexport.build(model, out, kwargs=example, optimizer="adamw", dynamic_shapes=shapes)
    compare(out, model, batches, ties)
    assert run_on_fake_cuda(out).synchronisations <= 1 or name == "mixtral"  # each group's rows are counted there


@pytest.mark.filterwarnings("error:torch.export seems to have met")
@pytest.mark.parametrize("name", names({"gpt2"}))
def test_from_a_saved_program(name, out, tmp_path):
    model, example, shapes, batches, ties = with_batches(name)
    fixed = {"use_cache": False} if name in TEXT - {"bert"} else {}
    if name == "llama_lora":  # torch.export cannot mix dynamic shapes with a constant that lands in peft's **kwargs
        model.config.use_cache = fixed.pop("use_cache")
    dynamic = torch.export.ShapesCollection()
    for key, tensor in example.items():
        dynamic[tensor] = shapes[key]
    program = torch.export.export(copy.deepcopy(model), (), example | fixed, dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "model.pt2")
    trainexport.build(tmp_path / "model.pt2", out, optimizer="adamw")
    compare(out, model, batches, ties)
    torch.save(batches[1], tmp_path / "batch")
    code = """
import sys; sys.modules["transformers"] = None
import torch, trainexport
print(float(trainexport.load(sys.argv[1]).step(**torch.load(sys.argv[2])).loss))
"""
    assert float(python(code, out, tmp_path / "batch")) == pytest.approx(
        float(trainexport.load(out).step(**batches[1]).loss), rel=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_on_onnx(name, out):
    model, example, shapes, batches, ties = with_batches(name, exact=False)
    trainexport.build(model, out, kwargs=example, optimizer="adamw", dynamic_shapes=shapes, onnx=True)
    compare(out, model, batches, ties, "onnx")
