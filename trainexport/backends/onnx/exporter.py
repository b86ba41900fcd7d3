"""The entry points in standard ONNX operators, from an artifact's graphs alone."""

from msgspec.structs import replace

from trainexport.artifact import writer
from trainexport.artifact.manifest import Manifest, Onnx, signature_name
from trainexport.artifact.reader import Artifact
from trainexport.backends.graphs import runnable_graph
from trainexport.backends.onnx.emitter import OPSET
from trainexport.backends.onnx.model import translate
from trainexport.backends.onnx.size_checks import with_size_guards


def write_models(artifact: Artifact) -> Manifest:
    """Write one ONNX file for each entry point, and return the manifest with their record and their guards."""
    manifest, models = artifact.manifest, {}
    for entry in manifest.entry_points:
        signature = manifest.signatures[signature_name(entry)]
        data, models[entry] = translate(entry, runnable_graph(artifact, entry), signature)
        writer.write_file(artifact.folder, models[entry].file, data)
    signatures = {name: with_size_guards(signature) for name, signature in manifest.signatures.items()}
    return replace(manifest, signatures=signatures, onnx=Onnx(OPSET, models))
