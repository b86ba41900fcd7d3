"""A stored graph as an ONNX model, with state in and state out.

The commits under one flag become one If. Its first branch holds the work that they alone need, and its
second hands the old state on. A Where for each would cost three more passes over every tensor.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import onnx
from onnxscript import ir

from trainexport import __version__
from trainexport.artifact.graph import Graph, Node, Value
from trainexport.artifact.manifest import OnnxModel
from trainexport.artifact.signature import Signature
from trainexport.builder.capture.encode import place
from trainexport.builder.onnx.emitter import IR_VERSION, OPSET, Emitter, held_as, onnx_type
from trainexport.builder.onnx.packed_updates import pack_updates
from trainexport.builder.onnx.tiled_pooling import without_indices
from trainexport.builder.onnx.translator import Translator
from trainexport.builder.rewrites.loss_gradient import fuse_loss_gradient
from trainexport.errors import BuildError, first_line, some
from trainexport.lowering.codegen import Block
from trainexport.lowering.tied_embedding import add_rows_directly
from trainexport.lowering.writes import sink

_UNHELD = ("float16", "bfloat16", "complex64", "complex128")


def _typed(made: Any, value: Value, name: str | None = None) -> Any:
    made.name, made.type = name or made.name, ir.TensorType(onnx_type(held_as(value.dtype)))
    made.shape = ir.Shape([size if isinstance(size, int) or size.isidentifier() else None for size in value.dims])
    return made


def _own_outputs(e: Emitter, made: Iterable[Any]) -> list[Any]:
    """Each output of a graph must be a value of that graph's own, and no other output."""
    own, found = set(e.nodes), []
    for value in made:
        if value.producer() not in own or value in found:
            value = e.node("Identity", value, fresh=True)
        found.append(value)
    return found


def _graph(e: Emitter, name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> ir.Graph:
    """Rules write whatever might be needed. What no output depends on is left out here."""
    live, nodes = set(outputs), []
    for node in reversed(e.nodes):
        if not live.isdisjoint(node.outputs):
            branches = [each.value for each in node.attributes.values() if isinstance(each.value, ir.Graph)]
            live.update(value for each in (node, *(n for branch in branches for n in branch)) for value in each.inputs)
            nodes.append(node)
    return ir.Graph(inputs, outputs, nodes=nodes[::-1], name=name, opset_imports={"": OPSET})


def _commit(e: Emitter, translator: Translator, block: Block, commits: list[Node]) -> None:
    branches = {}
    for name, side, nodes in (("then_branch", "new", block.nodes), ("else_branch", "old", [])):
        inner = Emitter(e)
        translator.translate(inner, nodes)
        made = _own_outputs(inner, (inner.tensors[commit.ref(side)].value for commit in commits))
        outputs = [_typed(each, commit.result) for each, commit in zip(made, commits, strict=True)]
        branches[name] = _graph(inner, f"{block.when}_{side}", [], outputs)
    for commit, made in zip(commits, e.If(e.tensors[str(block.when)], outputs=len(commits), **branches), strict=True):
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
    graph = pack_updates(without_indices(add_rows_directly(fuse_loss_gradient(graph, min_classes=1))))
    e, translator, (input_names, output_names) = Emitter(), Translator(graph, signature), _port_names(graph)
    inputs = [_typed(ir.Value(name=name), port.value) for port, name in zip(graph.inputs, input_names, strict=True)]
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
        listed = "; ".join(f"{op} in {place(layer)}" for op, layer in translator.failed.items())
        raise BuildError(f"These operators have no ONNX translation: {listed}. Rewrite them, or use the fx backend.")
    made = _own_outputs(e, (e.tensors[port.value].value for port in graph.outputs))
    outputs = [
        _typed(m, translator.values[p.value], n) for m, p, n in zip(made, graph.outputs, output_names, strict=True)
    ]
    model = ir.Model(
        _graph(e, entry, inputs, outputs),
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
