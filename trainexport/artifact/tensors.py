"""safetensors files whose contents are checked against the manifest's state before they are read."""

import functools
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from trainexport.artifact.manifest import State
from trainexport.errors import ArtifactError, first_line, some
from trainexport.ir.graph import shape_text

DTYPES = {
    "BOOL": "bool", "U8": "uint8", "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64",
}  # fmt: skip
STORABLE = frozenset(DTYPES.values())


def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (it teaches NumPy the name)
    return np.dtype(name)


class TensorFile:
    """``read`` gives a tensor memory of its own, and ``mapped`` leaves it in the file."""

    def __init__(self, path: Path, framework: str) -> None:
        self.path, self._framework = path, framework
        if not path.is_file():
            raise ArtifactError(f"{path} does not exist or is not a file.")
        try:
            self._file: Any = safe_open(path, framework=framework, backend="pread")
        except (SafetensorError, OSError) as error:
            raise ArtifactError(f"{path} is not a whole safetensors file ({first_line(error)}).") from error
        self.metadata: dict[str, str] = self._file.metadata() or {}
        self.keys: list[str] = self._file.keys()

    def type_of(self, key: str) -> tuple[str, tuple[int, ...]]:
        """A tensor's dtype and shape."""
        found = self._file.get_slice(key)
        return DTYPES.get(found.get_dtype(), found.get_dtype()), tuple(found.get_shape())

    def expect(self, states: Mapping[str, State]) -> None:
        """Raise ArtifactError unless the file holds exactly these tensors."""
        keys = set(self.keys)
        if missing := states.keys() - keys:
            raise ArtifactError(f"{self.path} lacks the tensors {some(sorted(missing))}.")
        if extra := keys - states.keys():
            raise ArtifactError(f"{self.path} holds tensors that the artifact does not have: {some(sorted(extra))}.")
        for key, state in states.items():
            dtype, shape = self.type_of(key)
            if (dtype, shape) != (state.dtype, state.shape):
                raise ArtifactError(
                    f"{self.path}: expected {key!r} to be {state.dtype}{shape_text(state.shape)}, "
                    f"and found {dtype}{shape_text(shape)}."
                )

    def read(self, key: str) -> Any:
        try:
            if self._framework == "numpy":
                numpy_dtype(DTYPES[self._file.get_slice(key).get_dtype()])
            return self._file.get_tensor(key)
        except (SafetensorError, OSError, TypeError, ValueError) as error:
            raise ArtifactError(f"{self.path}: cannot read {key!r} ({first_line(error)}).") from error

    @functools.cached_property
    def _mapping(self) -> tuple[mmap.mmap, dict[str, int]]:
        """The whole file, and where each tensor starts. safetensors has checked those places, but hides them."""
        with self.path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        start = 8 + int.from_bytes(memory[:8], "little")
        header = msgspec.json.decode(memory[8:start])
        return memory, {key: start + header[key]["data_offsets"][0] for key in self.keys}

    def mapped(self, key: str) -> np.ndarray:
        """An array on the file's own pages, which all who map it share. A write gets private pages instead."""
        dtype, shape = self.type_of(key)
        try:
            memory, starts = self._mapping
            array = np.frombuffer(memory, numpy_dtype(dtype), math.prod(shape), starts[key]).reshape(shape)
        except (OSError, ValueError, LookupError) as error:
            raise ArtifactError(f"{self.path}: cannot map {key!r} ({first_line(error)}).") from error
        return array if array.flags.aligned else array.copy()
