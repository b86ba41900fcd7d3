import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import msgspec
import pytest
from helpers import files, labelled, python
from hypothesis import given, settings
from hypothesis import strategies as st
from mutation import write_sealed

import trainexport
from trainexport import ArtifactError
from trainexport.artifact import limits
from trainexport.artifact.reader import Artifact
from trainexport.artifact.versions import NEWEST_READABLE
from trainexport.artifact.writer import encode_graph
from trainexport.ir import sizes
from trainexport.ir.graph import Graph


@pytest.fixture
def copied(small, out):
    return shutil.copytree(small, out)


def loss_of(path):
    return float(trainexport.load(path).step(*labelled(seed=1)).loss)


@pytest.mark.parametrize("top", ["", "my model/", "./"])
def test_a_zip_loads(small, tmp_path, top):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files(small).items():
            archive.writestr(top + name, data)
            archive.writestr(f"__MACOSX/{top}{name}", b"\0")
        archive.writestr(f"{top}.DS_Store", b"\0")
        archive.writestr("../escape", b"\0")
    assert loss_of(tmp_path / "a.zip") == loss_of(small)
    assert trainexport.inspect(tmp_path / "a.zip") == trainexport.inspect(small)


def test_links_accents_windows_line_ends_and_read_only_folders_load(small, tmp_path):
    folder = tmp_path / "mon modèle ä"
    for number, (name, data) in enumerate(files(small).items()):
        (blob := tmp_path / f"blob{number}").write_bytes(
            data if "safetensors" in name else data.replace(b"\n", b"\r\n")
        )
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(blob)
        blob.chmod(0o444)
    folder.chmod(0o555)
    before = sorted(folder.rglob("*"))
    assert loss_of(folder) == loss_of(small) and sorted(folder.rglob("*")) == before
    folder.chmod(0o755)


@pytest.mark.parametrize(
    "harm", [lambda data: None, lambda data: data[:-20], lambda data: data[:-20] + b"?" + data[-19:]]
)
def test_a_missing_cut_or_altered_file_is_named(copied, harm, cli):
    for name, data in files(copied).items():
        (copied / name).unlink() if harm(data) is None else (copied / name).write_bytes(harm(data))
        with pytest.raises(ArtifactError, match=name):
            trainexport.load(copied)
        code, text = cli("verify", copied)
        assert code == 1 and name in text
        (copied / name).write_bytes(data)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("manifest.json", '"version": 1', f'"version": {NEWEST_READABLE + 1}, "novelty": 1', "Upgrade trainexport"),
        ("manifest.json", '"graphs/step.py"', '"../step.py"', "leaves the artifact's folder"),
        ("graphs/step.json", "aten.tanh.default", "aten.from_file.default", "not allowed"),
        ("graphs/step.json", "aten.tanh.default", "os.system.default", "not allowed"),
        ("graphs/step.json", '"mat1"', '"x=print(1),y"', "has no argument"),
        ("graphs/step.json", '"expression":"batch"', '"expression":"__import__(\'os\')"', "not a size expression"),
    ],
)
def test_what_the_format_forbids_is_refused_at_load(copied, name, old, new, message):
    text = (copied / name).read_text()
    assert old in text
    write_sealed(copied, name, text.replace(old, new, 1).encode())
    with pytest.raises(ArtifactError, match=f"{name}.*{message}"):
        trainexport.load(copied)


def test_an_unknown_operator_is_refused_without_torch_too(out):
    shutil.copytree(Path(__file__).parent.parent / "golden/format-1/images/artifact", out)
    text = (out / "graphs/step.json").read_text()
    write_sealed(out, "graphs/step.json", text.replace("aten.relu.default", "aten.from_file.default", 1).encode())
    for read in (trainexport.inspect, lambda path: trainexport.load(path, backend="onnx")):
        with pytest.raises(ArtifactError, match=r"step\.json.*not allowed"):
            read(out)


def test_the_stored_python_is_never_run(copied, small):
    write_sealed(copied, "graphs/step.py", b"raise SystemExit")
    assert loss_of(copied) == loss_of(small)


UNDER_A_CAP = """
import resource, sys, trainexport
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
for path in sys.argv[1:]:
    try:
        trainexport.inspect(path)
    except trainexport.ArtifactError as error:
        print(error)
"""


def test_limits_are_refused_under_a_memory_cap(small, tmp_path):
    paths = {name: shutil.copytree(small, tmp_path / name) for name in ("manifest", "nodes", "nesting", "zeros")}
    with (paths["manifest"] / "manifest.json").open("ab") as file:
        file.truncate(1 << 36)
    node = {"op": "", "args": {}, "results": [], "phase": "update"}
    write_sealed(
        paths["nodes"],
        "graphs/step.json",
        json.dumps({"inputs": [], "nodes": [node] * (limits.NODES + 1), "outputs": []}).encode(),
    )
    nested, huge = (json.loads((small / "manifest.json").read_text()) for _ in range(2))
    for _ in range(limits.NESTING + 1):
        nested["signatures"]["predict"]["outputs"] = {
            "is": "sequence",
            "items": [nested["signatures"]["predict"]["outputs"]],
        }
    huge["state"]["optimizer/exp_avg/0.bias"]["shape"] = [1 << 36]
    for name, manifest in (("nesting", nested), ("zeros", huge)):
        write_sealed(paths[name], "manifest.json", json.dumps(manifest).encode())
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", bytes(100 << 20))
    refusals = python(UNDER_A_CAP, *paths.values(), tmp_path / "bomb.zip").splitlines()
    assert len(refusals) == 5 and all("the limit of" in line for line in refusals), refusals


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_mutated_files_pass_or_raise_our_own_error(small, count):
    tally = json.loads(
        subprocess.check_output([sys.executable, Path(__file__).parents[1] / "mutation.py", small, str(count)])
    )
    assert sum(tally.values()) == 3 * count and len(tally) == 6, tally


def test_graphs_survive_encoding(small):
    artifact = Artifact(small)
    for graph in map(artifact.graph, artifact.manifest.entry_points):
        assert msgspec.json.decode(encode_graph(graph), type=Graph) == graph


PIECES = [
    "n",
    "2",
    "(",
    ")",
    "+",
    "*",
    "//",
    "-",
    ".",
    ",",
    "max",
    "[",
    "]",
    "'",
    "**",
    "lambda:",
    " if ",
    " else ",
    "__class__",
    "<",
]


@settings(max_examples=500, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=7).map("".join))
@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
def test_a_size_expression_is_arithmetic_or_is_refused(text):
    try:
        value = sizes.evaluate(text, dict.fromkeys(sizes.names(text), 3))
    except (ValueError, ZeroDivisionError, TypeError):
        return
    assert isinstance(value, int | float) and not set("['") & set(text) and "**" not in text
