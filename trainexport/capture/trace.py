"""Tracing one path through a routine.

``aot_export_module`` traces a function that runs the forward pass and then autograd itself. Its own
``trace_joint`` mode would do the second part, but it refuses unused and mutated parameters, skips
parameter hooks, and accepts no gradient from outside, which a stage needs.
"""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from msgspec.structs import replace
from torch import Tensor

from trainexport._torch import autograd, fakes, process, tracing
from trainexport.artifact.manifest import COUNTER, SEED
from trainexport.artifact.signature import Signature, TensorType, Tree
from trainexport.capture import failures, shapes
from trainexport.capture.canonical import canonicalise
from trainexport.capture.cuda.devices import CpuForCuda
from trainexport.capture.decisions.decider import Decider, Decision, Lessons, Site
from trainexport.capture.decisions.samples import Condition, Range
from trainexport.capture.decisions.terms import Term, Terms
from trainexport.capture.dimensions import Dimensions, Limit, fake_inputs
from trainexport.capture.encode import Constants, Encoder, Port, returned_nodes
from trainexport.capture.expressions import print_conditions
from trainexport.capture.layers import LayerTracker
from trainexport.capture.mends import associative_scan, cond, decompositions, size_arithmetic, upsampling
from trainexport.capture.mends.foreign_operators import ForeignOperators
from trainexport.capture.mends.functions import StandIns, mending_layers
from trainexport.capture.mends.randomness import ExplicitRandomness
from trainexport.capture.mends.squeezes import Squeezes
from trainexport.capture.numbers import questions
from trainexport.capture.numbers.calls import NumberCalls
from trainexport.capture.numbers.files import Files
from trainexport.capture.numbers.python_functions import stand_ins_for
from trainexport.capture.optimizer_steps import standing_in_for_steps
from trainexport.capture.routines import ModelRoutine, Routine
from trainexport.capture.running.traced import TracedObjects
from trainexport.capture.variables.outside import changes_outside
from trainexport.errors import BuildError, layer_in_words
from trainexport.execution.custom_ops import ops
from trainexport.ir import edit, sizes
from trainexport.ir.builder import FULL, Builder, full_arguments
from trainexport.ir.graph import Graph, Size, Value
from trainexport.ops import ASSERT


@dataclass(frozen=True)
class Start:
    """Where a trace starts: the form of each of the routine's groups, and the range of each scalar of the state."""

    forms: tuple[int, ...]
    ranges: Mapping[str, Range]


@dataclass
class PathTrace:
    """One path. If the code raises on it, there is no graph, and ``failure`` says why.

    Attributes:
        graph: Canonical, and not yet guarded or named. Its "pending" outputs are the state after the call, and its
            "metric" outputs are the decisions' booleans, by position.
        error: The failure, explained.
        raises: Whether eager would fail here too. Otherwise it is the trace that failed.
        conditions: What the decisions ask of the state's scalars.
        consulted: The scalars whose ranges were relied on.
        answers: What the code was told of the data, each time that it asked.
        dims: Sizes at which the decisions on sizes hold, if there are any.
        ends: The form of each group after the call.
        scalars: The term of each of the state's scalars after the call.
        floors: The smallest size that was asked for in each dimension, which the trace may have raised.
        pins: For each axis that was to be dynamic and is not, the place in the code that pinned it.
        limits: What it assumed of the other sizes.
    """

    start: Start
    decisions: list[Decision]
    conditions: list[Condition]
    consulted: set[str]
    answers: list[tuple[Site, bool]]
    graph: Graph = field(default_factory=lambda: Graph((), (), ()))
    signature: Signature = field(default_factory=lambda: Signature((), {}))
    failure: str = ""
    error: BuildError | None = None
    raises: bool = False
    dims: dict[str, int] = field(default_factory=dict)
    ends: tuple[int, ...] = ()
    scalars: dict[str, Term] = field(default_factory=dict)
    floors: dict[str, int] = field(default_factory=dict)
    pins: dict[tuple[str, int], str] = field(default_factory=dict)
    limits: list[Limit] = field(default_factory=list)


@dataclass
class Tracer:
    """What all the traces of one build share."""

    constants: Constants
    lessons: Lessons = field(default_factory=Lessons)
    files: Files = field(default_factory=Files)


