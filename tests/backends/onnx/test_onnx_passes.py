"""The passes of the ONNX pipeline, and the ways in which the translator takes a node."""

import logging
import logging.handlers

import onnx
import pytest
import torch
from msgspec.structs import replace
from tiny_graphs import call, graph, operators, rewritten, tensor

from cases.operators import NO_SIGNATURE
from trainexport import BuildError
from trainexport.backends.onnx import decompositions, stock
from trainexport.backends.onnx.expansion import Expander
from trainexport.backends.onnx.kernels import Untranslatable
from trainexport.backends.onnx.model import translate
from trainexport.backends.onnx.passes import tiled_pooling
from trainexport.backends.onnx.passes.packed_updates import pack_updates
from trainexport.backends.onnx.passes.statistics import widen_statistics
from trainexport.ir.graph import Output


@pytest.mark.parametrize(("dtype", "statistics"), [("bfloat16", "float32"), ("float64", "float64")])
def test_statistics_are_at_least_float32(dtype, statistics):
    x, y, scale = tensor("x", 2, 3, dtype=dtype), tensor("y", 2, 3, dtype=dtype), tensor("scale", 2, 1, dtype=dtype)
    norm = call("native_layer_norm", y, None, scale, input=x, normalized_shape=(3,), weight=None, bias=None, eps=1e-5)
    (after,) = widen_statistics(graph([x], [norm], [y])).nodes
    assert after.results == (y, None, replace(scale, dtype=statistics))


@pytest.mark.parametrize(
    ("stride", "returns_indices", "tiled"), [(2, False, True), (1, False, False), (2, True, False)]
)
def test_only_a_tiled_pooling_whose_indices_stay_inside_loses_them(stride, returns_indices, tiled):
    side = 2 // stride + 1
    x, x_grad = tensor("x", 1, 1, 4, 4), tensor("x_grad", 1, 1, 4, 4)
    top, at = tensor("top", 1, 1, side, side), tensor("at", 1, 1, side, side, dtype="int64")
    window = {"kernel_size": (2, 2), "stride": (stride, stride), "padding": (0, 0), "dilation": (1, 1)}
    nodes = [
        call("max_pool2d_with_indices", top, at, self=x, **window),
        call(
            "max_pool2d_with_indices_backward", x_grad, grad_output=top, self=x, **window, ceil_mode=False, indices=at
        ),
    ]
    before = graph([x], nodes, [x_grad, at] if returns_indices else [x_grad])
    expected = [tiled_pooling.POOL, tiled_pooling.UNPOOL] if tiled else [node.op for node in nodes]
    assert [node.op for node in tiled_pooling.without_indices(before).nodes] == expected


def test_updates_are_packed_if_they_are_small_and_alike():
    when, step, rate = tensor("when", dtype="bool"), tensor("step", dtype="int64"), tensor("rate", dtype="float64")
    state, nodes, outputs = [], [], []
    for name, length, decay in [("a", 2, 0.0), ("b", 3, 0.0), ("decayed", 4, 0.1), ("large", 5000, 0.0)]:
        old, new, kept = (tensor(name + suffix, length) for suffix in ("", "_new", "_kept"))
        options = {"dampening": 0.0, "weight_decay": decay, "nesterov": False, "maximize": False}
        operands = {"param": old, "grad": old, "momentum_buffer": None, "step": step, "lr": rate, "momentum": rate}
        nodes.append(call("trainexport.sgd", new, phase="update", **operands, **options))
        nodes.append(call("trainexport.commit", kept, phase="update", when=when, new=new, old=old))
        state.append(old)
        outputs.append(Output("state", name, kept.name))
    before = replace(graph([when, step, rate], nodes, [], state), outputs=tuple(outputs))
    scalars = torch.tensor(True), torch.tensor(1), torch.tensor(0.5, dtype=torch.float64)
    after = rewritten(pack_updates, before, *(torch.randn(value.dims) for value in state), *scalars)
    assert sorted(node.result.dims for node in after.nodes if node.op == "trainexport.sgd") == [(4,), (5,), (5000,)]
    assert operators(after)[-4:] == ["commit"] * 4


x, y, z = (tensor(name, "n") for name in "xyz")


def test_nodes_that_differ_only_in_names_share_a_trace():
    nodes = [call("add.Tensor", y, self=x, other=1), call("add.Tensor", z, self=y, other=1)]
    isolate = Expander(graph([x], nodes, [z]), NO_SIGNATURE).isolate
    assert len({isolate(node) for node in nodes}) == 1
    assert len({isolate(call("add.Tensor", y, self=x, other=other)) for other in (1, 1.0, True)}) == 3


def test_a_decomposition_gets_the_defaults_and_its_nodes_get_free_names():
    taken = tensor("mul", "n")
    node = call("add.Tensor", y, self=taken, other=taken, layer="fc")
    expander = Expander(graph([taken], [node], [y]), NO_SIGNATURE)
    nodes, names = expander.expand(node, lambda op: lambda first, second, alpha: first * (alpha + 1))
    assert (nodes, names) == ([call("mul.Tensor", tensor("mul_1", "n"), self=taken, other=2, layer="fc")], ["mul_1"])


def test_a_decomposition_that_branches_on_a_size_is_not_used():
    node = call("neg", y, self=x)
    with pytest.raises(Untranslatable):
        Expander(graph([x], [node], [y]), NO_SIGNATURE).expand(node, lambda op: lambda x: x * (2 if len(x) > 4 else 3))


def test_the_cause_of_a_failed_decomposition_is_logged(monkeypatch):
    def broken(x):
        raise ZeroDivisionError

    def refuse(*arguments):
        raise Untranslatable

    monkeypatch.setattr(decompositions, "own", lambda op: broken)
    monkeypatch.setattr(stock, "through_exporter", refuse)
    log, handler = logging.getLogger("trainexport.onnx"), logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(log, "handlers", [handler])
    log.setLevel(logging.DEBUG)
    try:
        with pytest.raises(BuildError, match=r"no ONNX translation: aten\.lgamma in the layer 'fc'"):
            translate("step", graph([x], [call("lgamma", y, self=x, layer="fc")], [y]), NO_SIGNATURE)
    finally:
        log.setLevel(logging.NOTSET)
    assert handler.buffer[0].exc_info[0] is ZeroDivisionError


def test_an_output_with_an_inputs_key_gets_a_name_of_its_own():
    data, listing = translate("step", graph([x], [], [x]), NO_SIGNATURE)
    assert (listing.inputs, listing.outputs) == ({"x": ("batch", "x")}, {"x_": ("output", "x")})
    assert [node.op_type for node in onnx.load_from_string(data).graph.node] == ["Identity"]
