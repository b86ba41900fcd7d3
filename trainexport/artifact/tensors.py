"""safetensors files whose contents are checked against the manifest's state before they are read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
    """Tensors are read into memory of their own: none maps the file, which may be replaced later."""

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
