import copy

import pytest
import torch
from fake_cuda import run_on_fake_cuda
from helpers import python

import trainexport
from cases.architectures import MODELS, TEXT
from cases.oracle import assert_trains_as_eager

SIZES = [(3, 11), (5, 7), (2, 19), (1, 8), (4, 4)]


def make(name):
    model, make_batch = MODELS[name](**({"experts_implementation": "batched_mm"} if name == "mixtral" else {}))
    free = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO} if name in TEXT else {0: torch.export.Dim.AUTO}
    shapes = {key: {axis: free[axis] for axis in free if axis < value.dim()} for key, value in make_batch(0).items()}
    sizes = [{"batch": b, **({"length": n} if name in TEXT else {})} for b, n in SIZES * 2]
    return model, make_batch(0), shapes, [make_batch(seed + 1, **size) for seed, size in enumerate(sizes)]


def compare(name, path, model, batches, backend="fx"):
    if name == "mobilenet_v2":  # float32 alone can move its gradients by several percent, so it is built in float64
        batches = [{**batch, "pixel_values": batch["pixel_values"].double()} for batch in batches]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    assert_trains_as_eager(trainexport.load(path, backend=backend), model, optimizer, batches)


def in_precision(name, model, example):
    if name == "mobilenet_v2":
        return model.double(), {**example, "pixel_values": example["pixel_values"].double()}
    return model, example


def names(quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]


@pytest.mark.parametrize("name", names({"llama_lora", "resnet"}))
def test_from_the_module(name, out):
    model, example, shapes, batches = make(name)
    model, example = in_precision(name, model, example)
    trainexport.build(model, out, kwargs=example, optimizer="adamw", dynamic_shapes=shapes)
    compare(name, out, model, batches)
    assert run_on_fake_cuda(out).synchronisations == 1


@pytest.mark.parametrize("name", names({"gpt2"}))
def test_from_a_saved_program(name, out, tmp_path):
    model, example, shapes, batches = make(name)
    model, example = in_precision(name, model, example)
    fixed = {"use_cache": False} if name in TEXT - {"bert"} else {}
    program = torch.export.export(
        copy.deepcopy(model), (), example | fixed, dynamic_shapes=shapes | dict.fromkeys(fixed)
    )
    torch.export.save(program, tmp_path / "model.pt2")
    trainexport.build(tmp_path / "model.pt2", out, optimizer="adamw")
    compare(name, out, model, batches)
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
    model, example, shapes, batches = make(name)
    trainexport.build(model, out, kwargs=example, optimizer="adamw", dynamic_shapes=shapes, onnx=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    assert_trains_as_eager(trainexport.load(out, backend="onnx"), model, optimizer, batches)


@pytest.mark.slow
def test_mixtral_with_its_default_experts_is_refused_with_the_remedy(out):
    model, make_batch = MODELS["mixtral"]()
    with pytest.raises(trainexport.BuildError, match="batched_mm"):
        trainexport.build(model, out, kwargs=make_batch(0), optimizer="adamw")
