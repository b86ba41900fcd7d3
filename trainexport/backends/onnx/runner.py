"""The onnx backend: stock ONNX Runtime on NumPy arrays. It never imports torch.

A graph cannot write to its inputs, so each piece of state that changes has two buffers. A step reads one and
writes the other, and then they swap. Both are allocated once. The swap is one assignment, so an interrupt
finds the state as it was before the call or after it.

On the CPU they are also bound once. On CUDA the runtime copies an input as it is bound, if a node on the CPU reads it,
so there every call binds the state again.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from trainexport.artifact.reader import Artifact
from trainexport.artifact.tensors import numpy_dtype
from trainexport.artifact.weights import frozen_keys
from trainexport.backends import threads
from trainexport.backends.protocol import DeviceLike, Run
from trainexport.errors import ArtifactError, InputError, first_line
from trainexport.ir.graph import Role

try:
    import onnxruntime as ort
except ImportError as error:
    raise ArtifactError("The onnx backend needs ONNX Runtime. Install it with: pip install onnxruntime") from error

_ALIGNMENT = 64
_SCALAR_TYPES = {"tensor(float)": "float32", "tensor(int64)": "int64", "tensor(bool)": "bool"}
_HANDED_ON = ("gradient", "pending", "saved")  # the model gives 16-bit ones as float32, and the next takes them narrow
_BFLOAT16 = 16  # in ONNX's list of types
_FATAL_ONLY = 4  # the runtime's own log would repeat the errors that it raises


@functools.cache
def _load_cuda_libraries() -> None:
    """pip puts CUDA and cuDNN where the runtime does not look, and no torch may have loaded them."""
    ort.preload_dlls()


def _find_device(name: DeviceLike) -> tuple[str, int]:
    if not (found := re.fullmatch(r"cpu|cuda(?::(\d+))?", str(name))):
        raise InputError(f"Expected the device to be 'cpu', 'cuda' or 'cuda:N', and found {name!r}.")
    if found[0] == "cpu":
        return "cpu", 0
    _load_cuda_libraries()
    if "CUDAExecutionProvider" not in ort.get_available_providers():
        raise ArtifactError(f"Cannot use the device {name!r}: this ONNX Runtime has no CUDA. Install onnxruntime-gpu.")
    return "cuda", int(found[1] or 0)


def _aligned(shape: Sequence[int], dtype: str) -> np.ndarray:
    """Zeros that start at an address that the runtime's kernels like."""
    size = int(np.prod(shape)) * numpy_dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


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


def _as_reals(array: np.ndarray) -> np.ndarray:
    """A model takes a complex tensor as a real one with a last axis of 2. This is a view."""
    return array[..., np.newaxis].view(array.real.dtype) if array.dtype.kind == "c" else array


def _as_declared(array: np.ndarray, dtype: str) -> np.ndarray:
    return array.view(dtype)[..., 0] if dtype.startswith("complex") else array


def _as_value(array: np.ndarray) -> ort.OrtValue:
    """The array's own memory."""
    if array.dtype.name == "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(_as_reals(array))


class _Buffer:
    """One tensor where the runtime can reach it. On the CPU it is the given array's own memory."""

    def __init__(self, array: np.ndarray, device: tuple[str, int]) -> None:
        self._array = array if device[0] == "cpu" else None
        self._shape, self._dtype = array.shape, array.dtype.name
        if self._array is None:
            self.value = ort.OrtValue.ortvalue_from_numpy(_as_reals(array), *device)
        else:
            self.value = _as_value(array)

    def view(self) -> np.ndarray:
        return _as_declared(self.value.numpy(), self._dtype) if self._array is None else self._array

    def write(self, value: np.ndarray | float) -> None:
        if self._array is None:
            self.value.update_inplace(_as_reals(np.array(np.broadcast_to(value, self._shape), self._dtype, order="C")))
        else:
            self._array[...] = value


