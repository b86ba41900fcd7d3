"""One node through ``torch.onnx.export``: for the rare operators that no rule or decomposition covers."""

import contextlib
import functools
import io
import warnings
from collections.abc import Mapping
from typing import Any

import onnx
import torch
from onnxscript import ir

from trainexport._torch import tracing
from trainexport.backends.onnx.emitter import OPSET, Emitter, Untranslatable, held_as
from trainexport.backends.onnx.expansion import anonymous
from trainexport.execution import interpreter
from trainexport.ir import sizes
from trainexport.ir.graph import Node, Value


class _OneNode(torch.nn.Module):
    def __init__(self, key: Any) -> None:
        super().__init__()
        self.key = key

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        op, args, inputs, dims, wanted, _ = self.key
        scope: dict[str, Any] = {value.name: tensor for value, tensor in zip(inputs, tensors, strict=False)}
        scope |= {name: carrier.shape[0] for (name, _), carrier in zip(dims, tensors[len(inputs) :], strict=True)}
        results = tuple(Value(f"_result{n}", "float32", ()) if flag else None for n, flag in enumerate(wanted))
        interpreter.run_node(Node(op, dict(args), results, "forward"), scope, torch.device("cpu"))
        return [scope[value.name] for value in results if value]


@functools.lru_cache(maxsize=256)
def _exported(key: Any) -> Any:
    """Not optimised: onnxscript's optimizer takes the addition of a small constant for the addition of zero."""
    inputs = [*key[2], *(Value(name, "float32", (name,)) for name, _ in key[3])]
    with (
        contextlib.suppress(Exception),
        tracing.quiet(),
        warnings.catch_warnings(),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        warnings.simplefilter("ignore")
        shapes = [[sizes.evaluate(size, dict(key[3])) for size in value.dims] for value in inputs]
        tensors = [torch.zeros(s, dtype=getattr(torch, held_as(v.dtype))) for s, v in zip(shapes, inputs, strict=True)]
        dynamic = [
            {n: torch.export.Dim.DYNAMIC for n, size in enumerate(v.dims) if isinstance(size, str)} for v in inputs
        ]
        program = torch.export.export(_OneNode(key), (tensors,), dynamic_shapes=(dynamic,), strict=False)
        found: Any = torch.onnx.export(program, dynamo=True, opset_version=OPSET, optimize=False, verbose=False)
        onnx.checker.check_model(ir.to_proto(found.model), full_check=True)
        graph = found.model.graph
        plain = all(
            not node.domain and not any(a.type.name.startswith("GRAPH") for a in node.attributes.values())
            for node in graph
        )
        return graph if plain and len(graph.inputs) == len(inputs) else None
    return None


def through_exporter(e: Emitter, node: Node, values: Mapping[str, Value], examples: Mapping[str, Any]) -> list[Any]:
    key, operands = anonymous(node, values, examples)
    if (graph := _exported(key)) is None:
        raise Untranslatable
    given = [*(e.tensors[name].value for name in operands), *(e.full([name], 0, "float32") for name, _ in key[3])]
    found = dict(zip(graph.inputs, given, strict=True))
    found |= {value: e.Constant(value=value.const_value) for value in graph.initializers.values()}
    for each in graph:
        made = e.node(each.op_type, *map(found.get, each.inputs), outputs=len(each.outputs), **each.attributes)
        found |= dict(zip(each.outputs, made, strict=True))
    results = iter(graph.outputs)
    return [value and found[next(results)] for value in node.results]
