"""Replacing a node by the nodes of a Python function that computes the same, by tracing that function."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace

from trainexport._torch import tracing
from trainexport.backends.onnx.emitter import Untranslatable
from trainexport.capture.canonical import canonicalise
from trainexport.capture.encode import Constants, Encoder, Port
from trainexport.execution import interpreter, operators
from trainexport.ir import edit, sizes
from trainexport.ir.graph import Argument, Graph, Node, Ref, Size, Value
from trainexport.ops import ASSERT

Dims = tuple[tuple[str, int | float], ...]


def in_schema_order(node: Node, resolve: Callable[[Argument], Any]) -> list[Any]:
    declared = operators.resolve(node.op).arguments.items()
    return [resolve(node.args[name]) if name in node.args else each.default_value for name, each in declared]


def anonymous(node: Node, values: Mapping[str, Value], examples: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """All that a trace of the node depends on, as a key for a cache, and the names of its operands."""
    operands = list(dict.fromkeys(atom.name for atom in node.atoms() if isinstance(atom, Ref)))
    plain = {name: f"_{number}" for number, name in enumerate(operands)}
    inputs = tuple(replace(values[name], name=plain[name]) for name in operands)
    texts = [size for value in inputs for size in value.dims] + [
        a.expression for a in node.atoms() if isinstance(a, Size)
    ]
    names = sorted({name for each in texts if isinstance(each, str) for name in sizes.names(each)})
    args = tuple(edit.redirect(node, plain).args.items())
    wanted = tuple(result is not None for result in node.results)
    # 1, 1.0 and True are equal keys and different arguments, so the text is part of the key.
    return (node.op, args, inputs, tuple((name, examples[name]) for name in names), wanted, repr(args)), operands


@functools.lru_cache(maxsize=1024)
def _traced(find: Callable[[str], Any], key: Any, facts: tuple[str, ...]) -> Graph | None:
    op, args, inputs, dims, wanted, _ = key
    if (function := find(op)) is None or not all(isinstance(example, int) for _, example in dims):
        return None
    mode, constants = tracing.new_fake_mode(), Constants()
    lengths = {name: tracing.new_size(mode, name, example, 2, None) for name, example in dims}
    for fact in facts:
        torch._check(interpreter.evaluate(Size(fact), lengths))
    given = tracing.size_assumptions(mode)
    symbols = {tracing.expression_of(length): name for name, length in lengths.items()}
    with mode:
        shapes = [[interpreter.evaluate(Size(n) if isinstance(n, str) else n, lengths) for n in v.dims] for v in inputs]
        fakes = [torch.empty(shape, dtype=getattr(torch, v.dtype)) for shape, v in zip(shapes, inputs, strict=True)]
        fakes += [torch.empty(length) for length in lengths.values()]
    ports: list[Port] = [("batch", f"operand{number}") for number in range(len(fakes))]
    results: list[Port] = [("output", str(number)) for number, flag in enumerate(wanted) if flag]

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        scope = {value.name: tensor for value, tensor in zip(inputs, tensors, strict=False)}
        scope |= {name: carrier.shape[0] for name, carrier in zip(lengths, tensors[len(inputs) :], strict=True)}
        found = function(
            *in_schema_order(Node(op, dict(args), (), "forward"), lambda a: interpreter.evaluate(a, scope))
        )
        return [
            each
            for each, flag in zip([found] if isinstance(found, torch.Tensor) else found, wanted, strict=True)
            if flag
        ]

    with contextlib.suppress(Exception), tracing.quiet():  # the next way of translating the node is tried
        module = tracing.trace_functional(run, fakes, mode)
        kept = set(map(tracing.expression_of, lengths.values())) == symbols.keys()
        assumed = [each for each in tracing.size_assumptions(mode) if each not in given]
        # A branch on a size would make the nodes wrong at other sizes. Layout shortcuts only rule out equalities.
        if kept and all(type(each).__name__ == "Unequality" for each in assumed):
            graph = Encoder(symbols, constants).encode(module, ports, results)
            graph = canonicalise(replace(graph, nodes=tuple(node for node in graph.nodes if node.op != ASSERT)))
            usable = all(node.op.startswith("aten.") for node in graph.nodes)
            return graph if usable and not constants.tensors else None
    return None


def _is_one_comparison(fact: str) -> bool:
    return sum(map(fact.count, ("==", "<", ">"))) == 1 and "!=" not in fact


def expand(
    node: Node,
    find: Callable[[str], Any],
    values: Mapping[str, Value],
    examples: Mapping[str, Any],
    facts: Sequence[str],
    namer: edit.Namer,
) -> tuple[list[Node], list[str]]:
    """The nodes of ``find(node.op)``, and the names of the values that equal the node's own results.

    ``facts`` are the signature's constraints on the dimensions.
    """
    key, operands = anonymous(node, values, examples)
    known = tuple(fact for fact in facts if sizes.names(fact) <= dict(key[3]).keys() and _is_one_comparison(fact))
    if (graph := _traced(find, key, known)) is None:
        raise Untranslatable
    new = {port.value.name: name for port, name in zip(graph.inputs, operands, strict=False)}
    new |= {value.name: namer(value.name) for each in graph.nodes for value in each.values()}
    graph = edit.rename(graph, new)
    return [replace(each, phase=node.phase, layer=node.layer) for each in graph.nodes], [p.value for p in graph.outputs]
