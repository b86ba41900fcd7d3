"""Eager PyTorch as a side, for a routine: the user's own function on their own objects."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trainexport.artifact.manifest import COUNTER, SEED, reached_key
from trainexport.capture.layers import LayerTracker
from trainexport.capture.mends.randomness import ExplicitRandomness
from trainexport.capture.routines import Routine
from trainexport.capture.running.eager import holding
from trainexport.errors import BuildError, first_line
from trainexport.execution.custom_ops import ops
from trainexport.ir.graph import Graph
from trainexport.verify.precision import InFloat64, widen
from trainexport.verify.sides import Call, Dims, Port, Refused, Values
from trainexport.verify.tensors import as_arrays, as_tensor


def has_draws(graph: Graph) -> bool:
    return any(node.op == "trainexport.random_key" for node in graph.nodes)


def unreached_gradients(
    found: Mapping[Port, object], graph: Graph, weights: Mapping[str, Tensor]
) -> dict[Port, Tensor]:
    """Where eager leaves a gradient None on this path, a graph gives zeros, and says so in a flag."""
    keys = {port.key for port in graph.outputs if port.role == "gradient"}
    has_flags, added = bool(keys & set(map(reached_key, keys))), dict[Port, Tensor]()
    for key in keys & weights.keys() if has_flags else ():
        is_reached = found.get(("gradient", key)) is not None
        if reached_key(key) in keys:
            added["gradient", reached_key(key)] = torch.tensor(float(is_reached))
        if not is_reached:
            added["gradient", key] = torch.zeros_like(weights[key])
    return added


def run_routine(
    routine: Routine, state: Mapping[str, Tensor], given: Mapping[Port, Tensor], draws: bool
) -> dict[Port, Tensor]:
    """Its results from this state, with all that its model and its groups hold afterwards under the role "state"."""
    routine.model.load(state)
    changeable = state.keys() - routine.model.lent.tensors.keys()
    with holding(routine, state) as after, torch.enable_grad(), contextlib.ExitStack() as modes:
        if draws:
            modes.enter_context(ExplicitRandomness(ops.random_key(state[SEED], state[COUNTER])))
        inputs: dict[Any, Tensor] = {port: tensor.clone() for port, tensor in given.items()}
        found, _ = routine.run(inputs, LayerTracker())
        found |= {("state", key): held.current() for key, held in routine.model.held.items() if key in changeable}
        results: dict[Port, Tensor] = {port: t.detach().clone() for port, t in found.items() if isinstance(t, Tensor)}
    return results | {("state", key): tensor for key, tensor in after.items() if key in state}


@dataclass(frozen=True)
class RoutineSide:
    """Runs the routine of which ``graph`` was made. Each call is made inside ``around()``."""

    routine: Routine
    graph: Graph
    frozen: Mapping[str, Tensor]
    around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    is_wide: bool = False
    name: str = "eager"

    def runs(self, entry: str, dims: Dims) -> bool:
        return True

    def in_float64(self) -> "RoutineSide":
        return replace(self, is_wide=True)

    def _in_precision(self, tensor: Tensor) -> Tensor:
        return widen(tensor) if self.is_wide else tensor

    def run(self, call: Call) -> Values:
        state = {key: self._in_precision(tensor) for key, tensor in self.frozen.items()}
        state |= {key: self._in_precision(as_tensor(array)) for key, array in call.state.items()}
        given = {port: self._in_precision(as_tensor(array)) for port, array in call.given.items()}
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                InFloat64() if self.is_wide else contextlib.nullcontext(),
                self.around(),
            ):
                found = run_routine(self.routine, state, given, has_draws(self.graph))
        except BuildError:
            raise
        except Exception as error:  # the user's code may raise anything
            raise Refused(first_line(error)) from error
        found |= unreached_gradients(found, self.graph, state)
        return as_arrays({port: each for port, each in found.items() if port[0] != "state" or port[1] in call.state})
