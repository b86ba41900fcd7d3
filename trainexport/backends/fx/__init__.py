"""The fx backend: generated Python over torch's kernels."""

from trainexport.artifact.reader import Artifact
from trainexport.backends.protocol import Backend, DeviceLike, Runner


class FxBackend(Backend):
    """It generates its code from the stored graphs at the first call, so every artifact has it."""

    name = "fx"
    needs = "torch"
    framework = "pt"

    def open(self, artifact: Artifact, device: DeviceLike) -> Runner:
        from trainexport.backends.fx.runner import FxRunner

        return FxRunner(artifact, device)


class CudaGraphBackend(FxBackend):
    """The same, with each step replayed as a CUDA graph."""

    def open(self, artifact: Artifact, device: DeviceLike) -> Runner:
        from trainexport.backends.fx.cuda_graphs import CudaGraphRunner

        return CudaGraphRunner(artifact, device)


BACKEND = FxBackend()
