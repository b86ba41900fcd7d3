"""Looking inside a graph after a mismatch, to learn which of its values the other side has too."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from trainexport._torch import dispatch
from trainexport.ir.graph import Graph
from trainexport.verify.eager_side import EagerSide
from trainexport.verify.graph_side import GraphSide
from trainexport.verify.norms import gap, norm
from trainexport.verify.sides import Call, Refused
from trainexport.verify.tensors import as_array

ErrorOf = Callable[[str, Tensor], float | None]  # of a graph's value, by name: its relative error, if that is known

# These only word a message. An error can shrink on its way, so a value between the two says nothing.
_AGREES_BELOW, _DIFFERS_ABOVE = 2e-6, 1e-4


def _verdicts(side: GraphSide, graph: Graph, call: Call, error_of: ErrorOf) -> dict[str, bool]:
    """Whether each of the graph's values agrees with the other side."""
    verdicts = {}

    def seen(name: str, tensor: Tensor) -> None:
        if (error := error_of(name, tensor)) is not None and not _AGREES_BELOW < error <= _DIFFERS_ABOVE:
            verdicts[name] = error <= _AGREES_BELOW

    with contextlib.suppress(Refused):
        side.follow(graph, call, seen)
    return verdicts


def _fingerprint(tensor: Tensor) -> np.ndarray | None:
    """Sums that no layout changes. None for a tensor that says nothing: one of integers, or of zeros."""
    if not tensor.is_floating_point() or not tensor.any():
        return None
    values = tensor.detach().double().nan_to_num(1.0, 2.0, -3.0)
    return np.array([float(each) for each in (values.abs().sum(), values.sum(), values.square().sum().sqrt())])


class _Recorder(dispatch.OperatorMode):
    """Keeps the fingerprint of every tensor that eager makes, by its number of elements."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, list[np.ndarray]] = defaultdict(list)

    def intercept(self, operator: dispatch.Overload, args: dispatch.Args, kwargs: dispatch.Kwargs) -> object:
        found = operator(*args, **kwargs)
        with torch.no_grad():
            for tensor in dispatch.tensors_in(found):
                if "empty" not in str(operator) and (fingerprint := _fingerprint(tensor)) is not None:
                    self.seen[tensor.numel()].append(fingerprint)
        return found

    def error_of(self, name: str, tensor: Tensor) -> float | None:
        """How far a tensor is from the nearest one that eager made."""
        if (own := _fingerprint(tensor)) is None:
            return None
        scales = own[[0, 0, 2]]  # the signed sum may cancel to nothing
        return min(((abs(own - other) / scales).max() for other in self.seen[tensor.numel()]), default=math.inf)


def beside_eager(side: GraphSide, eager: EagerSide, graph: Graph, call: Call) -> dict[str, bool]:
    """Eager's tensors have no names, so a value agrees if eager made any tensor like it."""
    if call.entry in ("gradients", "evaluate"):
        with contextlib.suppress(Refused):
            with (recorder := _Recorder()):
                eager.run(call)
            return _verdicts(side, graph, call, recorder.error_of)
    return {}


def beside_values(side: GraphSide, values: Mapping[str, np.ndarray], graph: Graph, call: Call) -> dict[str, bool]:
    """``values`` are a backend's, by their names in the graph."""

    def error_of(name: str, tensor: Tensor) -> float | None:
        if name in values and (size := norm(expected := as_array(tensor))) and values[name].shape == expected.shape:
            same_holes = np.array_equal(np.isfinite(values[name]), np.isfinite(expected))
            return norm(gap(values[name], expected)) / size if same_holes else math.inf
        return None

    return _verdicts(side, graph, call, error_of)
