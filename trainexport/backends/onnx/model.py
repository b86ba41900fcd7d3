"""A stored graph as an ONNX model, with state in and state out.

The commits under one flag become one If. Its first branch holds the work that they alone need, and its
second hands the old state on. A Where for each would cost three more passes over every tensor.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable

import onnx
from onnxscript import ir

from trainexport.analysis.schedule import Block, sink
from trainexport.artifact.manifest import OnnxModel, takes_batch
from trainexport.artifact.signature import Signature
from trainexport.backends.onnx import in_place
from trainexport.backends.onnx.emitter import IR_VERSION, Emitter, Tensor, typed
from trainexport.backends.onnx.expansion import Expander
from trainexport.backends.onnx.kernels import held_as, onnx_type, set_dtype
from trainexport.backends.onnx.names import COMMIT, IN_PLACE
from trainexport.backends.onnx.pipeline import ONNX
from trainexport.backends.onnx.size_checks import CheckedBatch, check_sizes
from trainexport.backends.onnx.translator import Translator, as_tensor
from trainexport.capture.source_lines import place_of
from trainexport.errors import BuildError, first_line
from trainexport.ir.graph import Graph, Input, Node, Output, Role, Shape
from trainexport.version import __version__

_NARROW = ("float16", "bfloat16")
_NAMED_BY_KEY = ("batch", "loss", "fault", "output", "metric")


def _commit(translator: Translator, flag: ir.Value, work: list[Node], commits: list[Node]) -> list[Node]:
    """Write the If for the commits under one flag, and return the nodes of ``work`` that have no translation."""
    e, failed = translator.e, []

    def new(inner: Emitter) -> list[ir.Value]:
        failed.extend(Translator(inner, translator.expander).translate(work))
        return [inner.tensor(commit.ref("new")).value for commit in commits]

    old = [e.tensor(commit.ref("old")) for commit in commits]
    e.label = COMMIT
    found = e.branch(flag, new, lambda _: [each.value for each in old], old)
    for commit, made in zip(commits, found, strict=True):
        translator.bind(commit.result, as_tensor(commit.result, made))
    return failed


def _not_constant(e: Emitter, flag: ir.Value, graph: Graph) -> ir.Value:
    """The same flag, hidden from a runtime's optimiser. Only an If that lasts keeps the writes after the reads."""
    counters = [port.value for port in graph.inputs if port.role == "state" and port.value.type == ("int64", ())]
    if not counters or in_place.is_decided_at_run_time(flag):
        return flag
    return e.And(flag, e.Equal(e.tensor(counters[0].name), e.tensor(counters[0].name)))


def _write_nodes(translator: Translator, graph: Graph, checked: CheckedBatch | None) -> None:
    e = translator.e
    body: list[Node] = []
    commits: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "trainexport.commit":
            commits[node.ref("when")].append(node)
        else:
            body.append(node)
    always = {*commits, *(port.value for port in graph.returned())}
    first, *conditional = sink(body, always, [Block(flag, nodes) for flag, nodes in commits.items()])
    failed = translator.translate(first.nodes)
    for flag, block in zip(commits, conditional, strict=True):
        when = e.And(checked.fit, e.tensor(flag)) if checked else e.tensor(flag).value
        failed += _commit(translator, _not_constant(e, when, graph), block.nodes, commits[flag])
    places: dict[str, str] = {}
    for node in failed:
        places.setdefault(node.op.removesuffix(".default"), place_of(node.op, node.layer))
    if places:
        listed = "; ".join(f"{op} in {place}" for op, place in places.items())
        raise BuildError(
            f"These operators have no ONNX translation: {listed}. Leave ONNX out, as the fx and native backends "
            "have them, or write those lines with other operations."
        )


def _named(ports: Iterable[Input | Output], state: str, taken: Collection[str] = ()) -> dict[str, tuple[Role, str]]:
    """The role and key of each port, under its name in the model. The names of state begin with ``state``."""
    found: dict[str, tuple[Role, str]] = {}
    for port in ports:
        prefix = state if port.role == "state" else port.role
        name = port.key if port.role in _NAMED_BY_KEY else f"{prefix}/{port.key}"
        while name in found or name in taken:
            name += "_"
        found[name] = (port.role, port.key)
    return found


def _port(value: ir.Value, dtype: str, shape: Shape) -> ir.Value:
    """Inputs and new state have their own 16-bit dtype. Inside the model, and in other outputs, that is float32."""
    set_dtype(typed(value, dtype, shape), held_as(dtype))
    if dtype in _NARROW:
        value.type = ir.TensorType(onnx_type(dtype))
        set_dtype(value, dtype)
    return value


def _returned(e: Emitter, port: Output, checked: CheckedBatch | None) -> Tensor:
    found = e.tensor(port.value)
    if checked and port.role == "fault":
        return Tensor(found.dtype, found.shape, e.Where(checked.fit, found, checked.fault))
    return found


def translate(entry: str, graph: Graph, signature: Signature) -> tuple[bytes, OnnxModel]:
    """The ONNX file of an entry point, and its description for the manifest."""
    graph = ONNX.run(graph)
    taken = _named(graph.inputs, "state")
    given = _named(graph.outputs, "next", taken)
    e, inputs = Emitter(), []
    translator = Translator(e, Expander(graph, signature))
    for name, port in zip(taken, graph.inputs, strict=True):
        inputs.append(_port(ir.Value(name=name), port.value.dtype, port.value.dims))
    pairs = list(zip(graph.inputs, inputs, strict=True))
    batch = {port.key: Tensor(port.value.dtype, port.value.dims, made) for port, made in pairs if port.role == "batch"}
    checked = check_sizes(e, signature, batch) if takes_batch(entry) else None
    for port, made in pairs:
        harmless = checked.tensors.get(port.key, made) if checked and port.role == "batch" else made
        translator.bind(port.value, as_tensor(port.value, e.cast(harmless, port.value.dtype)))
    _write_nodes(translator, graph, checked)
    returned = [_returned(e, port, checked) for port in graph.outputs]
    narrow = [
        port.role == "state" and like.dtype in _NARROW for port, like in zip(graph.outputs, returned, strict=True)
    ]
    outputs = e.own_outputs(
        e.Cast(like, to=int(onnx_type(like.dtype))) if is_narrow else like.value
        for like, is_narrow in zip(returned, narrow, strict=True)
    )
    for made, like, name, is_narrow in zip(outputs, returned, given, narrow, strict=True):
        (_port if is_narrow else typed)(made, like.dtype, like.shape).name = name
    input_of = {port: name for name, port in taken.items()}
    feeds = {name: input_of[role, key] for name, (role, key) in given.items() if role == "state"}
    whole = e.graph(entry, inputs, outputs)
    model = ir.Model(
        whole,
        ir_version=IR_VERSION,
        producer_name="trainexport",
        producer_version=__version__,
        metadata_props={IN_PLACE: json.dumps(in_place.overwritable(whole, feeds))} if feeds else None,
    )
    data = ir.to_proto(model).SerializeToString(deterministic=True)
    try:
        onnx.checker.check_model(data, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise BuildError(f"The ONNX graph of {entry} is not valid: {first_line(error)}. Use the fx backend.") from error
    return data, OnnxModel(f"onnx/{entry}.onnx", taken, given, feeds)