class _TracedFunction:
    """A routine as a function of the random state, the state's tensors, the batch and its other inputs.

    A call records the ports of its results in ``outputs``, and the structure of the routine's own in ``tree``.
    """

    def __init__(self, routine: Routine, start: Start, inputs: Sequence[Port], decider: Decider) -> None:
        self.routine, self.start, self.inputs, self.decider = routine, start, list(inputs), decider
        self.outputs: list[Port] = []
        self.tree: Tree | None = None
        self.layers = LayerTracker()
        self.objects = TracedObjects(routine, start.forms)
        self.scalars: dict[str, Term] = {}

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        routine, model = self.routine, self.routine.model
        given = {port: tensor.clone() for port, tensor in zip(self.inputs, tensors, strict=True)}
        weights = {key: self._leaf(key, given["state", key]) for key in model.held}
        draws = ExplicitRandomness(ops.random_key(given["state", SEED], given["state", COUNTER]))
        traced = {id(t): torch.empty(t.shape, dtype=t.dtype).copy_(t.detach().cpu()) for t in routine.stand_in_for()}
        traced |= {id(held.tensor): weights[key] for key, held in model.held.items()}
        with routine.restoring() as snapshot, self.decider.deciding(), torch.enable_grad():
            for key, held in model.held.items():
                held.put(weights[key])
            stand_ins = StandIns(traced | self.objects.fill(weights, given))
            optimizers = [optimizer for group in routine.groups for optimizer in group.optimizers]
            with contextlib.ExitStack() as stack:
                stack.enter_context(mending_layers(model.module))
                stack.enter_context(self.layers.watching(model.module))
                stack.enter_context(standing_in_for_steps(optimizers, self.layers))
                stack.enter_context(questions.answering(stand_ins.swap))
                on_functions = [stand_ins, Squeezes(), NumberCalls(), CpuForCuda(model.left_on_the_cpu)]
                stack.enter_context(failures.no_hidden_branch())
                for mode in (self.layers, draws, ForeignOperators(on_functions), *on_functions):
                    stack.enter_context(mode)  # type: ignore[arg-type]
                found, self.tree = routine.run(given, self.layers)
            if routine.groups:
                routine.judge_changes(changes_outside(snapshot, routine.owned(), with_values=False))
            state: dict[str, Any] = {key: held.current() for key, held in model.held.items()}
            state |= self.objects.read(weights, self.decider.terms)
        if routine.groups or self.decider.consulted:
            scalars = {key: each for key, each in state.items() if isinstance(each, Tensor) and each.dim() < 2}
            self.scalars = {key: self.decider.terms.of(each) for key, each in scalars.items()}
        found |= {("pending", key): tensor for key, tensor in state.items()}
        found |= {("metric", str(position)): test for position, test in enumerate(self.decider.tests)}
        results = {port: tensor.detach() for port, tensor in found.items() if isinstance(tensor, Tensor)}
        self.outputs = list(results)
        return list(results.values())

    def _leaf(self, key: str, tensor: Tensor) -> Tensor:
        """Make a traced tensor stand for one of the model's: a parameter if that is one, and with its hooks."""
        held = self.routine.model.held[key]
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


