"""Several samples as one stored graph, so that one session or one compilation serves them all."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cases.operators.sampling import Sample
from trainexport.artifact.signature import Signature
from trainexport.capture.encode import number
from trainexport.execution import operators
from trainexport.ir.graph import Argument, Graph, Input, Node, Output, Ref, Size, Special, Value
from trainexport.ops import describe

NO_SIGNATURE = Signature((), {})


def _result(sample: Sample, name: str, tensor: Tensor) -> Value:
    shape: tuple[int | str, ...] = tuple(tensor.shape)
    if describe(sample.op).sized_by_data and tensor.dim() > 0 and (sample.operator != "_unique2" or tensor.dim() == 1):
        shape = (f"{name.rpartition('_')[0]}_count", *shape[1:])
    return Value(name, operators.dtype_name(tensor.dtype), shape)


def _part(sample: Sample, prefix: str) -> Graph:
    inputs: list[Input] = []

    def encoded(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(encoded, argument))
        if isinstance(argument, torch.dtype):
            return Special("dtype", operators.dtype_name(argument))
        if not isinstance(argument, Tensor):
            return number(argument)
        value = Value(f"{prefix}_in{len(inputs)}", operators.dtype_name(argument.dtype), tuple(argument.shape))
        inputs.append(Input("batch", value.name, value))
        return Ref(value.name)

    args = {name: encoded(argument) for name, argument in sample.arguments["ordinary"].items()}
    results = tuple(
        None if tensor is None else _result(sample, f"{prefix}_out{position}", tensor)
        for position, tensor in enumerate(sample.results["ordinary"])
    )
    nodes = [Node(sample.op, args, results, "forward", sample.name)]
    outputs = tuple(Output("output", value.name, value.name) for value in nodes[0].values())
    if sample.operator == "_local_scalar_dense":  # a graph returns tensors only
        read = Value(f"{prefix}_number", nodes[0].result.dtype)
        fill: dict[str, Argument] = {"size": (), "fill_value": Size(read.name), "dtype": Special("dtype", read.dtype)}
        nodes = [Node(sample.op, args, (read,), "forward"), Node("aten.full.default", fill, results, "forward")]
    return Graph(tuple(inputs), tuple(nodes), outputs)


def graph_of(chosen: Sequence[Sample]) -> Graph:
    """Each node's layer is its sample's name. The graph is the same for every kind of values."""
    parts = [_part(sample, f"s{position}") for position, sample in enumerate(chosen)]
    return Graph(
        tuple(port for part in parts for port in part.inputs),
        tuple(node for part in parts for node in part.nodes),
        tuple(port for part in parts for port in part.outputs),
    )


def inputs_of(chosen: Sequence[Sample], kind: str) -> list[Tensor]:
    """Fresh copies, in the order of the graph's inputs."""
    return [tensor.clone() for sample in chosen for tensor in sample.inputs(kind)]


def expected_of(chosen: Sequence[Sample], kind: str) -> list[tuple[Sample, Tensor]]:
    """ATen's results in the order of the graph's outputs, each with its sample."""
    return [(sample, tensor) for sample in chosen for tensor in sample.expected(kind)]
