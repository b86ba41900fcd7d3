"""``graphs/NAME.py``: an entry point as code that runs with torch and safetensors alone. The loader never reads it."""

import inspect
from collections.abc import Callable, Iterator
from types import CodeType

from trainexport.artifact.manifest import WEIGHTS, Manifest
from trainexport.execution import operators
from trainexport.ir import edit, printing
from trainexport.ir.graph import Graph, Node
from trainexport.ops.definitions import DEFINITIONS
from trainexport.passes.dense_operands import dense_operands

_HEAD = '''"""The `{entry}` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = {entry}(state, ...)
    state.update(changed)

`outputs` is keyed by role and then by name, as in outputs["loss"]["loss"]. A fault other than 0 means that an
index was out of range, and that no state has changed. Nothing here checks dtypes or shapes.
"""

from __future__ import annotations

from math import ceil, floor, log2, pow, sqrt
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch import Tensor

aten = torch.ops.aten
'''
_INITIAL_STATE = f"""def initial_state(device="cpu"):
    stored = load_file(Path(__file__).parent.parent / "{WEIGHTS}")
    zeros = {{key: torch.zeros(shape, dtype=dtype) for key, (dtype, shape) in ZEROS.items()}}
    return {{key: tensor.to(device, copy=True) for key, tensor in (stored | zeros).items()}}
"""


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _names_in(inner)


def _with_helpers(function: Callable[..., object], found: dict[str, str]) -> None:
    for name in _names_in(function.__code__):
        if inspect.isfunction(helper := function.__globals__.get(name)) and name not in found:
            _with_helpers(helper, found)
    found[function.__name__] = inspect.getsource(function)


def _definitions(graph: Graph) -> list[str]:
    used = [DEFINITIONS[op] for op in sorted({node.op for node in graph.nodes} & DEFINITIONS.keys())]
    sources: dict[str, str] = {}
    for function in used:
        _with_helpers(function, sources)
    names = ", ".join(f"{function.__name__}={function.__name__}" for function in used)
    return [*sources.values(), f"trainexport = SimpleNamespace({names})\n"]


class _CodePrinter(printing.Printer):
    """A printer of calls that torch accepts as they stand."""

    def split(self, node: Node, arguments: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        operator = operators.resolve(node.op)
        if node.op in DEFINITIONS:
            return [], arguments
        return operator.split(arguments | ({"device": "device"} if operator.row.factory else {}))

    def returns_sequence(self, node: Node) -> bool:
        return operators.resolve(node.op).returns_sequence(node)


def fx_code(entry: str, graph: Graph, manifest: Manifest) -> str:
    graph = dense_operands(graph)
    if "trainexport" in (names := edit.names_in(graph)):
        graph = edit.rename(graph, {"trainexport": edit.Namer(names)("trainexport")})
    zeros = [f"    {key!r}: (torch.{s.dtype}, {s.shape}),\n" for key, s in manifest.state.items() if not s.stored]
    main = "@torch.no_grad()\n" + _CodePrinter().function(entry, graph, 'device="cpu",')
    parts = [_HEAD.format(entry=entry), main, _INITIAL_STATE, f"ZEROS = {{\n{''.join(zeros)}}}\n"]
    return "\n\n".join([*parts, *_definitions(graph)])
