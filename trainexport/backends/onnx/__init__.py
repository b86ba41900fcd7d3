"""The onnx backend: standard ONNX operators on stock ONNX Runtime."""

from collections.abc import Collection
from importlib.util import find_spec

from trainexport.artifact.manifest import Manifest
from trainexport.artifact.reader import Artifact
from trainexport.backends.protocol import Backend, DeviceLike, Runner
from trainexport.errors import BuildError

SIZE_CHECK = "size check"  # the nodes that check a batch's sizes have this in place of a layer's name


class OnnxBackend(Backend):
    """Its graphs suit every device, and running them needs no torch."""

    name = "onnx"
    needs = "onnxruntime"
    framework = "numpy"
    adds = "ONNX graphs"
    stage_refusal = "A stage runs on the fx backend, and cannot be written in ONNX."

    def open(self, artifact: Artifact, device: DeviceLike) -> Runner:
        from trainexport.backends.onnx.runner import OnnxRunner

        return OnnxRunner(artifact, device)

    def is_in(self, manifest: Manifest) -> bool:
        return manifest.onnx is not None

    def require_tools(self) -> None:
        if missing := ", ".join(name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None):
            raise BuildError(f"ONNX export needs {missing}. Install them with: pip install 'trainexport[onnx]'")

    def export(self, artifact: Artifact, device: str, optional: Collection[str]) -> Manifest:
        from trainexport.backends.onnx.exporter import write_models

        return write_models(artifact)


BACKEND = OnnxBackend()