class OnnxRunner:
    """The state in buffers that are bound to ONNX Runtime's sessions. ``_now`` is the side that holds it."""

    def __init__(self, artifact: Artifact, device: DeviceLike) -> None:
        self.artifact, self._device = artifact, _find_device(device)
        assert artifact.manifest.onnx is not None  # the registry has asked ``is_in``
        self._models = {str(entry): model for entry, model in artifact.manifest.onnx.models.items()}
        self._sides: tuple[dict[str, _Buffer], dict[str, _Buffer]] = ({}, {})
        self._now = 0
        self._doubled = {
            key for model in self._models.values() for role, key in model.outputs.values() if role == "state"
        }
        weights, frozen = artifact.weights("numpy"), frozen_keys(artifact.manifest)
        for key, state in artifact.manifest.state.items():
            try:
                array = weights.mapped(key) if key in frozen else _aligned(state.shape, state.dtype)
                first = second = _Buffer(array, self._device)
                if key in self._doubled:
                    second = _Buffer(_aligned(state.shape, state.dtype), self._device)
            except (RuntimeError, TypeError) as error:
                raise ArtifactError(f"ONNX Runtime cannot hold {key!r} ({first_line(error)}).") from error
            self._sides[0][key], self._sides[1][key] = first, second
            if state.stored and key not in frozen:
                first.write(weights.read(key))

    def prepare(self, name: str) -> None:
        self.artifact.graph(name)
        self.artifact.keep(self._models[name].file)

    def _session(self, name: str, small: bool) -> ort.InferenceSession:
        kind, index = self._device
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = 1 if small else 0  # 0 leaves it to the runtime
        if not small and kind == "cpu":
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
        return threads.by_size(graph, self._device[0] == "cpu", lambda dims, small: bound(small))

    def _bound(self, name: str, declared: Mapping[tuple[Role, str], str], small: bool) -> Run:
        """The entry point on a session of its own, with one binding for each direction between the two sides.

        ``declared`` has the dtypes of the stored graph's outputs.
        """
        model, session = self._models[name], self._session(name, small)
        arguments = [port for port, (role, _) in model.inputs.items() if role != "state"]
        returned = [port for port, (role, _) in model.outputs.items() if role != "state"]
        written = {port: key for port, (role, key) in model.outputs.items() if role == "state"}
        scalars = {
            each.name: _Buffer(_aligned((), _SCALAR_TYPES[each.type]), ("cpu", 0))
            for each in session.get_outputs()
            if each.name in returned and each.shape == [] and each.type in _SCALAR_TYPES
        }
        sized = [port for port in returned if port not in scalars]
        dtypes = {port: declared[model.outputs[port]] for port in sized}
        handed_on = [port for port in returned if model.outputs[port][0] in _HANDED_ON]
        narrow = {port: dtype for port in handed_on if (dtype := declared[model.outputs[port]]).endswith("float16")}
        bfloat16 = {each.name for each in session.get_inputs() if each.type == "tensor(bfloat16)"}
        untouched = self._doubled - set(written.values())
        bindings = [session.io_binding(), session.io_binding()]
        read = {port: key for port, (role, key) in model.inputs.items() if role == "state"}
        on_cuda = self._device[0] == "cuda"

        def bind_state(side: int) -> None:
            for port, key in read.items():
                bindings[side].bind_ortvalue_input(port, self._sides[side][key].value)

        for side, binding in enumerate(bindings):
            for port in sized:
                binding.bind_output(port)
            for port, buffer in scalars.items():
                binding.bind_ortvalue_output(port, buffer.value)
            for port, key in written.items():
                binding.bind_ortvalue_output(port, self._sides[1 - side][key].value)
            bind_state(side)

        def run(*arrays: np.ndarray) -> Sequence[np.ndarray]:
            binding = bindings[self._now]
            if on_cuda:
                bind_state(self._now)
            for port, array in zip(arguments, arrays, strict=True):
                if port in bfloat16:
                    binding.bind_ortvalue_input(port, _as_value(array))
                else:
                    binding.bind_cpu_input(port, _as_reals(array))
            for port in sized:  # afresh, as shapes vary and the caller may keep the last results
                binding.bind_output(port)
            try:
                session.run_with_iobinding(binding)
            except Exception as error:
                raise RuntimeError(str(error)) from error
            found = {port: buffer.view().copy() for port, buffer in scalars.items()}
            if sized:
                outputs = binding.get_outputs_as_ortvaluevector()
                found |= {
                    port: _as_declared(np.array(outputs[n].numpy()), dtypes[port]) for n, port in enumerate(sized)
                }
            for port, dtype in narrow.items():
                found[port] = found[port].astype(numpy_dtype(dtype))
            if written:
                for key in untouched:
                    self._sides[1 - self._now][key].write(self._sides[self._now][key].view())
                self._now = 1 - self._now
            return [found[port] for port in returned]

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
