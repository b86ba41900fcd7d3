"""The check itself: every planted fault is caught on every backend, and the refusal says where it is and why."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import build_small, labelled, small_model
from planted import FAULTS, SEEDS, Tagger, example, planted
from torch import nn

import trainexport
from trainexport import BuildError
from trainexport.artifact.manifest import SEED
from trainexport.artifact.reader import Artifact
from trainexport.backends.native import compiler
from trainexport.backends.onnx import exporter
from trainexport.backends.onnx.rules.registry import RULES
from trainexport.builder import training
from trainexport.builder.backend_check import add_backend
from trainexport.verify import backends
from trainexport.verify.comparison import Mismatch
from trainexport.verify.tolerances import TOLERANCES

RECIPES = {
    "adamw": {"optimizer": "adamw"},
    # All that can hide an error in an update: a tiny rate that starts at 0, and accumulation.
    "slow sgd": {
        "optimizer": {"name": "sgd", "lr": 1e-6},
        "scheduler": {"name": "warmup", "warmup_steps": 50},
        "total_steps": 100,
        "accumulate": 8,
    },
}


def build_tagger(out, recipe):
    torch.manual_seed(0)
    ids, labels = example()
    trainexport.build(Tagger(), out, (ids,), loss="cross_entropy", target=labels, **RECIPES[recipe])
    return {"ids": ids.numpy(), "target": labels.numpy()}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_graphs_is_caught_beside_eager(fault, recipe, out, monkeypatch):
    def faulty_check(draft, graphs, *rest):
        draft.initial[SEED] = torch.tensor(SEEDS[fault])
        return usual(draft, graphs | planted(graphs), *rest)

    usual = training.EagerCheck
    monkeypatch.setattr(training, "EagerCheck", faulty_check)
    with pytest.raises(BuildError, match=rf"does not train as the model does: [^.]*{FAULTS[fault]}'"):
        build_tagger(out, recipe)


def on(backend, recipe):
    marks = [pytest.mark.xdist_group(f"{backend}, {recipe}"), *([pytest.mark.compiled] if backend == "native" else [])]
    return pytest.param((backend, recipe), id=f"{backend}-{recipe}", marks=marks)


@pytest.fixture(scope="module", params=[on(backend, recipe) for backend in ("onnx", "native") for recipe in RECIPES])
def faulty_backend(request, tmp_path_factory):
    """An artifact whose backend has every fault. Under seed 0 it has none, and so it passes the check here."""
    (backend, recipe), out = request.param, tmp_path_factory.mktemp("planted") / "artifact"
    rows = build_tagger(out, recipe)
    faulty = planted({entry: Artifact(out).graph(entry) for entry in ("gradients", "update")})
    with pytest.MonkeyPatch.context() as patch:
        home = exporter if backend == "onnx" else compiler
        patch.setattr(home, "runnable_graph", lambda artifact, entry: faulty.get(entry) or artifact.graph(entry))
        add_backend(out, backend)
    return Artifact(out), backend, rows


@pytest.mark.parametrize("has_example", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_backend_is_caught(faulty_backend, fault, has_example):
    artifact, backend, rows = faulty_backend
    comparison = backends.open_comparison(artifact, backend, "cpu")
    comparison.subject.state[SEED] = np.array(SEEDS[fault])
    with pytest.raises(Mismatch, match=rf"{FAULTS[fault]}'"):
        backends.check_backend(artifact, comparison, [rows] if has_example else [])


def test_a_backend_is_run_itself_at_several_sizes(faulty_backend):
    artifact, backend, rows = faulty_backend
    comparison = backends.open_comparison(artifact, backend, "cpu")
    backends.check_backend(artifact, comparison, [rows])
    sizes = {dims["batch"] for dims in comparison.sizes}
    assert sizes == {1, 5, 6, 7, 37}


def test_one_percent_is_caught_through_the_rounding_of_bfloat16(out, monkeypatch):
    model = nn.Sequential(nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 3))
    build_small(out, model, autocast="bfloat16", onnx=True)
    monkeypatch.setitem(
        RULES, "tanh_backward", lambda e, grad, y: e.Mul(e.Mul(grad, e.cast(1.01)), e.Sub(e.cast(1), e.Mul(y, y)))
    )
    with pytest.raises(BuildError, match=r"the gradient of '0\.(weight|bias)' is off"):
        build_small(out, model, autocast="bfloat16", onnx=True)


def test_a_wrong_choice_at_an_exact_tie_is_not_taken_for_rounding(out, monkeypatch):
    model = small_model(nn.ReLU())
    nn.init.zeros_(model[0].weight[:4]), nn.init.zeros_(model[0].bias[:4])
    monkeypatch.setitem(
        RULES, "threshold_backward", lambda e, grad, y, at: e.Where(e.Less(y, e.cast(0)), e.cast(0), grad)
    )
    with pytest.raises(BuildError, match=r"aten\.threshold_backward, in the backward pass of the layer '1'"):
        build_small(out, model, onnx=True)


def test_verify_wants_every_batch_to_agree(out, cli, monkeypatch):
    """The ONNX graphs go wrong only on large inputs, which the last batch alone has."""
    build_small(out, onnx=True)
    x, y = labelled(18)
    np.savez("fine.npz", x=x, y=y)
    np.savez("large.npz", x=torch.cat([x[:12], x[12:] * 1000]), y=y)
    monkeypatch.setitem(RULES, "tanh", lambda e, x: e.Where(e.Greater(x, e.cast(50)), e.cast(0), e.Tanh(x)))
    add_backend(out, "onnx")
    assert cli("verify", out, "--data", "fine.npz")[0] == 0
    code, text = cli("verify", out, "--data", "large.npz")
    assert code == 3 and "DISAGREES: the loss is off" in text


class OtherwiseWhenTraced(nn.Module):
    def forward(self, x):
        return x.sin() * (1.01 if torch.compiler.is_compiling() else 1.0)


def test_a_mismatch_names_its_place_and_does_not_blame_state_that_is_not_there(out):
    with pytest.raises(
        BuildError, match=r"first part at aten\.mul\.Tensor, in the forward pass of the layer '1'"
    ) as info:
        build_small(out, small_model(OtherwiseWhenTraced()))
    assert "Python-side" not in str(info.value)


def test_state_that_only_its_effect_betrays_is_blamed(out, tmp_path):
    class CountsInAFile(nn.Module):
        def forward(self, x):
            with (tmp_path / "calls").open("a") as file:
                return x * (1 + file.tell() * file.write("."))

    with pytest.raises(BuildError, match=r"called again from the same state.*Python-side state"):
        build_small(out, small_model(CountsInAFile()))


@pytest.mark.slow
def test_a_wrong_compiled_kernel_is_named(out, monkeypatch):
    from trainexport.backends.native.passes import compiler_forms

    monkeypatch.setattr(compiler_forms, "_CUBIC", 0.2)
    with pytest.raises(BuildError, match=r"native.*first part at aten\.gelu, in the forward pass of the layer '1'"):
        build_small(out, small_model(nn.GELU("tanh")), native=True)


def test_the_docs_give_every_tolerance():
    page = (Path(__file__).parents[2] / "docs/checking.md").read_text()
    listed = {name: float(figure) for name, figure in re.findall(r"^\| `(\w+)` \| ([\d.e-]+) \|", page, re.MULTILINE)}
    assert listed == dataclasses.asdict(TOLERANCES)


def test_an_update_that_overflows_in_eager_is_not_blamed_on_the_graph(out):
    model, x = nn.Linear(5, 3).half(), torch.randn(6, 5).half() / 100
    with pytest.raises(BuildError, match="eager's own update"):
        trainexport.build(model, out, (x,), loss="mse", target=x[:, :3], optimizer="adam")
