"""The model's own state dict, from an artifact and a checkpoint, as a plain safetensors file."""

from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from trainexport.artifact import checkpoint
from trainexport.artifact.reader import Artifact
from trainexport.artifact.tensors import TensorFile
from trainexport.errors import ArtifactError, InputError


def _is_checkpoint(path: Path) -> bool:
    try:
        return checkpoint.KEY in TensorFile(path, "numpy").metadata
    except ArtifactError:
        return False


def write_weights(artifact: Artifact, trained: Path | None, out: Path) -> int:
    """A tied tensor is written under each of its keys. Returns the number of keys."""
    if _is_checkpoint(out):
        raise InputError(
            f"{out} is a checkpoint, and plain weights would lose its training state. Choose another path."
        )
    files = [checkpoint.read(trained, artifact.manifest, "numpy")[0]] if trained else []
    files.append(artifact.weights("numpy"))
    homes = {key: file for file in reversed(files) for key in file.keys}
    tensors: dict[str, Any] = {}
    for key, state in artifact.manifest.state.items():
        tensors |= dict.fromkeys(state.keys, homes[key].read(key) if state.keys else None)
    checkpoint.write_safetensors(out, lambda file: save_file(tensors, file, {"format": "pt"}))
    return len(tensors)
