"""Replacing a node by the nodes of a Python function that computes the same, by tracing that function."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace

from trainexport._torch import fakes, tracing
from trainexport.artifact.signature import Signature, example_dims
from trainexport.backends.onnx import complex_parts, size_samples
from trainexport.backends.onnx.decompositions import Decomposition, Finder, of_complex
from trainexport.backends.onnx.kernels import Untranslatable
from trainexport.capture.canonical import canonicalise
from trainexport.capture.encode import Constants, Encoder, Port
from trainexport.capture.expressions import print_size
from trainexport.execution import interpreter, operators
from trainexport.ir import edit, sizes
from trainexport.ir.builder import Builder
from trainexport.ir.calls import default_of
from trainexport.ir.graph import Graph, Node, Ref, Size, Value, shape_argument
from trainexport.ops import ASSERT

_DATA_DEPENDENT_EXAMPLE = 7
_log = logging.getLogger("trainexport.onnx")


def in_schema_order(op: str, arguments: Mapping[str, object]) -> list[object]:
    """All of an operator's arguments, with defaults for those that are not given."""
    row = operators.resolve(op).row
    defaults = {name: interpreter.evaluate(default_of(parameter), {}) for name, parameter in row.parameters.items()}
    return [*(defaults | row.under_own_names(arguments)).values()]


def operand_names(node: Node) -> list[str]:
    return list(dict.fromkeys(atom.name for atom in node.atoms() if isinstance(atom, Ref)))


@dataclass(frozen=True)
class LoneNode:
    """A node with all that a trace of it depends on. Those that differ only in the names of values are equal."""

    node: Node = field(compare=False)
    operands: list[Value] = field(compare=False)
    examples: dict[str, int] = field(compare=False)  # a length for each dimension that it names
    facts: list[str] = field(compare=False)  # the signature's constraints on those dimensions
    signature: Signature = field(compare=False)
    text: str  # all that as text, in which 1, 1.0 and True differ

    def inputs(self) -> list[Value]:
        """What a trace takes: the operands, and for each dimension a vector of that length."""
        return [*self.operands, *(Value(f"_{name}_carrier", "float32", (name,)) for name in self.examples)]

    def scope(self, inputs: Sequence[torch.Tensor]) -> dict[str, object]:
        """The operands and dimensions by name, from a tensor for each of ``inputs()``."""
        count = len(self.operands)
        found: dict[str, object] = {value.name: inputs[n] for n, value in enumerate(self.operands)}
        return found | {name: inputs[count + n].shape[0] for n, name in enumerate(self.examples)}


class Expander:
    """A maker of decompositions for the nodes of one graph, and for the nodes of those in turn."""

    def __init__(self, graph: Graph, signature: Signature) -> None:
        self._build = Builder(graph)
        self._signature, self._examples = signature, example_dims(signature)
        self._ranges = repr(([(name, dim.min, dim.max) for name, dim in signature.dims.items()], signature.constraints))
        self._facts = [fact for fact in signature.constraints if _is_one_comparison(fact)]

    def isolate(self, node: Node) -> LoneNode:
        values = self._build.values
        plain = {name: f"_{number}" for number, name in enumerate(operand_names(node))}
        operands = [replace(values[name], name=new) for name, new in plain.items()]
        expressions = [size for value in operands for size in value.dims if isinstance(size, str)]
        expressions += [atom.expression for atom in node.atoms() if isinstance(atom, Size)]
        dims = sorted({name for expression in expressions for name in sizes.names(expression)})
        if any(name in values and "float" in values[name].dtype for name in dims):
            raise Untranslatable  # a trace takes each number as the length of a tensor
        unused = (size for size in itertools.count(_DATA_DEPENDENT_EXAMPLE, 4) if size not in self._examples.values())
        examples = {name: self._examples.get(name) or next(unused) for name in dims}
        facts = [fact for fact in self._facts if sizes.names(fact) <= examples.keys()]
        node = edit.redirect(node, plain)
        wanted = [result is not None for result in node.results]
        text = repr((node.op, node.args, wanted, operands, examples, self._ranges if dims else ""))
        return LoneNode(node, operands, examples, facts, self._signature, text)

    def expand(self, node: Node, find: Finder) -> tuple[list[Node], list[str]]:
        """The nodes of ``find(node.op)``, and the names of the values that equal the node's own results."""
        if find is of_complex and complex_parts.is_linear(node):
            return complex_parts.by_parts(self._build, node)
        graph = _traced(find, self.isolate(node))
        if graph is None or (find is not of_complex and any(each.op == node.op for each in graph.nodes)):
            raise Untranslatable
        new = {port.value.name: name for port, name in zip(graph.inputs, operand_names(node), strict=False)}
        new |= {name: self._build.namer(name) for defined in edit.definitions(graph) for name in defined}
        graph = edit.rename(graph, new)
        self._build.values.update((value.name, value) for each in graph.nodes for value in each.values())
        nodes = [replace(each, phase=node.phase, layer=node.layer) for each in graph.nodes]
        return nodes, [port.value for port in graph.outputs]


