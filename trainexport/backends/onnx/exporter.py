"""The entry points in standard ONNX operators, from an artifact's graphs alone."""

import importlib.util
import shutil
from pathlib import Path

import torch
from msgspec.structs import replace

from trainexport.artifact import writer
from trainexport.artifact.manifest import SIGNATURE_OF, Onnx
from trainexport.artifact.reader import Artifact, StrPath
from trainexport.backends.fx.runner import checked_graph
from trainexport.builder.backend_check import add_checked
from trainexport.errors import BuildError


def require_packages() -> None:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if importlib.util.find_spec(name) is None]:
        raise BuildError(f"ONNX export needs {', '.join(missing)}. Install them with: pip install 'trainexport[onnx]'")


def _write_models(folder: Path) -> None:
    from trainexport.backends.onnx.emitter import OPSET
    from trainexport.backends.onnx.model import translate

    artifact, models = Artifact(folder), {}
    manifest = artifact.manifest
    if manifest.kind != "trainer":
        raise BuildError("A stage runs on the fx backend, and cannot be written in ONNX.")
    shutil.rmtree(folder / "onnx", ignore_errors=True)
    for entry in manifest.entry_points:
        signature = manifest.signatures[SIGNATURE_OF.get(entry, "train")]
        data, models[entry] = translate(entry, checked_graph(artifact, entry), signature)
        writer.write_file(folder, models[entry].file, data)
    kept = {name: file for name, file in manifest.files.items() if not name.startswith("onnx/")}
    writer.seal(folder, replace(manifest, files=kept, onnx=Onnx(OPSET, models)))


def export_into(folder: Path, example: dict[str, torch.Tensor] | None = None) -> None:
    """Add the ONNX graphs to an artifact that is not in place yet, and check them against its own."""
    add_checked(folder, "onnx", "cpu", _write_models, example)


def add_onnx(path: StrPath) -> None:
    """Add ONNX graphs to an existing artifact. It is unchanged if that fails."""
    artifact = Artifact(path)
    require_packages()
    with writer.amending(artifact) as folder:
        export_into(folder)
