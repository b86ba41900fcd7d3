"""Every allowed operator on ONNX beside ATen, on NaN, infinities, ties and huge integers. Also long sums and sizes."""

import math

import numpy as np
import onnxruntime
import pytest
import torch

from cases.operators import KINDS, NO_SIGNATURE, graph_of, samples
from trainexport import BuildError
from trainexport.backends.onnx import stock
from trainexport.backends.onnx.emitter import Untranslatable
from trainexport.backends.onnx.model import translate
from trainexport.ir import sizes
from trainexport.ir.graph import Graph, Input, Node, Output, Ref, Size, Special, Value
from trainexport.ops import table

# These have no translation, for all or some of their samples. Every other operator must match on every sample.
REFUSED = """
    _dirichlet_grad _linalg_eigh _linalg_svd _standard_gamma_grad bincount frexp igamma igammac index_reduce linalg_eig
    linalg_householder_product linalg_matrix_exp linalg_pinv linalg_qr lu_unpack nextafter scatter_reduce special_zeta
    view
""".split()
# These go through torch's exporter, which takes a second for each sample.
EXPORTED = "_unique2 bincount repeat_interleave round tril_indices triu_indices".split()
NO_ONE_ANSWER = {
    "convolution_backward": ("extreme", "nan"),  # ATen's oneDNN and plain kernels differ on these times padding
    **dict.fromkeys(("_fft_c2c", "_fft_r2c"), ("extreme",)),  # the algorithm decides between inf and NaN
    "_fft_c2r": ("extreme", "nan"),  # and whether it reads the imaginary parts that must be zero
    "fake_quantize_per_channel_affine_cachemask": ("extreme",),  # ATen converts an infinity to an integer
    "mode": ("nan",),  # ATen sorts with a comparison that NaN breaks
    "polygamma": ("ties", "extreme", "nan"),  # at a pole, ATen's result is what rounding leaves of sin(pi * x)
}
# ATen's running mean turns an infinity into NaN or not, by its place in the row.
RUNNING_MEANS = ("var_mean", "std_mean", "native_group_norm", "native_layer_norm")


def runner(graph):
    data, listing = translate("step", graph, NO_SIGNATURE)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(data, options)

    def run(*tensors):
        reals = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]
        feed = {name: tensor.numpy() for name, tensor in zip(listing.inputs, reals, strict=True)}
        found = [torch.from_numpy(np.asarray(array)) for array in session.run(None, feed)]
        is_complex = [graph.values()[port.value].dtype.startswith("complex") for port in graph.outputs]
        return [torch.view_as_complex(each) if pairs else each for each, pairs in zip(found, is_complex, strict=True)]

    return run


def assert_same(found, expected, what, atol=1e-5):
    tolerance = {"rtol": 1e-4, "atol": atol} if expected.is_floating_point() or expected.is_complex() else {}
    torch.testing.assert_close(found, expected, equal_nan=True, msg=lambda text: f"{what}: {text}", **tolerance)


def assert_matches_aten(sample, run):
    for kind in KINDS:
        if kind in NO_ONE_ANSWER.get(sample.operator, ()):
            continue
        found, expected = run(*sample.inputs(kind)), sample.expected(kind)
        if sample.operator == "topk":  # torch promises no order among equal values
            assert (found[1].sort().values.diff() > 0).all()
            found[1], expected[1] = sample.inputs(kind)[0].gather(-1, found[1]), expected[0]
        if sample.operator in ("kthvalue", "nanmedian") and len(found) == 2:  # nor which of them it takes
            given = sample.arguments[kind]
            axis, keep = given.get("dim", -1), given.get("keepdim", False)
            picked = given["self"].gather(axis, found[1] if keep else found[1].unsqueeze(axis))
            found[1], expected[1] = picked.reshape(expected[0].shape), expected[0]
        if sample.operator in RUNNING_MEANS:
            found[1], expected[1] = (mean.masked_fill(mean.isinf(), math.nan) for mean in (found[1], expected[1]))
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs, f"{sample.name} on {kind} values")


def refused_samples(operator):
    """Those that are not refused are compared with ATen."""
    refused = []
    for sample in (sample for sample in samples() if sample.operator == operator):
        try:
            run = runner(graph_of([sample]))
        except BuildError as error:
            assert "no ONNX translation" in str(error)
            refused.append(sample)
        else:
            assert_matches_aten(sample, run)
    return refused


def without_kernel(sample):
    if sample.dtype == torch.float64:
        return sample.operator in ("erf", "tan", "atan")
    return sample.dtype == torch.int64 and sample.operator == "max_pool2d_with_indices"


@pytest.mark.parametrize("operator", sorted({row.name for row in table.rows("aten")}))
def test_an_operator_matches_aten_or_is_listed(operator, monkeypatch):
    def too_slow(*arguments):
        raise Untranslatable

    monkeypatch.setattr(stock, "through_exporter", too_slow)
    refused = [sample.name for sample in refused_samples(operator) if not without_kernel(sample)]
    assert not refused or operator in REFUSED + EXPORTED, refused


