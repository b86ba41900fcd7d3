"""The stored graphs as a side, lowered as the fx backend lowers them for the CPU."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from trainexport._torch.running import kernels_only
from trainexport.backends.fx import lowering
from trainexport.errors import Fault, first_line
from trainexport.execution import interpreter
from trainexport.ir.graph import Graph, Node
from trainexport.passes.dense_operands import dense_operands
from trainexport.verify.precision import InFloat64, widen
from trainexport.verify.sides import Call, Dims, Port, Refused, Subject, Values
from trainexport.verify.tensors import as_arrays, as_tensor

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
            guards = self._subject.signature.guards
            raise Refused(guards[fault.number - 1].problem if fault.number <= len(guards) else "a guard") from fault
        except (ArithmeticError, IndexError, RuntimeError) as error:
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
        return as_arrays(results)

    def follow(self, graph: Graph, call: Call, seen: Callable[[str, Tensor], None]) -> None:
        """Run a graph node by node, as it is stored, and show each tensor that it makes to ``seen``."""

        def after_node(node: Node, scope: Mapping[str, Tensor]) -> None:
            for value in node.values():
                if value.shape is not None:
                    seen(value.name, scope[value.name])

        given = call.given | {("state", key): array for key, array in call.state.items()}
        inputs = [
            as_tensor(given[port.role, port.key]) if (port.role, port.key) in given else self._frozen[port.key]
            for port in graph.inputs
        ]
        with self._running():
            interpreter.run(dense_operands(graph), inputs, _CPU, after_node)
