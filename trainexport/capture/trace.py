"""Deriving the joint graph.

``aot_export_module`` traces a function that runs the forward pass and then autograd itself. Its own
``trace_joint`` mode would do the second part, but it refuses unused and mutated parameters, skips
parameter hooks, and accepts no gradient from outside, which a stage needs.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace
from torch import Tensor

from trainexport._torch import autograd, fakes, tracing
from trainexport.artifact.manifest import COUNTER, SEED, input_gradient
from trainexport.artifact.signature import Signature, TensorType, Tree
from trainexport.capture import failures, shapes
from trainexport.capture.batch import Tensors, describe
from trainexport.capture.canonical import canonicalise
from trainexport.capture.dimensions import Dimensions, fake_inputs
from trainexport.capture.encode import Constants, Encoder, Port, returned_nodes
from trainexport.capture.expressions import print_conditions
from trainexport.capture.layers import LayerTracker
from trainexport.capture.mends import decompositions, size_arithmetic, upsampling
from trainexport.capture.mends.functions import StandIns, mend_layers
from trainexport.capture.mends.randomness import ExplicitRandomness
from trainexport.capture.mends.squeezes import Squeezes
from trainexport.capture.model import ModelTensor
from trainexport.capture.model_call import ModelCall
from trainexport.errors import BuildError
from trainexport.execution.custom_ops import ops
from trainexport.ir import edit, sizes
from trainexport.ir.builder import FULL, Builder, full_arguments
from trainexport.ir.graph import Graph, Output, Size, Value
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
class _TracedFunction:
    """The forward and backward passes. It takes the random state, the model's tensors, the batch and any tangents.

    A call records the ports of its results in ``outputs``, and the structure of the model's output in ``tree``.
    """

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
        keys = self.model_call.batch.tensors
        batch = {key: given["batch", key].requires_grad_(key in self.differentiable) for key in keys}
        draws = ExplicitRandomness(ops.random_key(given["state", SEED], given["state", COUNTER]))
        scratch = {id(t): torch.empty(t.shape, dtype=t.dtype).copy_(t.detach().cpu()) for t in self.model_call.scratch}
        stand_ins = StandIns(scratch | {id(held.tensor): state[key] for key, held in model.held.items()})
        with self.model_call.restoring(), self.layers.watching(model.module), torch.enable_grad():
            for key, held in model.held.items():
                held.put(state[key])
            mend_layers(model.module)
            with failures.no_hidden_branch(), self.layers, draws, stand_ins, Squeezes():
                found = self._both_passes({key: tensor.clone() for key, tensor in batch.items()}, given)
            found |= {("gradient", key): state[key].grad for key in self.trained or ()}
            found |= {("gradient", input_gradient(key)): batch[key].grad for key in self.differentiable}
            found |= {("pending", key): held.current() for key, held in model.held.items()}
        results = {port: tensor.detach() for port, tensor in found.items() if isinstance(tensor, Tensor)}
        self.outputs = list(results)
        return list(results.values())

    def _leaf(self, key: str, tensor: Tensor) -> Tensor:
        """Make a traced tensor stand for one of the model's: a parameter if that is one, and with its hooks."""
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

    def _both_passes(self, batch: Tensors, given: Mapping[Port, Tensor]) -> dict[Port, object]:
        loss, output = self.model_call.run(batch)
        self.layers.move()
        outputs: Tensors = {}
        self.tree = describe(output, "output", outputs, strict=False)
        roots = [(tensor, given["tangent", key]) for key, tensor in outputs.items() if ("tangent", key) in given]
        self.layers.phase = "backward"
        if loss is not None and loss.requires_grad and self.trained is not None:
            roots.append((loss, torch.ones_like(loss)))
        if roots:
            autograd.run_backward(*zip(*roots, strict=True))
        return {("loss", "loss"): loss, **{("output", key): tensor for key, tensor in outputs.items()}}


def _export(call: _TracedFunction, inputs: Mapping[Port, Tensor], mode: fakes.FakeTensorMode) -> torch.fx.GraphModule:
    try:
        with tracing.quiet(), size_arithmetic.as_in_python(), upsampling.kept_whole():
            return tracing.export_functional(call, list(inputs.values()), mode, decompositions.table())
    except Exception as error:
        raise failures.explain_trace(error, call.layers.forward_layer) from error


