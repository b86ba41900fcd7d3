"""What ONNX Runtime does only on CUDA, imitated on the CPU."""

import numpy as np
import onnxruntime as ort
import pytest
import torch
from helpers import build_small, labelled, small_model

import trainexport
from trainexport.backends.onnx import buffers, runner


def test_state_is_bound_again_for_a_runtime_that_copies_as_it_binds(out, monkeypatch):
    build_small(out, small_model(torch.nn.Dropout(0.5)), onnx=True)
    plain = trainexport.load(out, backend="onnx")
    expected = [float(plain.step(*labelled(seed=0)).loss) for _ in range(4)]
    session, bind, copies = plain._runner._session("step", "small"), ort.IOBinding.bind_ortvalue_input, []

    def bind_a_copy(binding, name, value):
        copies.append(np.array(value.numpy()))
        bind(binding, name, ort.OrtValue.ortvalue_from_numpy(copies[-1]))

    monkeypatch.setattr(ort.IOBinding, "bind_ortvalue_input", bind_a_copy)
    monkeypatch.setattr(runner.OnnxRunner, "_session", lambda self, name, size: session)
    monkeypatch.setattr(runner, "_find_device", lambda name: ("cuda", 0))
    monkeypatch.setattr(runner, "Buffer", lambda array, device: buffers.Buffer(array, buffers.CPU))
    copying = trainexport.load(out, "cuda", "onnx")
    assert [float(copying.step(*labelled(seed=0)).loss) for _ in range(4)] == expected


@pytest.mark.parametrize(("device", "loads"), [("cpu", 0), ("cuda:1", 1)])
def test_cudas_libraries_are_loaded_once_and_only_for_cuda(device, loads, monkeypatch):
    calls = []
    monkeypatch.setattr(ort, "preload_dlls", lambda: calls.append("preload"))
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    runner._load_cuda_libraries.cache_clear()
    assert runner._find_device(device) == runner._find_device(device)
    runner._load_cuda_libraries.cache_clear()
    assert len(calls) == loads
