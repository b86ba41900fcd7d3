"""What changes from one torch release to the next."""

import subprocess
import sys

import pytest
import torch
from helpers import build_small, cross_entropy, labelled, small_model, twin
from mutation import write_sealed
from torch import nn

import trainexport
from cases.oracle import assert_trains_as_eager


class Distances(nn.Module):
    def forward(self, x):
        return x + torch.cdist(x, x.flip(0) + 1, p=3).mean(1, keepdim=True) + torch.pdist(x.t()).mean()


@pytest.mark.parametrize("spelling", ["grad", "grad_output"])
def test_an_argument_that_another_release_calls_otherwise_is_found(spelling, out):
    """torch 2.14 renamed the first argument of these two backward operators."""
    model = small_model(Distances())
    build_small(out, model, optimizer="adamw")
    for entry in ("step", "gradients"):
        text = (out / f"graphs/{entry}.json").read_text()
        for own in ("grad", "grad_output"):
            text = text.replace(f'dist_backward.default","args":{{"{own}"', 'dist_backward.default","args":{"?"')
        assert text.count('"?"') == 3
        write_sealed(out, f"graphs/{entry}.json", text.replace('"?"', f'"{spelling}"').encode())
    assert_trains_as_eager(trainexport.load(out), *twin(model), [labelled()], cross_entropy)


WITHOUT_A_NAME = """
import sys, torch, torch._functorch.aot_autograd, torch._dynamo, trainexport
{removal}
try:
    {call}
except trainexport.Error as error:
    print(type(error).__name__, error)
"""
BUILD = "trainexport.build(torch.nn.Linear(2, 2), 'out', (torch.ones(3, 2),), loss='mse', optimizer='sgd')"


@pytest.mark.parametrize(
    ("removal", "call", "kind"),
    [
        ("del torch._functorch.aot_autograd.aot_export_module", BUILD, "BuildError"),
        ("del torch._fused_adamw_", "trainexport.load(sys.argv[1])", "ArtifactError"),
    ],
)
def test_a_name_that_is_missing_at_import_gives_the_supported_versions(removal, call, kind, small, tmp_path):
    code = WITHOUT_A_NAME.format(removal=removal, call=call)
    done = subprocess.run([sys.executable, "-c", code, small], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.startswith(f"{kind} torch {torch.__version__} lacks"), done.stderr
    assert removal.rpartition(".")[2] in done.stdout and "supports torch 2.11, 2.13" in done.stdout


def test_a_name_that_is_missing_while_tracing_gives_the_supported_versions(out, monkeypatch):
    for name in ("_compile_session_context", "_is_compiling_flag"):
        monkeypatch.delattr(torch.compiler, name, raising=False)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: False)
    with pytest.raises(trainexport.BuildError, match=r"_is_compiling_flag.*supports torch 2\.11, 2\.13"):
        build_small(out)


def test_the_models_own_attribute_error_is_not_blamed_on_torch(out):
    class Misspelt(nn.Linear):
        def forward(self, x):
            return torch._no_such_function(x)

    with pytest.raises(trainexport.BuildError, match="fails on the example in eager"):
        build_small(out, Misspelt(5, 3))