def trace(
    model_call: ModelCall,
    axes: shapes.Axes,
    constants: Constants,
    trained: Collection[str] | None,
    differentiable: Collection[str] = (),
    tangents: Collection[str] = (),
) -> Traced:
    """The graph of the call, with the gradients of the ``trained`` parameters and the ``differentiable`` inputs.

    ``tangents`` are the outputs whose gradients arrive from outside.
    """
    mode, example = fakes.new_fake_mode(), shapes.widened(model_call.batch.tensors, axes)
    batch, held = fake_inputs(example, axes, mode), model_call.model.held
    inputs: dict[Port, Tensor] = {("state", key): fakes.empty(mode, (), torch.int64) for key in (SEED, COUNTER)}
    inputs |= {("state", key): fakes.empty(mode, each.tensor.shape, each.tensor.dtype) for key, each in held.items()}
    inputs |= {("batch", key): tensor for key, tensor in batch.items()}
    if tangents:  # their shapes come from a trace of the forward pass
        call = _TracedFunction(model_call, (), list(inputs), differentiable)
        results = returned_nodes(_export(call, inputs, mode))
        for key in tangents:
            output = results[call.outputs.index(("output", key))].meta["val"]
            inputs["tangent", key] = fakes.empty(mode, output.shape, output.dtype)
    call = _TracedFunction(model_call, trained, list(inputs), differentiable)
    module = _export(call, inputs, mode)

    dimensions = Dimensions(batch, example, axes, mode)
    encoder = Encoder(dimensions.symbols, constants)
    graph = dimensions.in_inputs(encoder.encode(module, call.inputs, call.outputs))
    for condition in print_conditions(fakes.data_assumptions(mode), encoder.symbols):
        graph = _asserting(graph, condition)
    constraints = (*dimensions.constraints, *print_conditions(fakes.size_assumptions(mode), dimensions.symbols))
    graph = canonicalise(graph)
    written = [port.key for port in _writes(graph)]
    graph = _without_idle_state(graph, held)
    tensors = {p.key: TensorType(p.value.dtype, p.value.dims) for p in graph.inputs if p.role == "batch"}
    parameters, target = model_call.batch.parameters, model_call.batch.target
    signature = Signature(parameters, tensors, dimensions.dims, constraints, target=target, outputs=call.tree)
    floors = {name: axes[at].smallest for at, name in dimensions.names.items()}
    return Traced(graph, signature, example, floors, written)


def _asserting(graph: Graph, condition: str) -> Graph:
    """The graph, checking a condition on sizes as soon as they are known."""
    names = sizes.names(condition)
    defining = [n for n, defined in enumerate(edit.definitions(graph)) if not names.isdisjoint(defined)]
    # An axis's length is never negative. A number that was read from a tensor may be.
    always_holds = condition.split()[1:] == [">=", "0"] and names.isdisjoint(graph.values())
    if not defining or always_holds:
        return graph
    builder, flag, end = Builder(graph), Value("size_fits", "bool", ()), defining[-1] + 1
    builder.at = graph.nodes[end - 1]
    flag = builder.value(FULL, full_arguments(flag, Size(condition)), flag)
    builder.add(ASSERT, {"self": flag, "assert_msg": f"the traced path needs {condition}"})
    return replace(graph, nodes=(*graph.nodes[:end], *builder.nodes, *graph.nodes[end:]))


def _writes(graph: Graph) -> list[Output]:
    """The pending outputs that are not just the state that came in."""
    old = {port.key: port.value.name for port in graph.inputs if port.role == "state"}
    return [port for port in graph.outputs if port.role == "pending" and port.value != old.get(port.key)]


def _without_idle_state(graph: Graph, held: Mapping[str, ModelTensor]) -> Graph:
    """Drop the writes that change nothing, and those to plain attributes that no call reads."""
    changed = _writes(graph)
    kept = [port for port in graph.outputs if port.role != "pending"]
    while True:
        live = edit.needed(graph, (port.value for port in kept))[1]
        read = {port.key for port in graph.inputs if port.role == "state" and port.value.name in live}
        more = [p for p in changed if p not in kept and (held[p.key].kind != "attribute" or p.key in read)]
        if not more:
            break
        kept += more
    values = graph.values()
    for port in (port for port in kept if port.role == "pending"):
        before, after = held[port.key].tensor, values[port.value]
        if (f"torch.{after.dtype}", after.shape) != (str(before.dtype), tuple(before.shape)):
            raise BuildError(
                f"The model replaces {port.key!r} ({before.dtype}, {list(before.shape)}) with a tensor of another type "
                f"({after.dtype}, {list(after.dims)}). State must keep its dtype and shape from the start."
            )
    return edit.prune(replace(graph, outputs=tuple(kept)))