@pytest.mark.slow
@pytest.mark.parametrize("operator", sorted({*REFUSED, *EXPORTED}))
def test_the_exporter_matches_aten_or_the_operator_is_refused(operator):
    refused = [sample.name for sample in refused_samples(operator) if sample.dtype in (torch.float32, torch.complex64)]
    if operator not in ("scatter_reduce", "index_reduce"):  # only their mean of integers is refused
        assert bool(refused) == (operator in REFUSED), refused


def graph_with(shape, dtype, *nodes):
    """Its input is ``x``, and it returns the last node's result."""
    x = Input("batch", "x", Value("x", dtype, shape))
    return Graph((x,), nodes, (Output("output", "y", nodes[-1].result.name),))


def node(op, name, dtype, shape, /, **args):
    return Node(f"aten.{op}", {"self": Ref("x"), **args}, (Value(name, dtype, shape),), "forward")


LONG = 2**20


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("shape", "axes"), [((LONG, 2), (0,)), ((2, LONG), (1,)), ((LONG // 8, 2, 8), (0, 2))])
def test_a_long_sum_is_accurate(shape, axes, dynamic):
    x = torch.full(shape, 0.1)
    declared = tuple("n" if dynamic and size > 8 else size for size in shape)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    total = x.double().sum(axes).float()
    bias_gradient = [
        node("sum.dim_IntList", "kept", "float32", kept, dim=axes, keepdim=True),
        node("reshape.default", "y", "float32", (2,), self=Ref("kept"), shape=(2,)),
    ]
    for nodes, expected in [
        (bias_gradient, total),
        ([node("mean.dim", "y", "float32", (2,), dim=axes)], total / LONG),
        ([node("linalg_vector_norm.default", "y", "float32", (2,), dim=axes)], (total * 0.1).sqrt()),
        ([node("cumsum.default", "y", "float32", declared, dim=axes[0])], x.cumsum(axes[0])),
    ]:
        (found,) = runner(graph_with(declared, "float32", *nodes))(x)
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=0)


def test_an_integer_sum_of_any_length_is_exact():
    run = runner(graph_with(("n", 3), "int64", node("sum.dim_IntList", "y", "int64", (3,), dim=(0,))))
    for rows in (0, 1, 50):
        x = torch.randint(-(2**62), 2**62, (rows, 3))
        assert torch.equal(run(x)[0], x.sum(0))


@pytest.mark.parametrize("special", [0.0, math.nan, math.inf, -math.inf])
def test_tiled_pooling_and_its_gradient_keep_any_value(special):
    image, pooled = ("n", 2, 4, 4), ("n", 2, 2, 2)
    results = Value("top", "float32", pooled), Value("at", "int64", pooled)
    pool = Node("aten.max_pool2d_with_indices.default", {"self": Ref("x"), "kernel_size": (2, 2)}, results, "forward")
    options = {"kernel_size": (2, 2), "stride": (2, 2), "padding": (0, 0), "dilation": (1, 1), "ceil_mode": False}
    backward = node(
        "max_pool2d_with_indices_backward.default",
        "y",
        "float32",
        image,
        grad_output=Ref("top"),
        indices=Ref("at"),
        **options,
    )
    x = torch.randn(3, 2, 4, 4)
    x[torch.rand(x.shape) < 0.3] = x[0, 0, :2, :2] = special
    top, at = torch.nn.functional.max_pool2d(x, 2, return_indices=True)
    expected = torch.nn.functional.max_unpool2d(top, at, 2)
    assert_same(runner(graph_with(image, "float32", pool, backward))(x)[0], expected, "the gradient")


@pytest.mark.parametrize(
    "expression",
    [
        "(n * 9007199254740993) // 7 % 1000",
        "(3 - n) // 4",
        "(3 - n) % 4 + 10 * (n % -3)",
        "(n / 4 - 5) % 1.5 + (n / 4 - 5) // -1.5",
        "round(n * 5, -1)",
        "round(n / 20, 1)",
        "round(n / 0.2, -1)",
        "round(n / 2)",
        "ceil(log2(pow(2, n)))",
        "max(n * 2147483648, 1)",
        "(12 // (n - 3)) if n != 3 else 0",
    ],
)
def test_size_arithmetic_is_pythons(expression):
    args = {"size": (), "fill_value": Size(expression), "dtype": Special("dtype", "float64")}
    run = runner(
        graph_with(("n",), "float32", Node("aten.full.default", args, (Value("y", "float64", ()),), "forward"))
    )
    for n in range(1, 50):
        assert run(torch.zeros(n))[0].item() == sizes.evaluate(expression, {"n": n}), n
