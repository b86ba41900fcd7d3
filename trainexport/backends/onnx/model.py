"""A stored graph as an ONNX model, with state in and state out.

The commits under one flag become one If. Its first branch holds the work that they alone need, and its
second hands the old state on. A Where for each would cost three more passes over every tensor.
"""

from collections import defaultdict
from typing import Any

import onnx
from onnxscript import ir

from trainexport.artifact.manifest import OnnxModel
from trainexport.artifact.signature import Signature
from trainexport.backends.fx.codegen import Block
from trainexport.backends.fx.passes.writes import sink
from trainexport.backends.onnx.emitter import IR_VERSION, Emitter, typed
from trainexport.backends.onnx.passes.packed_updates import pack_updates
from trainexport.backends.onnx.passes.statistics import widen_statistics
from trainexport.backends.onnx.passes.tiled_pooling import without_indices
from trainexport.backends.onnx.translator import Translator
from trainexport.errors import BuildError, first_line, layer_in_words, some
from trainexport.ir.graph import Graph, Node
from trainexport.passes.loss_gradient import fuse_loss_gradient
from trainexport.passes.tied_embedding import add_rows_directly
from trainexport.version import __version__

_UNHELD = ("float16", "bfloat16", "complex64", "complex128")


def _commit(e: Emitter, translator: Translator, block: Block, commits: list[Node]) -> None:
    def new(inner: Emitter) -> list[Any]:
        translator.translate(inner, block.nodes)
        return [inner.tensors[commit.ref("new")].value for commit in commits]

    old = [e.tensors[commit.ref("old")] for commit in commits]
    found = e.branch(e.tensors[str(block.when)], new, lambda _: [each.value for each in old], old)
    for commit, made in zip(commits, found, strict=True):
        translator.bind(e, commit.result, made)


def _port_names(graph: Graph) -> tuple[list[str], list[str]]:
    taken: set[str] = set()

    def name(role: str, key: str, state: str) -> str:
        found = (
            key
            if role in ("batch", "loss", "fault", "output", "metric")
            else f"{state if role == 'state' else role}/{key}"
        )
        while found in taken:
            found += "_"
        taken.add(found)
        return found

    return [name(p.role, p.key, "state") for p in graph.inputs], [name(p.role, p.key, "next") for p in graph.outputs]


def translate(entry: str, graph: Graph, signature: Signature) -> tuple[bytes, OnnxModel]:
    if unheld := [port.key for port in graph.inputs if port.value.dtype in _UNHELD]:
        raise BuildError(f"An ONNX graph cannot take 16-bit or complex inputs or weights, as {some(unheld)} are.")
    graph = fuse_loss_gradient(widen_statistics(graph), min_classes=1)
    graph = pack_updates(without_indices(add_rows_directly(graph)))
    e, translator, (input_names, output_names) = Emitter(), Translator(graph, signature), _port_names(graph)
    inputs = [
        typed(ir.Value(name=name), port.value.dtype, port.value.dims)
        for port, name in zip(graph.inputs, input_names, strict=True)
    ]
    for port, made in zip(graph.inputs, inputs, strict=True):
        translator.bind(e, port.value, made)
    commits: dict[str, list[Node]] = defaultdict(list)
    for node in (node for node in graph.nodes if node.op == "trainexport.commit"):
        commits[node.ref("when")].append(node)
    body = [node for node in graph.nodes if node.op != "trainexport.commit"]
    always = {*commits, *(port.value for port in graph.returned())}
    first, *guarded = sink(body, always, [Block(flag, nodes) for flag, nodes in commits.items()])
    translator.translate(e, first.nodes)
    for block in guarded:
        _commit(e, translator, block, commits[str(block.when)])
    if translator.failed:
        listed = "; ".join(f"{op} in {layer_in_words(layer)}" for op, layer in translator.failed.items())
        raise BuildError(f"These operators have no ONNX translation: {listed}. Rewrite them, or use the fx backend.")
    returned = [e.tensors[port.value] for port in graph.outputs]
    made = e.own_outputs(each.value for each in returned)
    outputs = [typed(m, each.dtype, each.shape, n) for m, each, n in zip(made, returned, output_names, strict=True)]
    model = ir.Model(
        e.graph(entry, inputs, outputs),
        ir_version=IR_VERSION,
        producer_name="trainexport",
        producer_version=__version__,
    )
    data = ir.to_proto(model).SerializeToString(deterministic=True)
    try:
        onnx.checker.check_model(data, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise BuildError(f"The ONNX graph of {entry} is not valid: {first_line(error)}. Use the fx backend.") from error
    taken = {name: (port.role, port.key) for name, port in zip(input_names, graph.inputs, strict=True)}
    given = {name: (port.role, port.key) for name, port in zip(output_names, graph.outputs, strict=True)}
    input_of = {port: name for name, port in taken.items()}
    feeds = {name: input_of[port] for name, port in given.items() if port[0] == "state"}
    return data, OnnxModel(f"onnx/{entry}.onnx", taken, given, feeds)
