"""The list of backends, and what finding and opening one may import."""

import pytest
from helpers import python
from msgspec.structs import replace

from trainexport import InputError
from trainexport.artifact.reader import Artifact
from trainexport.backends import registry


def test_each_backend_has_its_folders_name():
    assert tuple(backend.name for backend in registry.all_backends()) == registry.NAMES


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError, match=r"found 'onxx'\. Did you mean 'onnx'"):
        registry.find("onxx")


@pytest.mark.parametrize(("names", "text"), [(["a"], "a"), (["a", "b"], "a or b"), (["a", "b", "c"], "a, b or c")])
def test_names_in_words(names, text):
    assert registry.in_words(names) == text


def test_each_backend_says_why_it_cannot_run(small):
    manifest = Artifact(small).manifest
    assert {backend.name: registry.why_not(backend, manifest) for backend in registry.all_backends()} == {
        "fx": "",
        "native": "it has no library for cpu; add one with `trainexport compile`",
        "onnx": "it has no ONNX graphs; add them with `trainexport onnx`",
    }
    stage = replace(manifest, kind="stage")
    assert registry.why_not(registry.find("onnx"), stage) == "a stage runs on the fx backend"


def test_descriptions_import_no_runner_exporter_or_framework():
    code = "import sys; from trainexport.backends import registry; registry.all_backends(); print(*sys.modules)"
    imported = python(code).split()
    assert not [name for name in imported if name.endswith((".runner", ".exporter"))]
    assert not {"torch", "onnx", "onnxruntime"} & set(imported)


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import trainexport
from trainexport.artifact.reader import Artifact
from trainexport.backends import registry
for call in (trainexport.load, lambda path: registry.first_usable(Artifact(path))):
    try:
        call(sys.argv[1])
    except trainexport.ArtifactError as error:
        print(error)
"""


def test_without_torch_the_errors_say_what_is_missing(small):
    assert python(WITHOUT_TORCH, small).splitlines() == [
        "The fx backend needs torch, which is not installed. The onnx backend does not.",
        f"No backend can run {small} here: torch is not installed, and it has no ONNX graphs; add them with "
        "`trainexport onnx`.",
    ]


def test_loading_imports_no_exporter_and_no_other_backend(small):
    imported = python("import sys, trainexport; trainexport.load(sys.argv[1]); print(*sys.modules)", small).split()
    ours = [name.removeprefix("trainexport.") for name in imported if name.startswith("trainexport.")]
    assert "backends.fx.runner" in ours
    assert not [name for name in ours if name.startswith(("backends.onnx", "backends.fx.exporter"))]
