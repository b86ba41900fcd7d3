"""One node through ``torch.onnx.export``: for the rare operators that no rule or decomposition covers."""

import contextlib
import functools
import io
import logging
import warnings

import onnx
import torch
from onnxscript import ir

from trainexport._torch import tracing
from trainexport.backends.onnx.emitter import OPSET, Emitter
from trainexport.backends.onnx.expansion import Expander, LoneNode, operand_names
from trainexport.backends.onnx.kernels import Untranslatable, held_as
from trainexport.execution import interpreter
from trainexport.ir import sizes
from trainexport.ir.graph import Node

# The exporter gives made-up values for the results of these that only a backward pass reads.
_FAKED_RESULTS = ("nll_loss", "attention", "_native_batch_norm", "native_group_norm", "native_layer_norm")
# It is wrong for these on NaN, infinities or large numbers.
_WRONG_AT_EDGES = (
    "addbmm", "diagonal", "logcumsumexp", "trace", "max_pool", "adaptive_max_pool", "scatter_reduce",
    "special_erfcx", "special_log_ndtr",
)  # fmt: skip
_log = logging.getLogger("trainexport.onnx")


class _OneNode(torch.nn.Module):
    def __init__(self, lone: LoneNode) -> None:
        super().__init__()
        self.lone = lone

    def forward(self, tensors: list[torch.Tensor]) -> list[object]:
        scope = self.lone.scope(tensors)
        interpreter.run_node(self.lone.node, scope, torch.device("cpu"))
        return [scope[value.name] for value in self.lone.node.values()]


def _export(lone: LoneNode) -> ir.Graph:
    """Not optimised: onnxscript's optimizer takes the addition of a small constant for the addition of zero."""
    tensors, dynamic = [], []
    for value in lone.inputs():
        shape = [sizes.evaluate(size, lone.examples) for size in value.dims]
        tensors.append(torch.zeros(shape, dtype=getattr(torch, held_as(value.dtype))))
        dynamic.append({n: torch.export.Dim.DYNAMIC for n, size in enumerate(value.dims) if isinstance(size, str)})
    program = torch.export.export(_OneNode(lone), (tensors,), dynamic_shapes=(dynamic,), strict=False)
    found = torch.onnx.export(program, dynamo=True, opset_version=OPSET, optimize=False, verbose=False)
    assert found is not None
    onnx.checker.check_model(ir.to_proto(found.model), full_check=True)
    return found.model.graph


def _is_plain(node: ir.Node) -> bool:
    """Whether it is a standard operator without subgraphs."""
    return not node.domain and not any(each.type.name.startswith("GRAPH") for each in node.attributes.values())


@functools.lru_cache(maxsize=256)
def _exported(lone: LoneNode) -> ir.Graph | None:
    try:
        with tracing.quiet(), warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            graph = _export(lone)
    except Exception:
        _log.debug("torch's exporter failed on %s.", lone.node.op, exc_info=True)
        return None
    return graph if all(map(_is_plain, graph)) and len(graph.inputs) == len(lone.inputs()) else None


def through_exporter(e: Emitter, node: Node, expander: Expander) -> list[ir.Value]:
    """Write the nodes that the exporter makes of a node. There is one output for each of ``node.values()``."""
    if node.op.split(".")[1].startswith(_FAKED_RESULTS + _WRONG_AT_EDGES):
        raise Untranslatable
    lone = expander.isolate(node)
    if (graph := _exported(lone)) is None:
        raise Untranslatable
    given = [e.tensor(name).value for name in operand_names(node)]
    given += [e.full([name], 0, "float32") for name in lone.examples]
    found = dict(zip(graph.inputs, given, strict=True))
    found |= {value: e.Constant(value=value.const_value) for value in graph.initializers.values()}
    for each in graph:
        inputs = [None if value is None else found[value] for value in each.inputs]
        made = e.several(each.op_type, len(each.outputs), *inputs, fresh=False, **each.attributes)
        found |= dict(zip(each.outputs, made, strict=True))
    return [found[value] for value in graph.outputs]
