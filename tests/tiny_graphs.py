"""Graphs written out node by node, for the tests of edits and passes."""

import torch

from trainexport.execution import interpreter
from trainexport.ir.builder import arguments
from trainexport.ir.graph import Graph, Input, Node, Output, Value
from trainexport.ir.pipeline import Pipeline


def tensor(name, *shape, dtype="float32"):
    return Value(name, dtype, shape)


def call(op, *results, phase="forward", layer="", **operands):
    """A node. ``call("relu", y, self=x)`` is ``y = aten.relu.default(x)``."""
    if not op.startswith(("trainexport.", "kernel.")):
        op = f"aten.{op}" if "." in op else f"aten.{op}.default"
    return Node(op, arguments(operands), results, phase, layer)


def graph(inputs, nodes, outputs, state=()):
    """Each input and output has the name of its value as its key."""
    ports = [Input("state", value.name, value) for value in state]
    ports += [Input("batch", value.name, value) for value in inputs]
    return Graph(tuple(ports), tuple(nodes), tuple(Output("output", value.name, value.name) for value in outputs))


def operators(graph):
    return [node.op.split(".")[1] for node in graph.nodes]


def run(graph, *inputs):
    return interpreter.run(graph, inputs, torch.device("cpu"))


def rewritten(each_pass, graph, *inputs):
    """The graph after the pass, which must keep its contract, and its outputs on these inputs."""
    after = Pipeline("test", [each_pass]).run(graph)
    torch.testing.assert_close(run(after, *inputs), run(graph, *inputs))
    return after