def _is_one_comparison(fact: str) -> bool:
    return sum(map(fact.count, ("==", "<", ">"))) == 1 and "!=" not in fact


@functools.lru_cache(maxsize=1024)
def _traced(find: Finder, lone: LoneNode) -> Graph | None:
    """None if there is no decomposition that holds at all sizes. Then the next way of translating is tried."""
    if (function := find(lone.node.op)) is None:
        return None
    try:
        with tracing.quiet():
            return _trace(function, lone)
    except Exception:
        _log.debug("A decomposition of %s could not be traced.", lone.node.op, exc_info=True)
        return None


def _trace(function: Decomposition, lone: LoneNode) -> Graph | None:
    mode, constants = fakes.new_fake_mode(), Constants()
    lengths = {name: fakes.new_size(mode, name, example, 2, None) for name, example in lone.examples.items()}
    for fact in lone.facts:
        fakes.assume(interpreter.evaluate(Size(fact), lengths))
    given = fakes.size_assumptions(mode)
    symbols = {fakes.expression_of(length): name for name, length in lengths.items()}
    with mode:
        operands = [
            torch.empty(interpreter.evaluate(shape_argument(value.dims), lengths), dtype=getattr(torch, value.dtype))
            for value in lone.inputs()
        ]

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        node, scope = lone.node, lone.scope(tensors)
        arguments = {name: interpreter.evaluate(argument, scope) for name, argument in node.args.items()}
        found = function(*in_schema_order(node.op, arguments))
        listed = [found] if isinstance(found, torch.Tensor) else found
        return [tensor for tensor, result in zip(listed, node.results, strict=True) if result is not None]

    module = tracing.trace_functional(run, operands, mode)
    if set(map(fakes.expression_of, lengths.values())) != symbols.keys():
        _log.debug("The decomposition of %s fixes a size.", lone.node.op)
        return None
    # A branch on a size would make the nodes wrong at other sizes. Layout shortcuts only rule out equalities.
    assumed = [each for each in fakes.size_assumptions(mode) if each not in given]
    doubts = [print_size(each, symbols) for each in assumed if type(each).__name__ != "Unequality"]
    axes = {size for value in (*lone.operands, *lone.node.values()) for size in value.dims if isinstance(size, str)}
    axes = {axis for axis in axes if sizes.names(axis) <= lengths.keys()}
    if doubts and not size_samples.always_hold(doubts, lone.signature, lone.examples, axes):
        _log.debug("The decomposition of %s assumes %s.", lone.node.op, doubts)
        return None
    inputs: list[Port] = [("batch", f"operand{number}") for number in range(len(operands))]
    outputs: list[Port] = [("output", str(number)) for number in range(len(lone.node.values()))]
    graph = Encoder(symbols, constants).encode(module, inputs, outputs)
    graph = canonicalise(replace(graph, nodes=tuple(node for node in graph.nodes if node.op != ASSERT)))
    is_plain = all(node.op.startswith(("aten.", "trainexport_onnx.")) for node in graph.nodes)
    return graph if is_plain and not constants.tensors else None
