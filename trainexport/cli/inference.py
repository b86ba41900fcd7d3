"""``trainexport inference``"""

import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from trainexport.artifact import checkpoint as checkpoints
from trainexport.artifact.reader import Artifact
from trainexport.cli.terminal import ArtifactPath, say
from trainexport.cli.weights import TrainedCheckpoint, warn_of_assumed
from trainexport.errors import InputError


def _with_onnx(artifact: Artifact, scratch: Path) -> Artifact:
    """The artifact, or else a copy of it to which the ONNX graphs have been added and which has been checked."""
    if artifact.manifest.onnx:
        return artifact
    if find_spec("torch") is None:
        raise InputError(
            f"{artifact.path} has no ONNX graphs, and adding them needs torch. Run `trainexport onnx` first."
        )
    from trainexport.builder.backend_check import add_backend

    artifact.check_files()
    add_backend(shutil.copytree(artifact.folder, scratch / "artifact"), "onnx")
    return Artifact(scratch / "artifact")


def inference(
    artifact: ArtifactPath,
    out: Annotated[Path, Option("--out", "-o", help="The ONNX file to write.")],
    checkpoint: TrainedCheckpoint = None,
) -> None:
    """Write the trained model's predict as an ordinary ONNX model that holds its weights."""
    if find_spec("onnx") is None:
        raise InputError("Writing an ONNX model needs the package onnx. Install it with: pip install onnx")
    from trainexport.artifact.export import require_no_checkpoint, trained_state
    from trainexport.backends.onnx.inference import write_inference_model

    opened = Artifact(artifact)
    opened.graph("predict")  # it says why, if there is none
    if out.absolute().is_relative_to(opened.folder):
        raise InputError(f"{out} is inside the artifact, which must hold only its own files. Choose another path.")
    checkpoints.check_destination(out)
    require_no_checkpoint(out)
    read, assumed = trained_state(opened, checkpoint)
    with tempfile.TemporaryDirectory() as scratch:
        written = write_inference_model(_with_onnx(opened, Path(scratch)), read, out)
    say(f"Wrote {' and '.join(map(str, written))}.")
    warn_of_assumed(assumed, artifact, checkpoint)
