"""The surveys of docs/models.md. The quick suite runs a few entries of torch's samples, to keep the survey working."""

import pytest

from cases import libraries, surveying, torch_samples
from cases.surveying import Outcome


@pytest.mark.parametrize("name", ["operators/nn.functional.fractional_max_pool2d", "modules/nn.CTCLoss"])
def test_an_entry_of_torchs_samples(name):
    assert torch_samples.judge(name, samples=2) == {"fx": Outcome("matches"), "onnx": Outcome("matches")}


def test_a_survey_fails_on_a_wrong_result_or_too_few_matches():
    results = {"set/a": {"fx": Outcome("matches")}, "set/b": {"fx": Outcome("refused")}}
    assert not surveying.falls_short(results, {"set": {"fx": 0.5}})
    assert surveying.falls_short(results, {"set": {"fx": 0.6}})
    assert surveying.falls_short(results | {"set/c": {"fx": Outcome("WRONG")}}, {"set": {"fx": 0.1}})


@pytest.mark.slow
@pytest.mark.parametrize("group", torch_samples.LEAST)
def test_torchs_samples(group):
    names = [name for name in torch_samples.entries() if name.startswith(group)]
    assert not surveying.falls_short(surveying.run(names, torch_samples.judge, jobs=1), torch_samples.LEAST)


@pytest.mark.slow
def test_other_libraries_architectures():
    for library in {name.split("/")[1] for name in libraries.ENTRIES}:
        pytest.importorskip(library)
    assert not surveying.falls_short(surveying.run(libraries.ENTRIES, libraries.judge, jobs=1), libraries.LEAST)
