"""The stored graphs as a side, lowered as the fx backend lowers them for the CPU."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from trainexport._torch.running import kernels_only
from trainexport.artifact.signature import OTHER_WEIGHTS, UNFIT_PACKING
from trainexport.backends.fx import lowering
from trainexport.errors import Fault, first_line
from trainexport.execution import interpreter
from trainexport.ir.graph import Graph, Node
from trainexport.passes.dense_operands import dense_operands
from trainexport.verify.differences import gradient_allowance
from trainexport.verify.norms import computable, norm
from trainexport.verify.precision import InFloat64, widen
from trainexport.verify.sides import Call, Dims, Port, Refused, RefusedOnPurpose, Subject, Values
from trainexport.verify.states import random_signs
from trainexport.verify.tensors import as_array, as_arrays, as_tensor

_CPU = torch.device("cpu")


class GraphSide:
    """``frozen`` has the state that is not the subject's. A stage's "step" is its forward and backward graphs."""

    name = "the graph"

    def __init__(self, subject: Subject, frozen: Mapping[str, Tensor], is_wide: bool = False) -> None:
        self._subject, self._frozen, self._is_wide = subject, frozen, is_wide
        self._state: dict[str, Tensor] = {}
        self._lowered: dict[str, Callable[..., Sequence[Tensor]]] = {}

    def _parts(self, entry: str) -> tuple[str, ...]:
        is_stage = "backward" in self._subject.graphs
        return ("forward", "backward") if is_stage and entry == "step" else (entry,)

    def runs(self, entry: str, dims: Dims) -> bool:
        return all(part in self._subject.graphs for part in self._parts(entry))

    def in_float64(self) -> "GraphSide":
        return GraphSide(self._subject, self._frozen, is_wide=True)

    def _in_precision(self, tensor: Tensor) -> Tensor:
        return widen(tensor).contiguous() if self._is_wide else tensor.contiguous()

    def _load(self, graph: Graph, call: Call, loaded: set[str]) -> None:
        """Lowering binds the state's tensors, so they are made once and then written to."""
        for key in {port.key for port in graph.inputs if port.role == "state"} - loaded:
            if key not in self._state:
                first = as_tensor(call.state[key]).clone() if key in call.state else self._frozen[key]
                self._state[key] = self._in_precision(first)
            elif key in call.state:
                self._state[key].copy_(as_tensor(call.state[key]))
            loaded.add(key)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with InFloat64() if self._is_wide else contextlib.nullcontext(), kernels_only():
                yield
        except Fault as fault:
            raise self._refusal(fault.number) from fault
        except (ArithmeticError, IndexError, RuntimeError, ValueError) as error:
            raise Refused(first_line(error)) from error

    def run(self, call: Call) -> Values:
        known = {port: self._in_precision(as_tensor(array)) for port, array in call.given.items()}
        results: dict[Port, Tensor] = {}
        loaded: set[str] = set()
        for part in self._parts(call.entry):
            graph = self._subject.graphs[part]
            self._load(graph, call, loaded)
            with self._running():
                if part not in self._lowered:
                    self._lowered[part] = lowering.lower(graph, self._state, _CPU)
                outputs = self._lowered[part](*((known | results)[p.role, p.key] for p in graph.arguments()))
            results |= {(port.role, port.key): each for port, each in zip(graph.returned(), outputs, strict=True)}
            results |= {("state", p.key): self._state[p.key].clone() for p in graph.outputs if p.role == "state"}
        if number := int(results.get(("fault", "fault"), 0)):
            raise self._refusal(number)
        return as_arrays(results)

    def _refusal(self, fault: int) -> Refused:
        guards = self._subject.signature.guards
        problem = guards[fault - 1].problem if fault <= len(guards) else "a guard"
        is_on_purpose = any(text in problem for text in (OTHER_WEIGHTS, UNFIT_PACKING))
        return RefusedOnPurpose(problem) if is_on_purpose else Refused(problem)

    def follow(self, graph: Graph, call: Call, seen: Callable[[str, Tensor], None]) -> None:
        """Run a graph node by node, as it is stored, and show each tensor that it makes to ``seen``."""

        def after_node(node: Node, scope: Mapping[str, Tensor]) -> None:
            for value in node.values():
                if value.shape is not None:
                    seen(value.name, scope[value.name])

        self._interpret(graph, call, after_node)

    def _interpret(self, graph: Graph, call: Call, after_node: Callable[[Node, dict[str, Tensor]], None]) -> Values:
        given = call.given | {("state", key): array for key, array in call.state.items()}
        inputs = [
            as_tensor(given[port.role, port.key]) if (port.role, port.key) in given else self._frozen[port.key]
            for port in graph.inputs
        ]
        with self._running():
            results = interpreter.run(dense_operands(graph), list(map(self._in_precision, inputs)), _CPU, after_node)
        return as_arrays({(port.role, port.key): each for port, each in zip(graph.outputs, results, strict=True)})

    def shaken(self, call: Call) -> list[Values]:
        """The results as they are, and then twice with each gradient off by as much as it may be, in opposite ways.

        A gradient is a value of a backward pass that something outside the backward passes reads.
        """
        graph = self._subject.graphs[call.entry]
        read = {name for node in graph.nodes if node.phase != "backward" for name in node.reads()}
        backward = [value for node in graph.nodes if node.phase == "backward" for value in node.values()]
        gradients = {
            value.name
            for value in backward
            if value.name in read and "float" in value.dtype and value.shape is not None
        }
        norms: list[float] = []

        def measure(node: Node, scope: dict[str, Tensor]) -> None:
            norms.extend(norm(as_array(scope[value.name])) for value in node.values() if value.name in gradients)

        def shake(direction: int, generator: np.random.Generator, node: Node, scope: dict[str, Tensor]) -> None:
            for name in (value.name for value in node.values() if value.name in gradients):
                gradient = as_array(scope[name])
                size = direction * gradient_allowance(gradient, math.hypot(*norms)) / math.sqrt(max(gradient.size, 1))
                scope[name] = as_tensor(
                    np.asarray(computable(gradient) + random_signs(gradient, generator) * size, gradient.dtype)
                )

        plain = self._interpret(graph, call, measure)
        shakes = [functools.partial(shake, direction, np.random.default_rng(0)) for direction in (1, -1)]
        return [plain, *(self._interpret(graph, call, each) if gradients else plain for each in shakes)]
