"""The native backend's dealings with a GPU and with its library's failures, on a stand-in for the library."""

import contextlib
import signal
from types import SimpleNamespace

import pytest
import torch
from helpers import build_small, labelled, snapshot
from msgspec.structs import replace

import trainexport
from trainexport._torch import running
from trainexport.artifact import writer
from trainexport.artifact.manifest import Library, Native
from trainexport.artifact.reader import Artifact
from trainexport.backends.native import NativeBackend, machine
from trainexport.backends.native.runner import NativeRunner
from trainexport.builder import backend_check


@pytest.fixture
def with_library(out):
    """An artifact that lists a library for this machine. The test decides what loading it gives."""
    manifest = Artifact(build_small(out)).manifest
    (out / "native/cpu").mkdir(parents=True)
    (out / "native/cpu/step.pt2").write_bytes(b"a stand-in")
    libraries = (Library("step", "native/cpu/step.pt2", ()),)
    native = Native(libraries, str(torch.__version__), machine.platform_name(), (), None, ())
    writer.seal(out, replace(manifest, native={"cpu": native}))
    return out


def test_the_librarys_device_is_current_while_it_runs_and_at_no_other_time(with_library, monkeypatch):
    gpu = SimpleNamespace(current=0)

    @contextlib.contextmanager
    def device(chosen):
        before, gpu.current = gpu.current, chosen.index
        yield
        gpu.current = before

    def load_native(path, index):
        gpu.current = index  # as the library's constructor does
        return SimpleNamespace(boxed_run=lambda tensors: [gpu.current])

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(running, "load_native", load_native)
    runner = NativeRunner(Artifact(with_library), "cpu")
    runner.device, runner._on_cpu = torch.device("cuda", 1), False
    runner.prepare("step")
    assert gpu.current == 0
    assert runner.entry("step")(*labelled()) == [1] and gpu.current == 0


def test_a_failure_in_the_library_leaves_the_state_in_doubt_unless_a_guard_fails(with_library, monkeypatch, tmp_path):
    def fail(tensors):
        raise RuntimeError("run_func_(...) API call failed at model_container_runner.cpp, line 145")

    monkeypatch.setattr(running, "load_native", lambda path, index: SimpleNamespace(boxed_run=fail))
    trainer, (x, y) = trainexport.load(with_library, backend="native"), labelled()
    before = snapshot(trainer, tmp_path)
    with pytest.raises(trainexport.InputError, match="Nothing has changed"):
        trainer.step(x, y + 100)
    assert snapshot(trainer, tmp_path) == before
    with pytest.raises(trainexport.Error, match=r"native library failed.*half updated") as raised:
        trainer.step(x, y)
    assert not isinstance(raised.value, trainexport.InputError) and trainer.updates == 0
    with pytest.raises(trainexport.Error, match="not saved"):
        snapshot(trainer, tmp_path)


def test_ctrl_c_in_a_kernel_that_is_called_back_leaves_no_doubt(with_library, monkeypatch, tmp_path):
    def call_back(tensors):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise RuntimeError("API call failed") from None  # all that a library says of any exception
        return []

    monkeypatch.setattr(running, "load_native", lambda path, index: SimpleNamespace(boxed_run=call_back))
    trainer, previous = trainexport.load(with_library, backend="native"), signal.getsignal(signal.SIGINT)
    before = snapshot(trainer, tmp_path)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.step(*labelled(5000))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert snapshot(trainer, tmp_path) == before


@pytest.mark.parametrize(("toolkit", "triton"), [(False, True), (True, False), (False, False), (True, True)])
def test_compiling_for_cuda_first_says_what_is_missing(toolkit, triton, cli, monkeypatch, tmp_path):
    def export(*args):
        raise trainexport.BuildError("reached the compiler")

    (tmp_path / "cuda/include").mkdir(parents=True)
    if toolkit:
        (tmp_path / "cuda/include/cuda_runtime.h").touch()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.delenv("CUDA_INC_PATH", raising=False)
    monkeypatch.setattr(machine, "find_spec", lambda name: object() if triton else None)
    monkeypatch.setattr(machine, "has_compiler", lambda: True)
    monkeypatch.setattr(backend_check, "find_device", lambda name: "cuda:0")
    monkeypatch.setattr(NativeBackend, "export", export)
    code, text = cli("compile", build_small(tmp_path / "artifact"), "--device", "cuda")
    found = ["CUDA toolkit" in text, "Triton" in text, "reached the compiler" in text]
    assert code == 1 and found == [not toolkit, not triton, toolkit and triton]