class _Attempt:
    """One path's trace, in a fake mode of its own."""

    def __init__(self, tracer: Tracer, routine: Routine, start: Start) -> None:
        self.tracer, self.routine, self.start = tracer, routine, start
        self.mode, self.example = fakes.new_fake_mode(), shapes.widened(routine.batch.tensors, routine.axes)
        self.batch = fake_inputs(self.example, routine.axes, self.mode)
        kinds = {key: (torch.int64, torch.Size()) for key in (SEED, COUNTER)}
        kinds |= {key: (each.tensor.dtype, each.tensor.shape) for key, each in routine.model.held.items()}
        for group, form in zip(routine.groups, start.forms, strict=True):
            kinds |= {key: group.keys.kinds[key] for key in group.keys_in(form)}  # type: ignore[misc]
        self.inputs: dict[Port, Tensor] = {
            ("state", k): self._like(dtype, shape) for k, (dtype, shape) in kinds.items()
        }
        self.inputs |= {("batch", key): tensor for key, tensor in self.batch.items()}
        self.inputs |= {port: self._like(like.dtype, like.shape) for port, like in routine.other_inputs().items()}
        self.sizes: dict[sympy.Symbol, tuple[int, int | None, int]] = {}
        for (key, position), axis in routine.axes.items():
            example = (self.example[key].shape[position] - axis.offset) // axis.scale
            for symbol in self._size(key, position).free_symbols:
                self.sizes[symbol] = axis.low, axis.high, example
        self._pinned: dict[sympy.Symbol, str] = {}  # the place at which each turned into a fixed number
        self._symbols = {at: self._size(*at).free_symbols for at in routine.axes}
        fakes.watch_pins(self.mode, self._note_pin)
        self._assumed: dict[sympy.Basic, str] = {}  # the place at which each condition was first assumed
        fakes.watch_assumptions(self.mode, self._note_assumption)

    def _note_assumption(self, condition: sympy.Basic) -> None:
        if condition not in self._assumed and hasattr(self, "call"):
            self._assumed[condition] = self.call.layers.place()

    def _note_pin(self, symbol: sympy.Symbol) -> None:
        self._pinned.setdefault(symbol, self.call.layers.place())

    def _pins(self) -> dict[tuple[str, int], str]:
        """Where each axis that is no longer dynamic was pinned. It may have been tied to another one before that."""
        first = next(iter(self._pinned.values()), layer_in_words(""))
        fixed = [at for at in self.routine.axes if not self._size(*at).free_symbols]
        return {
            at: next((self._pinned[each] for each in self._symbols[at] if each in self._pinned), first) for at in fixed
        }

    def _like(self, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        return fakes.empty(self.mode, shape, dtype)

    def _size(self, key: str, position: int) -> sympy.Expr:
        size: Any = self.batch[key].shape[position]
        return fakes.expression_of(size) if isinstance(size, torch.SymInt) else sympy.Integer(size)

    def _export(self, script: Sequence[bool]) -> torch.fx.GraphModule:
        variables = [key if role == "state" and key in self.start.ranges else None for role, key in self.inputs]
        at_build = {key: held.tensor.detach() for key, held in self.routine.model.held.items()}
        at_build |= {key: tensor for group in self.routine.groups for key, tensor in group.initial.items()}
        is_first_call = self.routine.groups and not any(self.start.forms)
        initial = [at_build.get(key) if role == "state" and is_first_call else None for role, key in self.inputs]
        decider = Decider(script, Terms(variables, initial), self.start.ranges, self.sizes, self.tracer.lessons)
        self.call = _TracedFunction(self.routine, self.start, list(self.inputs), decider)
        with (
            tracing.quiet(),
            size_arithmetic.as_in_python(),
            upsampling.kept_whole(),
            cond.as_branch(),
            associative_scan.in_plain_operators(),
            self.tracer.files.with_stand_ins(stand_ins_for),
            warnings.catch_warnings(action="ignore") if self.routine.groups or script else contextlib.nullcontext(),
        ):
            return tracing.export_functional(self.call, list(self.inputs.values()), self.mode, decompositions.table())

    def _module(self, script: Sequence[bool]) -> torch.fx.GraphModule:
        if isinstance(self.routine, ModelRoutine) and self.routine.tangents:  # a trace without them gives their shapes
            results = returned_nodes(self._export(script))
            for key in self.routine.tangents:
                output = results[self.call.outputs.index(("output", key))].meta["val"]
                self.inputs["tangent", key] = self._like(output.dtype, output.shape)
            script = [decision.outcome for decision in self.call.decider.decisions]
        return self._export(script)

    def _path(self) -> PathTrace:
        decider = self.call.decider
        return PathTrace(self.start, decider.decisions, decider.conditions, decider.consulted, decider.answers)

    def _explained(self, error: Exception) -> BuildError:
        layers = self.call.layers
        layer, line = layers.last_place if autograd.is_from_backward(error) else (layers.forward_layer, None)
        explained = failures.explain_trace(error, layer, self.routine.title, line)
        is_recurrent = any(isinstance(each, torch.nn.RNNBase) for each in self.routine.model.module.modules())
        if is_recurrent and failures.needs_value(error):
            return BuildError(f"{explained} {failures.PACKED_SEQUENCES}")
        return explained

    def trace(self, script: Sequence[bool]) -> PathTrace:
        try:
            module = self._module(script)
        except Exception as error:
            path, refusal = self._path(), self.call.decider.refusal
            error = refusal.with_traceback(error.__traceback__) if refusal else error
            path.error = self._explained(error)
            path.error.__cause__ = error
            path.failure, path.raises = failures.as_guard(error), failures.eager_would_raise(error)
            return path
        path = self._path()
        try:
            self._encode(module, path)
        except BuildError as error:
            path.error, path.failure = error, str(error)
        return path

    def _encode(self, module: torch.fx.GraphModule, path: PathTrace) -> None:
        routine, mode, call = self.routine, self.mode, self.call
        path.pins = self._pins()
        shapes.require_dynamic(routine.axes, path.pins, self.example)
        dimensions = Dimensions(self.batch, self.example, routine.axes, mode)
        encoder = Encoder(dimensions.symbols, self.tracer.constants)
        graph = dimensions.in_inputs(encoder.encode(module, call.inputs, call.outputs))
        for condition in print_conditions(fakes.data_assumptions(mode), encoder.symbols):
            graph = _asserting(graph, condition)
        constraints = (*dimensions.constraints, *print_conditions(fakes.size_assumptions(mode), dimensions.symbols))
        path.graph, path.ends, path.scalars = canonicalise(graph), call.objects.ends, call.scalars
        tensors = {p.key: TensorType(p.value.dtype, p.value.dims) for p in graph.inputs if p.role == "batch"}
        parameters, target = routine.batch.parameters, routine.batch.target
        path.signature = Signature(parameters, tensors, dimensions.dims, constraints, target=target, outputs=call.tree)
        path.limits = [Limit(fakes.as_known_now(mode, c), dimensions.symbols, at) for c, at in self._assumed.items()]
        path.floors = {name: routine.axes[at].smallest for at, name in dimensions.names.items()}
        if chosen := call.decider.sizes_where():
            chosen = {symbol: example for symbol, (_, _, example) in self.sizes.items()} | chosen
            path.dims = {name: int(self._size(*at).subs(chosen)) for at, name in dimensions.names.items()}


def trace_path(tracer: Tracer, routine: Routine, start: Start, script: Sequence[bool]) -> PathTrace:
    """The path whose first decisions go as the ``script`` says."""
    with process.collector_paused():
        return _Attempt(tracer, routine, start).trace(script)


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
