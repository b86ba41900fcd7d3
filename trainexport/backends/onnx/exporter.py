"""The entry points in standard ONNX operators, from an artifact's graphs alone."""

from msgspec.structs import replace

from trainexport.artifact import writer
from trainexport.artifact.manifest import Manifest, Onnx, signature_name
from trainexport.artifact.reader import Artifact
from trainexport.backends.graphs import runnable_graph
from trainexport.backends.onnx.emitter import OPSET
from trainexport.backends.onnx.model import translate


def write_models(artifact: Artifact) -> Manifest:
    """Write one ONNX file for each entry point, and return the manifest with their record."""
    manifest, models = artifact.manifest, {}
    for entry in manifest.entry_points:
        signature = manifest.signatures[signature_name(entry)]
        data, models[entry] = translate(entry, runnable_graph(artifact, entry), signature)
        writer.write_file(artifact.folder, models[entry].file, data)
    return replace(manifest, onnx=Onnx(OPSET, models))
