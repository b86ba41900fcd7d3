"""Looking inside a graph after a mismatch, to learn which of its values the other side has too."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainexport._torch import tracing
from trainexport.ir.graph import Graph
from trainexport.verify.differences import gap, norm
from trainexport.verify.eager_side import EagerSide
from trainexport.verify.graph_side import GraphSide
from trainexport.verify.sides import Call, Refused
from trainexport.verify.tensors import as_array

# These only word a message. An error can shrink on its way, so a value between the two says nothing.
_AGREES_BELOW, _DIFFERS_ABOVE = 2e-6, 1e-4


def _verdicts(errors: Mapping[str, float]) -> dict[str, bool]:
    return {
        name: error <= _AGREES_BELOW for name, error in errors.items() if not _AGREES_BELOW < error <= _DIFFERS_ABOVE
    }


def _fingerprint(tensor: Tensor) -> np.ndarray | None:
    """Sums that no layout changes. None for a tensor that says nothing: one of integers, or of zeros."""
    if not tensor.is_floating_point() or not tensor.any():
        return None
    values = tensor.detach().double().nan_to_num(1.0, 2.0, -3.0)
    return np.array([float(each) for each in (values.abs().sum(), values.sum(), values.square().sum().sqrt())])


class _Recorder(tracing.TorchDispatchMode):
    """Keeps the fingerprint of every tensor that eager makes, by its number of elements."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, list[np.ndarray]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = func(*args, **(kwargs or {}))
        for tensor in tracing.pytree.tree_leaves(found):
            if isinstance(tensor, Tensor) and "empty" not in str(func):
                with torch.no_grad():
                    fingerprint = _fingerprint(tensor)
                if fingerprint is not None:
                    self.seen[tensor.numel()].append(fingerprint)
        return found


def beside_eager(side: GraphSide, eager: EagerSide, graph: Graph, call: Call) -> dict[str, bool]:
    """Eager's tensors have no names, so a value agrees if eager made any tensor like it."""
    errors: dict[str, float] = {}
    recorder = _Recorder()

    def seen(name: str, tensor: Tensor) -> None:
        if (own := _fingerprint(tensor)) is not None:
            scales = own[[0, 0, 2]]  # the signed sum may cancel to nothing
            distances = ((abs(own - other) / scales).max() for other in recorder.seen[tensor.numel()])
            errors[name] = min(distances, default=math.inf)

    if call.entry in ("gradients", "evaluate"):
        with contextlib.suppress(Refused):
            with recorder:
                eager.run(call)
            side.follow(graph, call, seen)
    return _verdicts(errors)


def beside_values(side: GraphSide, values: Mapping[str, np.ndarray], graph: Graph, call: Call) -> dict[str, bool]:
    """``values`` are a backend's, by their names in the graph."""
    errors: dict[str, float] = {}

    def seen(name: str, tensor: Tensor) -> None:
        if name in values and (size := norm(expected := as_array(tensor))) and values[name].shape == expected.shape:
            same_holes = np.array_equal(np.isfinite(values[name]), np.isfinite(expected))
            errors[name] = norm(gap(values[name], expected)) / size if same_holes else math.inf

    with contextlib.suppress(Refused):
        side.follow(graph, call, seen)
    return _verdicts(errors)
