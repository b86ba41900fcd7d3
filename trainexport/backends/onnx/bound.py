"""One model's session, bound to the state."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnxruntime as ort

from trainexport.artifact.manifest import OnnxModel
from trainexport.artifact.tensors import numpy_dtype
from trainexport.backends.onnx.buffers import CPU, Buffer, aligned, as_declared, as_reals, as_value
from trainexport.backends.onnx.names import COMMIT
from trainexport.backends.protocol import StateInDoubt
from trainexport.errors import first_line
from trainexport.ir.graph import Role

_SCALAR_TYPES = {"tensor(float)": "float32", "tensor(int64)": "int64", "tensor(bool)": "bool"}
_HANDED_ON = ("gradient", "pending", "saved")  # the model gives 16-bit ones as float32, and the next takes them narrow


class Binding:
    """A session with its results bound. ``declared`` has the dtypes of the stored graph's outputs."""

    def __init__(
        self, model: OnnxModel, session: ort.InferenceSession, declared: Mapping[tuple[Role, str], str]
    ) -> None:
        self._session, self._binding = session, session.io_binding()
        self._read = {port: key for port, (role, key) in model.inputs.items() if role == "state"}
        self._written = {port: key for port, (role, key) in model.outputs.items() if role == "state"}
        self._arguments = [port for port in model.inputs if port not in self._read]
        self._returned = [port for port in model.outputs if port not in self._written]
        self._bfloat16 = {each.name for each in session.get_inputs() if each.type == "tensor(bfloat16)"}
        self._scalars = {
            each.name: Buffer(aligned((), _SCALAR_TYPES[each.type]), CPU)
            for each in session.get_outputs()
            if each.name in self._returned and each.shape == [] and each.type in _SCALAR_TYPES
        }
        self._sized = [port for port in self._returned if port not in self._scalars]
        self._dtypes = {port: declared[model.outputs[port]] for port in self._returned}
        handed_on = [port for port in self._returned if model.outputs[port][0] in _HANDED_ON]
        self._narrow = [port for port in handed_on if self._dtypes[port].endswith("float16")]
        for port in self._sized:  # first, as the runtime gives them back by position
            self._binding.bind_output(port)
        for port, buffer in self._scalars.items():
            self._binding.bind_ortvalue_output(port, buffer.value)

    def read_from(self, state: Mapping[str, Buffer]) -> None:
        for port, key in self._read.items():
            self._binding.bind_ortvalue_input(port, state[key].value)

    def write_to(self, state: Mapping[str, Buffer]) -> None:
        for port, key in self._written.items():
            self._binding.bind_ortvalue_output(port, state[key].value)

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The outputs other than state, given the inputs other than state."""
        binding = self._binding
        for port, array in zip(self._arguments, arrays, strict=True):
            if port in self._bfloat16:
                binding.bind_ortvalue_input(port, as_value(array))
            else:
                binding.bind_cpu_input(port, as_reals(array))
        for port in self._sized:  # afresh, as shapes vary and the caller may keep the last results
            binding.bind_output(port)
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:  # the runtime's errors share no narrower base
            raise RuntimeError(str(error)) from error
        found = {port: buffer.view().copy() for port, buffer in self._scalars.items()}
        if self._sized:
            for port, value in zip(self._sized, binding.get_outputs_as_ortvaluevector(), strict=False):
                found[port] = as_declared(np.array(value.numpy()), self._dtypes[port])
        for port in self._narrow:
            found[port] = found[port].astype(numpy_dtype(self._dtypes[port]))
        return [found[port] for port in self._returned]


class InPlace:
    """A model that writes the new state over the old, on the CPU.

    Where an output is not ``allowed`` to, the model reads a copy that is made before the call. So all writes to the
    state are in one call of C code, and an interrupt finds it as it was before that or after it.
    """

    def __init__(
        self, model: OnnxModel, allowed: Collection[str], binding: Binding, state: Mapping[str, Buffer]
    ) -> None:
        written = {key: port for port, (role, key) in model.outputs.items() if role == "state"}
        # A scalar is always copied. After a failure it then shows whether the writes were made.
        copied = [key for key, port in written.items() if port not in allowed or not state[key].view().ndim]
        copies = {key: Buffer(aligned(state[key].view().shape, state[key].view().dtype.name), CPU) for key in copied}
        self._copies = [(copy.view(), state[key].view()) for key, copy in copies.items()]
        self._binding, self._buffers = binding, copies  # a binding does not keep its memory alive
        binding.read_from({**state, **copies})
        binding.write_to(state)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        for copy, original in self._copies:
            copy[...] = original
        try:
            return self._binding.run(arrays)
        except RuntimeError as error:
            if f"Name:'{COMMIT}/" in str(error) or any(old.tobytes() != new.tobytes() for old, new in self._copies):
                raise StateInDoubt(
                    f"ONNX Runtime failed as it wrote the state, perhaps for lack of memory ({first_line(error)})."
                ) from error
            raise
