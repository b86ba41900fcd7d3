import copy

import pytest
import torch
from fake_cuda import run_on_fake_cuda
from helpers import python

import trainexport
from cases.architectures import MODELS, TEXT
from cases.oracle import assert_trains_as_eager

SIZES = [(3, 11), (5, 7), (2, 19), (1, 8), (4, 6)]
TIES = {"resnet": 5, "mobilenet_v2": 5}  # of the ten steps


def make(name, exact=True):
    """float32 alone can move MobileNetV2's gradients by several percent, so an ``exact`` one is in float64."""
    model, make_batch = MODELS[name]()
    axes = range(2 if name in TEXT else 1)
    shapes = {key: dict.fromkeys(axes[: value.dim()], torch.export.Dim.AUTO) for key, value in make_batch(0).items()}
    sizes = [{"batch": b, **({"length": n} if name in TEXT else {})} for b, n in SIZES * 2]
    batches = [make_batch(seed, **size) for seed, size in enumerate([{}, *sizes])]
    if name == "mobilenet_v2" and exact:
        model, batches = (
            model.double(),
            [{**batch, "pixel_values": batch["pixel_values"].double()} for batch in batches],
        )
    return model, batches[0], shapes, batches[1:]


def compare(path, model, batches, backend="fx"):
    """The convolutional networks meet near ties, and the processor decides in which step."""
    ties = TIES.get(model.config.model_type, 0) if model.dtype == torch.float32 else 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    assert_trains_as_eager(trainexport.load(path, backend=backend), model, optimizer, batches, ties=ties)


def names(quick=()):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in MODELS]


@pytest.mark.parametrize("name", names())
def test_from_the_module(name, out):
    model, example, shapes, batches = make(name)
    trainexport.build(model, out, kwargs=example, optimizer="adamw", dynamic_shapes=shapes)
    compare(out, model, batches)
    assert run_on_fake_cuda(out).synchronisations <= 1 or name == "mixtral"  # each group's rows are counted there


@pytest.mark.filterwarnings("error:torch.export seems to have met")
@pytest.mark.parametrize("name", names({"gpt2"}))
def test_from_a_saved_program(name, out, tmp_path):
    model, example, shapes, batches = make(name)
    fixed = {"use_cache": False} if name in TEXT - {"bert"} else {}
    if name == "llama_lora":  # torch.export cannot mix dynamic shapes with a constant that lands in peft's **kwargs
        model.config.use_cache = fixed.pop("use_cache")
    dynamic = torch.export.ShapesCollection()
    for key, tensor in example.items():
        dynamic[tensor] = shapes[key]
    program = torch.export.export(copy.deepcopy(model), (), example | fixed, dynamic_shapes=dynamic)
    torch.export.save(program, tmp_path / "model.pt2")
    trainexport.build(tmp_path / "model.pt2", out, optimizer="adamw")
    compare(out, model, batches)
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
    model, example, shapes, batches = make(name, exact=False)
    trainexport.build(model, out, kwargs=example, optimizer="adamw", dynamic_shapes=shapes, onnx=True)
    compare(out, model, batches, "onnx")
