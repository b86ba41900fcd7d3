"""Deriving the joint graph.

``aot_export_module`` traces a function that runs the forward pass and then autograd itself. Its own
``trace_joint`` mode would do the second part, but it refuses unused and mutated parameters, skips
parameter hooks, and accepts no gradient from outside, which a stage needs.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from trainexport._torch import autograd, fakes, tracing
from trainexport.artifact.manifest import COUNTER, SEED
from trainexport.artifact.signature import Signature, TensorType, Tree
from trainexport.capture import failures, shapes
from trainexport.capture.batch import Tensors, describe
from trainexport.capture.canonical import canonicalise
from trainexport.capture.encode import Constants, Encoder, Port
from trainexport.capture.expressions import print_size
from trainexport.capture.layers import LayerTracker
from trainexport.capture.mends import decompositions, size_arithmetic, upsampling
from trainexport.capture.mends.functions import Mends, mend_layers
from trainexport.capture.mends.randomness import ExplicitRandomness
from trainexport.capture.mends.squeezes import Squeezes
from trainexport.capture.model_call import ModelCall
from trainexport.errors import BuildError
from trainexport.execution.custom_ops import ops
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node, Output, Ref, Size, Special, Value
from trainexport.ops import ASSERT


@dataclass
class Traced:
    """A canonical graph, not yet guarded or named. ``example`` is the batch that it was traced on.

    ``floors`` has the smallest size that was asked for in each dimension, which the trace may have raised.
    ``written`` are the model's tensors that a call changes, whether or not the graph keeps that write.
    """

    graph: Graph
    signature: Signature
    example: Tensors
    floors: dict[str, int]
    written: Collection[str] = ()


@dataclass
class _Call:
    """The function that is traced. Its inputs are the random state, the model's tensors, the batch and any tangents."""

    model_call: ModelCall
    trained: Collection[str] | None  # None for a forward pass alone
    inputs: list[Port]
    differentiable: Collection[str]
    outputs: list[Port] = field(default_factory=list)
    tree: Tree | None = None
    layers: LayerTracker = field(default_factory=LayerTracker)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        model, self.layers = self.model_call.model, LayerTracker()
        given = {port: tensor.clone() for port, tensor in zip(self.inputs, tensors, strict=True)}
        state = {key: self._leaf(key, given["state", key]) for key in model.held}
        batch = {
            key: given["batch", key].requires_grad_(key in self.differentiable) for key in self.model_call.batch.tensors
        }
        draws = ExplicitRandomness(ops.random_key(given["state", SEED], given["state", COUNTER]))
        scratch = {id(t): torch.empty(t.shape, dtype=t.dtype).copy_(t.detach().cpu()) for t in self.model_call.scratch}
        mends = Mends(scratch | {id(held.tensor): state[key] for key, held in model.held.items()})
        with self.model_call.restoring(), self.layers.watching(model.module), torch.enable_grad():
            for key, held in model.held.items():
                held.put(state[key])
            mend_layers(model.module)
            with failures.no_hidden_branch(), self.layers, draws, mends, Squeezes():
                found = self._forward({key: tensor.clone() for key, tensor in batch.items()}, given)
            found |= {("gradient", key): state[key].grad for key in self.trained or ()}
            found |= {("gradient", f"input/{key}"): batch[key].grad for key in self.differentiable}
            found |= {("pending", key): held.current() for key, held in model.held.items()}
        self.outputs = [port for port, tensor in found.items() if isinstance(tensor, Tensor)]
        return [found[port].detach() for port in self.outputs]

    def _leaf(self, key: str, tensor: Tensor) -> Tensor:
        held = self.model_call.model.held[key]
        if held.kind == "parameter":
            tracing.mark_as_parameter(tensor)
        if held.tensor.requires_grad and held.tensor.is_leaf:
            before, after = autograd.tensor_hook_tables(held.tensor)
            tensor.requires_grad_()
            for hook in before.values():
                tensor.register_hook(hook)
            for hook in after.values():
                tensor.register_post_accumulate_grad_hook(hook)
        return tensor

    def _forward(self, batch: Tensors, given: Mapping[Port, Tensor]) -> dict[Port, Any]:
        loss, output = self.model_call.run(batch)
        self.layers.move([])
        outputs: Tensors = {}
        self.tree = describe(output, "output", outputs, strict=False)
        roots = [(tensor, given["tangent", key]) for key, tensor in outputs.items() if ("tangent", key) in given]
        self.layers.phase = "backward"
        if loss is not None and loss.requires_grad and self.trained is not None:
            roots.append((loss, torch.ones_like(loss)))
        if roots:
            autograd.run_backward(*zip(*roots, strict=True))
        return {("loss", "loss"): loss, **{("output", key): tensor for key, tensor in outputs.items()}}


def _export(call: _Call, inputs: list[Tensor], mode: fakes.FakeTensorMode) -> torch.fx.GraphModule:
    try:
        with tracing.quiet(), size_arithmetic.as_in_python(), upsampling.kept_whole():
            return tracing.export_functional(call, inputs, mode, decompositions.table())
    except Exception as error:
        raise failures.explain_trace(error, call.layers.stack[-1] if call.layers.stack else "") from error


