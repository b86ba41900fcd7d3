"""The onnx backend: stock ONNX Runtime on NumPy arrays. It never imports torch.

On the CPU a step writes the new state over the old. On CUDA each piece of state that changes has two buffers: a step
reads one and writes the other, and then they swap. The swap is one assignment, which an interrupt cannot part.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from safetensors.numpy import save_file

from trainexport.artifact.reader import Artifact
from trainexport.artifact.tensors import numpy_dtype
from trainexport.artifact.weights import frozen_keys
from trainexport.backends import threads
from trainexport.backends.onnx.names import IN_PLACE
from trainexport.backends.protocol import DeviceLike, Run
from trainexport.errors import ArtifactError, InputError, first_line
from trainexport.ir.graph import Role

try:
    import onnxruntime as ort
except ImportError as error:
    raise ArtifactError("The onnx backend needs ONNX Runtime. Install it with: pip install onnxruntime") from error

from trainexport.backends.onnx.bound import Binding, InPlace
from trainexport.backends.onnx.buffers import CPU, Buffer, Device, aligned

_Size = Literal["small", "medium", "large"]
_MEDIUM = 1 << 18  # elements of the largest tensor
_FATAL_ONLY = 4  # the runtime's own log would repeat the errors that it raises


@functools.cache
def _load_cuda_libraries() -> None:
    """pip puts CUDA and cuDNN where the runtime does not look, and no torch may have loaded them."""
    ort.preload_dlls()


def _find_device(name: DeviceLike) -> Device:
    if not (found := re.fullmatch(r"cpu|cuda(?::(\d+))?", str(name))):
        raise InputError(f"Expected the device to be 'cpu', 'cuda' or 'cuda:N', and found {name!r}.")
    if found[0] == "cpu":
        return CPU
    _load_cuda_libraries()
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        raise ArtifactError(f"Cannot use the device {name!r}: this ONNX Runtime has no CUDA. Install onnxruntime-gpu.")
    return "cuda", int(found[1] or 0)


def _from_tensor(value: Any) -> np.ndarray:
    """A torch tensor's values, for a caller who has torch. Raises TypeError, saying what it is, for anything else."""
    if not hasattr(value, "detach"):
        raise TypeError("None" if value is None else f"a {type(value).__name__}")
    try:
        if str(value.dtype) == "torch.bfloat16":  # torch does not know NumPy's
            return value.float().numpy(force=True).astype(numpy_dtype("bfloat16"))
        return value.numpy(force=True)
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"a tensor of {value.dtype} that NumPy cannot hold") from error


