"""The fx backend with its step replayed as a CUDA graph: one launch, and one read of the fault at its end."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from trainexport import ops
from trainexport.artifact.reader import Artifact
from trainexport.backends.fx import lowering
from trainexport.backends.fx.passes.host_scalars import is_decided_by_data
from trainexport.backends.fx.runner import FxRunner
from trainexport.backends.protocol import DeviceLike, Run
from trainexport.errors import InputError, layer_in_words
from trainexport.ir.graph import Graph

_MOST_GRAPHS = 8  # each holds its own working memory. Batches of any further shapes run without one
_WITHOUT_READS = ("trainexport.recurrent", "trainexport.recurrent_backward", ops.UNPACK)


def _require_no_host_read(graph: Graph) -> None:
    values = graph.values()
    for node in graph.nodes:
        row = ops.describe(node.op)
        gives_number = any(value.shape is None for value in node.values())
        reads_values = (row.opaque and node.op not in _WITHOUT_READS) or row.name.lstrip("_").startswith("linalg_")
        if is_decided_by_data(node, values) or gives_number or (reads_values and row.name != "linalg_vector_norm"):
            raise InputError(
                f"This step cannot be a CUDA graph: {row.name} in {layer_in_words(node.layer)} makes the host wait for "
                "the GPU. Load it without cuda_graph=True."
            )


class _Captured:
    """One graph, with the tensors that it reads and writes. Capturing runs nothing."""

    def __init__(self, run: Run, batch: Sequence[Tensor]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False):
            self._batch = [tensor.clone() for tensor in batch]
            with torch.cuda.graph(self._graph):
                self._results = run(*self._batch)

    def replay(self, batch: Sequence[Tensor]) -> Sequence[Tensor]:
        for own, tensor in zip(self._batch, batch, strict=True):
            own.copy_(tensor)
        self._graph.replay()
        return [tensor.clone() for tensor in self._results]


class CudaGraphRunner(FxRunner):
    """A shape's first step runs as it is, which warms its kernels up. Its second is captured."""

    keeps_scalars_on_host = False

    def __init__(self, artifact: Artifact, device: DeviceLike) -> None:
        _require_no_host_read(artifact.graph("step"))
        super().__init__(artifact, device)

    def entry(self, name: str) -> Run:
        if name != "step":
            return super().entry(name)
        run = self.generated(
            name, dataclasses.replace(lowering.target_of(self.device, self.state), waits_for_host=False)
        )
        graphs: dict[tuple[torch.Size, ...], _Captured | None] = {}

        def step(*batch: Tensor) -> Sequence[Tensor]:
            shapes = tuple(tensor.shape for tensor in batch)
            if shapes not in graphs:
                results = run(*batch)
                if len(graphs) < _MOST_GRAPHS:
                    graphs[shapes] = None
                return results
            with torch.cuda.device(self.device):
                captured = graphs[shapes] = graphs[shapes] or _Captured(run, batch)
                return captured.replay(batch)

        return step
