"""The model's own state dict, from an artifact and a checkpoint, as a plain safetensors file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from trainexport.artifact import checkpoint
from trainexport.artifact.packed import Packed, unpacked
from trainexport.artifact.reader import Artifact
from trainexport.artifact.state import is_added_by_training
from trainexport.artifact.tensors import TensorFile, numpy_dtype
from trainexport.artifact.weights import named_weights
from trainexport.errors import ArtifactError, InputError, some
from trainexport.ir.graph import shape_text


@dataclass(frozen=True)
class Written:
    """``assumed`` names the weights that came from the artifact although the checkpoint is of another build."""

    count: int
    assumed: list[str]


def _is_checkpoint(path: Path) -> bool:
    try:
        return checkpoint.KEY in TensorFile(path, "numpy").metadata
    except ArtifactError:
        return False


def _differences(file: TensorFile, artifact: Artifact) -> list[str]:
    """How the model's tensors in a checkpoint of another build differ from the artifact's."""
    state = artifact.manifest.state
    saved = [key for key in file.keys if not is_added_by_training(key)]
    found = []
    if unknown := [key for key in saved if key not in state]:
        found.append(f"the artifact has no {some(unknown)}")
    if missing := [key for key, each in state.items() if each.keys and each.written and key not in saved]:
        found.append(f"the artifact trains {some(missing)}, which the checkpoint lacks")
    for key in (key for key in saved if key in state):
        dtype, shape = file.type_of(key)
        if (dtype, shape) != (state[key].dtype, state[key].shape):
            found.append(
                f"{key!r} is {dtype}{shape_text(shape)} in the checkpoint, "
                f"and {state[key].dtype}{shape_text(state[key].shape)} in the artifact"
            )
            break
    return found


def _open_trained(path: Path, artifact: Artifact) -> tuple[TensorFile, bool]:
    """A checkpoint of the artifact's model, and whether it is of another build."""
    file, header = checkpoint.read_any(path, "numpy")
    if header.artifact == artifact.manifest.id:
        checkpoint.expect_state(file, artifact.manifest)
        return file, False
    if differences := _differences(file, artifact):
        raise ArtifactError(
            f"{path} is a checkpoint of another artifact, whose tensors differ from those of {artifact.path}: "
            f"{'; '.join(differences)}. Build the model that was trained into a new folder, with the same "
            "parameters frozen and any recipe, and name that folder instead."
        )
    return file, True


def require_no_checkpoint(out: Path) -> None:
    if _is_checkpoint(out):
        raise InputError(
            f"{out} is a checkpoint, and plain weights would lose its training state. Choose another path."
        )


def trained_state(artifact: Artifact, trained: Path | None) -> tuple[Callable[[str], np.ndarray], list[str]]:
    """A function that gives a piece of state, from the checkpoint if that has it. And the weights that are ``assumed``.

    The checkpoint may be of another build of the same model.
    """
    saved, rebuilt = _open_trained(trained, artifact) if trained else (None, False)
    saved_keys, initial = set(saved.keys if saved else ()), artifact.weights("numpy")

    def read(key: str) -> np.ndarray:
        if saved and key in saved_keys:
            return saved.read(key)
        state = artifact.manifest.state[key]
        return initial.mapped(key) if state.stored else np.zeros(state.shape, numpy_dtype(state.dtype))

    unsaved = [each for key, each in named_weights(artifact.manifest).items() if key not in saved_keys]
    return read, [name for each in unsaved for name in each.keys] if rebuilt else []


def write_weights(artifact: Artifact, trained: Path | None, out: Path, trainable: bool = False) -> Written:
    """A tied tensor is written under each of its keys, and a packed one with the values that it stands for."""
    require_no_checkpoint(out)
    read, assumed = trained_state(artifact, trained)
    tensors: dict[str, np.ndarray] = {}
    for key, weight in named_weights(artifact.manifest, trainable).items():
        if isinstance(weight, Packed):
            values = unpacked(weight, {name: read(part) for name, part in weight.parts(key).items()})
        else:
            values = read(key)
        tensors |= dict.fromkeys(weight.keys, values)
    checkpoint.write_safetensors(out, lambda file: save_file(tensors, file, {"format": "pt"}))
    return Written(len(tensors), [name for name in assumed if name in tensors])