class OnnxRunner:
    """The state in buffers that are bound to ONNX Runtime's sessions. ``_now`` is the side that holds it."""

    def __init__(self, artifact: Artifact, device: DeviceLike) -> None:
        self.artifact, self._device = artifact, _find_device(device)
        assert artifact.manifest.onnx is not None  # the registry has asked ``is_in``
        self._models = {str(entry): model for entry, model in artifact.manifest.onnx.models.items()}
        self._sides: tuple[dict[str, Buffer], dict[str, Buffer]] = ({}, {})
        self._now = 0
        written = {key for model in self._models.values() for role, key in model.outputs.values() if role == "state"}
        self._doubled = set() if self._device == CPU else written
        weights, frozen = artifact.weights("numpy"), frozen_keys(artifact.manifest)
        for key, state in artifact.manifest.state.items():
            try:
                array = weights.mapped(key) if key in frozen else aligned(state.shape, state.dtype)
                first = second = Buffer(array, self._device)
                if key in self._doubled:
                    second = Buffer(aligned(state.shape, state.dtype), self._device)
            except (RuntimeError, TypeError) as error:
                raise ArtifactError(f"ONNX Runtime cannot hold {key!r} ({first_line(error)}).") from error
            self._sides[0][key], self._sides[1][key] = first, second
            if state.stored and key not in frozen:
                first.write(weights.read(key))

    def prepare(self, name: str) -> None:
        self.artifact.graph(name)
        self.artifact.keep(self._models[name].file)

    def _session(self, name: str, size: _Size) -> ort.InferenceSession:
        kind, index = self._device
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = 1 if size == "small" else 0  # 0 leaves it to the runtime
        if size == "large" and kind == "cpu":
            # These keep memory for later: for the next value of the same shape, and for each shape of batch.
            options.enable_mem_reuse = options.enable_mem_pattern = False
        providers = [("CUDAExecutionProvider", {"device_id": index, "use_tf32": 0})] if kind == "cuda" else []
        data = self.artifact.read(self._models[name].file)
        try:
            session = ort.InferenceSession(data, options, [*providers, "CPUExecutionProvider"], enable_fallback=False)
        except Exception as error:  # the runtime's errors share no narrower base
            raise ArtifactError(
                f"ONNX Runtime cannot load {self.artifact.path / self._models[name].file}: {first_line(error)}"
            ) from error
        if providers and "CUDAExecutionProvider" not in session.get_providers():
            raise ArtifactError("ONNX Runtime could not start its CUDA provider. Use device='cpu'.")
        found = [{each.name for each in ports} for ports in (session.get_inputs(), session.get_outputs())]
        if found != [set(self._models[name].inputs), set(self._models[name].outputs)]:
            raise self.artifact.damaged(self._models[name].file, "its inputs and outputs are not the manifest's")
        return session

    def entry(self, name: str) -> Run:
        graph = self.artifact.graph(name)
        values = graph.values()
        declared = {(port.role, port.key): values[port.value].dtype for port in graph.outputs}
        bound = functools.cache(functools.partial(self._bound, name, declared))
        is_medium = threads.smallness(graph, _MEDIUM)

        def choose(dims: dict[str, int], is_small: bool) -> Run:
            return bound("small" if is_small else "medium" if self._device == CPU and is_medium(dims) else "large")

        return threads.by_size(graph, self._device == CPU, choose)

    def _allowed_in_place(self, name: str, session: ort.InferenceSession) -> set[str]:
        try:
            return msgspec.json.decode(session.get_modelmeta().custom_metadata_map.get(IN_PLACE, "[]"), type=set[str])
        except msgspec.DecodeError as error:
            raise self.artifact.damaged(self._models[name].file, f"its {IN_PLACE} is not a list of names") from error

    def _bound(self, name: str, declared: Mapping[tuple[Role, str], str], size: _Size) -> Run:
        """The entry point on a session of its own. ``declared`` has the dtypes of the stored graph's outputs."""
        model, session = self._models[name], self._session(name, size)
        binding = Binding(model, session, declared)
        if self._device == CPU:
            return InPlace(model, self._allowed_in_place(name, session), binding, self._sides[0])
        written = {key for role, key in model.outputs.values() if role == "state"}

        def run(*arrays: np.ndarray) -> Sequence[np.ndarray]:
            now, after = self._sides[self._now], self._sides[1 - self._now]
            binding.read_from(now)  # each time: the runtime copies an input as it is bound, if a CPU's node reads it
            binding.write_to(after)
            results = binding.run(arrays)
            if written:
                for key in self._doubled - written:
                    after[key].write(now[key].view())
                self._now = 1 - self._now
            return results

        return run

    def accept(self, value: object, dtype: str) -> np.ndarray:
        if type(value) is np.ndarray and value.dtype == dtype and value.flags.c_contiguous and value.flags.aligned:
            return value
        if not isinstance(value, np.ndarray | np.generic):
            value = _from_tensor(value)
        if value.dtype.name != dtype:
            raise TypeError(f"a NumPy array of {value.dtype.name}")
        return np.require(value, dtype, ["C", "A", "E"])

    def zeros(self, shape: Sequence[int], dtype: str) -> np.ndarray:
        return np.zeros(shape, numpy_dtype(dtype))

    def read(self, key: str) -> np.ndarray:
        return self._sides[self._now][key].view().copy()

    def write(self, key: str, value: np.ndarray | float) -> None:
        self._sides[self._now][key].write(value)

    def save(self, keys: Mapping[str, str], path: Path, metadata: dict[str, str]) -> None:
        save_file({name: self._sides[self._now][key].view() for name, key in keys.items()}, path, metadata)
