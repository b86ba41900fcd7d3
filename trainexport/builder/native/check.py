"""A compiled step beside the graph that it was compiled from."""

import functools

import torch

from trainexport.artifact.reader import Artifact
from trainexport.builder.capture.batch import Tensors
from trainexport.errors import BuildError
from trainexport.inspection import agreement
from trainexport.runtime.fx import FxBackend
from trainexport.runtime.native import NativeBackend


def against_graphs(artifact: Artifact, device: torch.device, example: Tensors | None, halves: bool) -> None:
    """Raise BuildError unless the library agrees with the fx backend."""
    pair = agreement.Pair(artifact, NativeBackend(artifact, device), FxBackend(artifact, device))
    for in_halves in (False, True)[: 1 + halves]:
        if problem := agreement.at_two_sizes(artifact, functools.partial(pair.step, in_halves=in_halves), example):
            raise BuildError(f"The compiled step cannot be trusted: {problem}. Use the fx backend for this model.")
