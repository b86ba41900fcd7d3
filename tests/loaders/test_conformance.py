"""Every loader replays the same scripts, and Python reads the checkpoints that each of them saves."""

import json
import os
import shutil

import pytest
from loader_tools import MARKS, ROOT, TOOLS, build_c, in_c, in_node, run
from safetensors.numpy import load_file

import trainexport
from loaders.conformance.replay import TOLERANCE, assert_close, replay

pytestmark = MARKS


def calls_of(folder):
    return json.loads((folder / "script.json").read_text())["calls"]


def suited(scripts, loader):
    folders = sorted(scripts.iterdir())
    return [each for each in folders if loader not in json.loads((each / "script.json").read_text())["lacking"]]


def assert_all_replayed(count, folders, scratch):
    assert count == sum(len(calls_of(folder)) for folder in folders) > 150
    saves = [(folder, call) for folder in folders for call in calls_of(folder) if call["call"] == "save_checkpoint"]
    assert len(saves) >= 5
    for folder, call in saves:
        saved = scratch / folder.name / call["file"]
        assert trainexport.load(folder / "artifact").load_checkpoint(saved) == call["notes"]
        found, expected = load_file(saved), load_file(folder / call["file"])
        assert found.keys() == expected.keys()
        for key in expected:
            assert_close(found[key], expected[key], TOLERANCE if expected[key].dtype.kind in "fc" else 0)


def test_python(scripts, tmp_path):
    folders = suited(scripts, "python")
    assert_all_replayed(sum(replay(each, tmp_path / each.name, "onnx") for each in folders), folders, tmp_path)


@pytest.fixture(scope="module")
def sanitized():
    if not TOOLS.exists():
        pytest.skip("needs scripts/setup-loaders")
    flags = "-g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS"
    options = [f"-DCMAKE_{language}_FLAGS={flags}" for language in ("C", "CXX")]
    options += ["-DCMAKE_C_COMPILER=clang", "-DCMAKE_CXX_COMPILER=clang++", "-DCMAKE_BUILD_TYPE=None"]
    return build_c("sanitized", f"-DCMAKE_PREFIX_PATH={TOOLS / 'x86_64'}", "-DTRAINEXPORT_FUZZER=ON", *options)


def test_c_under_the_sanitizers(sanitized, scripts, tmp_path):
    folders = suited(scripts, "c")
    assert_all_replayed(in_c(sanitized, tmp_path, *folders), folders, tmp_path)


def test_c_refuses_misuse_and_loses_no_file(sanitized, scripts, tmp_path):
    shutil.copytree(scripts / "images/artifact", tmp_path / "artifact")
    run(sanitized / "misuse", tmp_path)
    assert [each.name for each in (tmp_path / "runs").iterdir()] == ["run"]
    trainexport.load(tmp_path / "moved").load_state_dict(load_file(tmp_path / "model.safetensors"))


@pytest.mark.parametrize("runs", [5_000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_the_c_readers_survive_a_fuzzer(sanitized, scripts, tmp_path, runs):
    (corpus := tmp_path / "corpus").mkdir()
    for name in ("images", "text", "branches"):
        manifest = json.loads((scripts / name / "artifact/manifest.json").read_text())
        manifest["onnx"]["models"] = {"step": manifest["onnx"]["models"]["step"]}
        (corpus / f"{name}.json").write_text(json.dumps(manifest, separators=(",", ":")))
        shutil.copy(scripts / name / "saved.safetensors", corpus / name)
    run(sanitized / "fuzz", corpus, f"-runs={runs}", "-seed=1", cwd=tmp_path)
    assert len(list(corpus.iterdir())) > 100  # it keeps the inputs that reach new code


def arm_system(folder):
    """qemu looks here first for each file. ONNX Runtime crashes on the host's description of its processors."""
    (folder / "proc").mkdir(parents=True)
    (folder / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    cortex_a72 = "Features : fp asimd\nCPU implementer : 0x41\nCPU architecture: 8\nCPU part : 0xd08\n"
    (folder / "proc/cpuinfo").write_text("".join(f"processor : {n}\n{cortex_a72}\n" for n in range(os.cpu_count())))
    return folder


def test_c_on_aarch64(scripts, tmp_path):
    options = [f"-DCMAKE_PREFIX_PATH={TOOLS / 'aarch64'}", f"--toolchain={ROOT / 'loaders/c/aarch64.cmake'}"]
    build, folders = build_c("aarch64", *options), suited(scripts, "c")
    emulator = ["qemu-aarch64", "-cpu", "cortex-a72", "-L", arm_system(tmp_path / "system")]
    assert_all_replayed(in_c(build, tmp_path, *folders, emulator=emulator), folders, tmp_path)
    assert (build / "libtrainexport.so").stat().st_size < 1_000_000  # Mbed TLS is linked into this one


@pytest.mark.parametrize("runtime", ["default", "onnxruntime-node"])
def test_node(runtime, scripts, tmp_path):
    folders = suited(scripts, "js")
    assert_all_replayed(in_node(runtime, tmp_path, *folders), folders, tmp_path)


def test_what_only_javascript_has(scripts):
    printed = run("node", "--test", "test/trainer.test.js", cwd=ROOT / "loaders/js", CONFORMANCE=str(scripts))
    assert "# pass 7" in printed


def test_a_browsers_worker(in_browser, scripts, tmp_path):
    folders = suited(scripts, "js")
    assert_all_replayed(sum(in_browser(folder, tmp_path) for folder in folders), folders, tmp_path)
