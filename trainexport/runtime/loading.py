"""``load``: from an artifact's path to a trainer."""

from typing import TYPE_CHECKING

from trainexport.artifact.reader import Artifact, StrPath
from trainexport.backends import registry
from trainexport.backends.fx import CudaGraphBackend
from trainexport.backends.protocol import DeviceLike
from trainexport.errors import ArtifactError, InputError
from trainexport.runtime.trainer import Trainer

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def load(
    path: StrPath,
    device: DeviceLike = "cpu",
    backend: str = registry.DEFAULT,
    seed: int | None = 0,
    *,
    process_group: "ProcessGroup | None" = None,
    cuda_graph: bool = False,
) -> Trainer:
    """Open an artifact that ``build`` wrote, ready to train. This does not need the model's code.

    The trainer starts from the weights and the optimizer's state as they were at the build. Training never writes to
    the artifact: keep the progress with ``Trainer.save_checkpoint``.

    Args:
        path: The artifact's folder, or a zip of it.
        device: "cpu", "cuda" or "cuda:N". It need not be the device that the model was on at the build.
        backend: What runs the graphs. "fx" uses torch's kernels, and runs every artifact. "native" uses the library
            that ``native=True`` or ``trainexport compile`` added, and is the only one that runs code from the
            artifact. "onnx" runs the graphs that ``onnx=True`` or ``trainexport onnx`` added on ONNX Runtime. It
            needs no torch, and gives NumPy arrays where the others give tensors.
        seed: Starts the trainer's own random stream, which dropout and all other draws come from. None takes one from
            the operating system, so that many clients of one artifact draw different numbers. The stream is not
            cryptographic, so it is not fit for privacy noise.
        process_group: A ``torch.distributed`` process group, such as ``torch.distributed.group.WORLD``. Each step
            then averages the gradients of all its ranks, and every rank must call ``load``.
        cuda_graph: If true, "fx" on a GPU captures the step as a CUDA graph for each shape of batch, and replays that.
            This has not run on a real GPU yet: try ``trainexport doctor --device cuda`` first.

    Returns:
        A new ``Trainer``, which shares no state with any other.

    Raises:
        ArtifactError: The artifact is missing, damaged, of a newer format or a stage, or this machine cannot run it
            with that backend or on that device.
        InputError: The backend, the device, the seed or the process group is not valid, or the step cannot be a
            CUDA graph.
    """
    artifact = Artifact(path)
    if artifact.manifest.kind == "stage":
        raise ArtifactError(f"{artifact.path} is a stage, which has no loss. Open it with trainexport.load_stage.")
    if cuda_graph:
        if backend != "fx" or not str(device).startswith("cuda") or process_group is not None:
            raise InputError("cuda_graph=True needs the fx backend on a CUDA device, and no process group.")
        return Trainer(artifact, device, CudaGraphBackend(), seed)
    if process_group is None:
        return Trainer(artifact, device, registry.find(backend), seed)
    from trainexport.runtime.parallel import ParallelTrainer  # it imports torch

    return ParallelTrainer(artifact, device, registry.find(backend), seed, process_group)
