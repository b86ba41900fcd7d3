"""One of trainexport's ways to run a case."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainexport.backends import registry
from trainexport.backends.protocol import Array
from trainexport.builder.backend_check import add_backend
from trainexport.doctor.cases import Batch, Case
from trainexport.doctor.plan import ADDED, CUDA_GRAPH, Skipped
from trainexport.errors import BuildError
from trainexport.runtime.loading import load
from trainexport.runtime.trainer import Trainer


@dataclass(frozen=True)
class Contender:
    """A backend, or fx with CUDA graphs, on a device. ``folder`` holds its artifact and its checkpoints."""

    name: str
    case: Case
    device: str
    folder: Path

    @property
    def backend(self) -> str:
        return "fx" if self.name == CUDA_GRAPH else self.name

    @property
    def artifact(self) -> Path:
        return self.folder / "artifact"

    def require_usable(self) -> None:
        """Raises Skipped if this machine lacks something that it needs."""
        backend, on_gpu = registry.find(self.backend), self.device != "cpu"
        if self.name == CUDA_GRAPH and not on_gpu:
            raise Skipped("CUDA graphs need --device cuda")
        if find_spec(backend.needs) is None:
            raise Skipped(f"{backend.needs} is not installed")
        try:
            backend.require_tools()
            if on_gpu:
                backend.require_cuda_tools()
        except BuildError as missing:
            raise Skipped(str(missing)) from missing
        if self.name == "onnx" and on_gpu:
            import onnxruntime

            if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
                raise Skipped("this ONNX Runtime has no CUDA; onnxruntime-gpu has")

    def add_to_artifact(self) -> None:
        if self.name in ADDED:
            add_backend(self.artifact, self.name, self.device, optional=())

    def set_up(self) -> str:
        self.require_usable()
        self.folder.mkdir(exist_ok=True)
        self.case.build(self.case.small, self.artifact)
        self.add_to_artifact()
        return "built, and agrees with the stored graphs" if self.name in ADDED else "built"

    def trainer(self, seed: int = 0) -> Trainer:
        options: dict[str, Any] = {"cuda_graph": True} if self.name == CUDA_GRAPH else {}
        return load(self.artifact, self.device, self.backend, seed, **options)

    def placed(self, batch: Batch) -> list[Array]:
        """The batch as this backend takes it without converting it."""
        return [tensor.numpy() if self.name == "onnx" else tensor.to(self.device) for tensor in batch]

    def batch(self, number: int) -> list[Array]:
        return self.placed(self.case.small.batch(number))

    def snapshot(self, trainer: Trainer) -> bytes:
        """Every bit of state that a step could change."""
        trainer.save_checkpoint(self.folder / "snapshot.safetensors")
        return (self.folder / "snapshot.safetensors").read_bytes()
