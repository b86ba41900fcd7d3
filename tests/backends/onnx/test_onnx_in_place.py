"""New state that is written over the old: where that is allowed, and what a failure then leaves."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from helpers import build_small, labelled, small_model
from onnxscript import ir
from torch import nn

import trainexport
from trainexport.backends.onnx import runner
from trainexport.backends.onnx.in_place import overwritable
from trainexport.backends.onnx.names import IN_PLACE

IF = "next = If({}) <then_branch = a() => (float[2,2] n) {{ {} }}, "
IF += "else_branch = b() => (float[2,2] o) {{ o = Identity(w) }}>"


@pytest.mark.parametrize(
    ("nodes", "allowed"),
    [
        ("next = Sub(w, x) other = Neg(x)", True),
        ("square = Mul(w, w) next = Sub(w, square) other = Neg(square)", True),
        ("next = Sub(w, x) other = Neg(w)", False),  # a reader that may come later
        ("t = Transpose(w) next = Sub(t, x) other = Neg(x)", False),  # not element by element
        ("p = MatMul(w, x) next = Add(p, w) other = Neg(x)", False),  # it may become one Gemm
        ("t = Transpose(w) g = Neg(t) next = Sub(w, g) other = Abs(t)", False),  # a view of it is read later
        ("n = Sub(w, x) s = Abs(w) next = Identity(n) other = Neg(s)", False),
        ("g = MatMul(x, w) other = Neg(g) " + IF.format("flag", "n = Sub(w, g)"), True),
        ("g = Neg(x) other = MatMul(x, w) " + IF.format("flag", "n = Sub(w, g)"), False),
        ("g = MatMul(x, w) other = Neg(g) c = Constant<value=bool{1}>() " + IF.format("c", "n = Sub(w, g)"), False),
    ],
)
def test_an_output_may_overwrite_its_input_only_after_every_reader(nodes, allowed):
    ports = "(float[2,2] w, float[2,2] x, bool flag) => (float[2,2] next, float[2,2] other)"
    model = ir.from_proto(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> g {ports} {{ {nodes} }}'))
    assert overwritable(model.graph, {"next": "w"}) == (["next"] if allowed else [])


def not_in_place(out):
    model = onnx.load(out / "onnx/step.onnx")
    (allowed,) = (json.loads(each.value) for each in model.metadata_props if each.key == IN_PLACE)
    tensors = [each.name for each in model.graph.output if each.type.tensor_type.shape.dim]
    return [name for name in tensors if name.startswith("next/") and name not in allowed]


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"clip_grad_norm": 1.0, "skip_nonfinite": True}])
def test_a_usual_step_needs_no_second_copy_of_its_tensors(out, options):
    build_small(out, small_model(nn.BatchNorm1d(8)), onnx=True, **options)
    assert not not_in_place(out)


def test_so_does_one_with_fixed_sizes_and_no_guard(out):
    model, x = nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 40)), torch.randn(4, 3)
    trainexport.build(model, out, (x,), loss="mse", optimizer="adamw", dynamic_shapes=({},), onnx=True)
    assert not not_in_place(out)


def test_a_model_that_allows_nothing_gives_the_same_bits(out, monkeypatch):
    build_small(out, small_model(nn.BatchNorm1d(8)), onnx=True)
    direct, copying = (trainexport.load(out, backend="onnx") for _ in range(2))
    for seed in range(3):
        direct.step(*labelled(seed=seed))
    monkeypatch.setattr(runner.OnnxRunner, "_allowed_in_place", lambda *arguments: set())
    for seed in range(3):
        copying.step(*labelled(seed=seed))
    np.testing.assert_equal(direct.state_dict(), copying.state_dict())


@pytest.mark.parametrize(
    ("runs", "message", "in_doubt"),
    [
        (False, "while running Gemm node. Name:'0/Gemm_1'", False),
        (False, "while running If node. Name:'new state/If_9' Status Message: bad allocation", True),
        (True, "while running Div node. Name:'forward/Div_7'", True),
    ],
)
def test_a_failure_after_the_first_write_is_never_saved(out, tmp_path, monkeypatch, runs, message, in_doubt):
    build_small(out, onnx=True)
    assert any(node.name.startswith("new state/If") for node in onnx.load(out / "onnx/step.onnx").graph.node)
    trainer, run = trainexport.load(out, backend="onnx"), ort.InferenceSession.run_with_iobinding

    def failing(session, binding):
        if runs:
            run(session, binding)
        raise RuntimeError(message)

    monkeypatch.setattr(ort.InferenceSession, "run_with_iobinding", failing)
    with pytest.raises(trainexport.Error, match="half updated" if in_doubt else "failed on this batch"):
        trainer.step(*labelled())
    if in_doubt:
        with pytest.raises(trainexport.Error, match="was not saved"):
            trainer.save_checkpoint(tmp_path / "checkpoint")
    else:
        trainer.save_checkpoint(tmp_path / "checkpoint")