def trace(
    model_call: ModelCall,
    axes: shapes.Axes,
    constants: Constants,
    trained: Collection[str] | None,
    differentiable: Collection[str] = (),
    tangents: Collection[str] = (),
) -> Traced:
    """The graph of the model_call, with the gradients of the ``trained`` parameters and the ``differentiable`` inputs.

    ``tangents`` are the outputs whose gradients arrive from outside.
    """
    mode, example = fakes.new_fake_mode(), shapes.widened(model_call.batch.tensors, axes)
    batch = shapes.fake_inputs(example, axes, mode)
    with mode:
        inputs: dict[Port, Tensor] = {("state", key): torch.empty((), dtype=torch.int64) for key in (SEED, COUNTER)}
        inputs |= {
            ("state", k): torch.empty(h.tensor.shape, dtype=h.tensor.dtype) for k, h in model_call.model.held.items()
        }
    inputs |= {("batch", key): tensor for key, tensor in batch.items()}
    if tangents:  # their shapes come from a trace of the forward pass
        call = _Call(model_call, (), list(inputs), differentiable)
        results = _export(call, list(inputs.values()), mode).graph.output_node().args[0]
        found = {port: node.meta["val"] for port, node in zip(call.outputs, results, strict=True)}  # type: ignore[arg-type, union-attr]
        with mode:
            inputs |= {
                ("tangent", k): torch.empty(found["output", k].shape, dtype=found["output", k].dtype) for k in tangents
            }
    call = _Call(model_call, trained, list(inputs), differentiable)
    module = _export(call, list(inputs.values()), mode)

    symbols, dims, naming, constraints = shapes.traced_dims(batch, example, axes, mode)
    encoder = Encoder(symbols, constants)
    graph = _with_named_axes(encoder.encode(module, call.inputs, call.outputs), naming)
    for condition in fakes.data_assumptions(mode):
        if condition.free_symbols <= encoder.symbols.keys():
            graph = _asserting(graph, print_size(condition, encoder.symbols))
    assumed = [c for c in fakes.size_assumptions(mode) if c.free_symbols <= symbols.keys()]
    constraints += [print_size(condition, symbols) for condition in assumed]
    graph = canonicalise(graph)
    written = [port.key for port in _writes(graph)]
    graph = _without_idle_state(graph, model_call)
    tensors = {p.key: TensorType(p.value.dtype, p.value.dims) for p in graph.inputs if p.role == "batch"}
    signature = Signature(
        model_call.batch.parameters, tensors, dims, tuple(constraints), (), model_call.batch.target, call.tree
    )
    return Traced(graph, signature, example, {name: axes[at].smallest for at, name in naming.items()}, written)


def _with_named_axes(graph: Graph, naming: Mapping[tuple[str, int], str]) -> Graph:
    def named(key: str, value: Value) -> Value:
        return replace(value, shape=tuple(naming.get((key, axis), size) for axis, size in enumerate(value.dims)))

    inputs = (replace(p, value=named(p.key, p.value)) if p.role == "batch" else p for p in graph.inputs)
    return replace(graph, inputs=tuple(inputs))


def _asserting(graph: Graph, condition: str) -> Graph:
    """The graph, checking a condition on sizes as soon as they are known."""
    names = edit.sizes.names(condition)
    defining = [n for n, defined in enumerate(edit.definitions(graph)) if not names.isdisjoint(defined)]
    if not defining or (
        condition.endswith(">= 0") and graph.values().keys().isdisjoint(names) and len(condition.split()) == 3
    ):
        return graph
    position, flag = defining[-1] + 1, Value(edit.Namer(edit.names_in(graph))("size_fits"), "bool", ())
    at = graph.nodes[position - 1]
    check = (
        replace(
            at,
            op="aten.full.default",
            args={"size": (), "fill_value": Size(condition), "dtype": Special("dtype", "bool")},
            results=(flag,),
        ),
        Node(
            ASSERT, {"self": Ref(flag.name), "assert_msg": f"the traced path needs {condition}"}, (), at.phase, at.layer
        ),
    )
    return replace(graph, nodes=(*graph.nodes[:position], *check, *graph.nodes[position:]))


def _writes(graph: Graph) -> list[Output]:
    old = {port.key: port.value.name for port in graph.inputs if port.role == "state"}
    return [port for port in graph.outputs if port.role == "pending" and port.value != old.get(port.key)]


def _without_idle_state(graph: Graph, model_call: ModelCall) -> Graph:
    """Drop the writes that change nothing, and those to plain attributes that no call reads."""
    old = {port.key: port.value for port in graph.inputs if port.role == "state"}
    changed = _writes(graph)
    kept = [port for port in graph.outputs if port.role != "pending"]
    while True:
        live = edit.needed(graph, (port.value for port in kept))[1]
        read = {key for key, value in old.items() if value.name in live}
        more = [
            p for p in changed if p not in kept and (model_call.model.held[p.key].kind != "attribute" or p.key in read)
        ]
        if not more:
            break
        kept += more
    values = graph.values()
    for port in (port for port in kept if port.role == "pending"):
        before, after = model_call.model.held[port.key].tensor, values[port.value]
        if (f"torch.{after.dtype}", after.shape) != (str(before.dtype), tuple(before.shape)):
            raise BuildError(
                f"The model replaces {port.key!r} ({before.dtype}, {list(before.shape)}) with a tensor of another type "
                f"({after.dtype}, {list(after.dims)}). State must keep its dtype and shape from the start."
            )
    return edit.prune(replace(graph, outputs=tuple(kept)))
