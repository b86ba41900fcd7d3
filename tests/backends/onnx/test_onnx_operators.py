"""Each translation beside ATen, forward and backward, over generated shapes and options."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from tracing import trace

from cases.oracle import assert_close
from trainexport.backends.onnx.model import translate
from trainexport.builder.entries import finished
from trainexport.capture import shapes
from trainexport.capture.batch import Batch
from trainexport.capture.encode import Constants
from trainexport.capture.model import Model
from trainexport.capture.model_call import ModelCall

small, flags = st.integers(1, 3), st.booleans()


def generated(examples):
    return lambda test: settings(max_examples=examples, derandomize=True, deadline=None, database=None)(
        given(st.data())(test)
    )


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *operands):
        found = self.function(*operands)
        return (found * torch.arange(found.numel()).reshape(found.shape).cos()).sum(), found


def check(function, *operands, other=None):
    """Compares the result and every gradient. Axes on which the ``other`` operands differ are dynamic."""
    torch.manual_seed(0)
    module, constants = Call(function), Constants()
    try:
        valid = module(*operands)[0].isfinite() and (other is None or module(*other)[0].isfinite())
    except (RuntimeError, ValueError):
        valid = False
    if not valid:
        reject()
    batch = Batch(module.forward, operands, {}, None, False)
    pairs = zip(batch.tensors.items(), other or operands, strict=True)
    axes = {(k, n): shapes.Axis(f"{k}{n}") for (k, a), b in pairs for n in range(a.dim()) if a.shape[n] != b.shape[n]}
    traced = trace(ModelCall(Model(module), batch), axes, constants, (), batch.differentiable)
    graph, signature = finished(traced, ("loss", "output", "gradient"))
    data, listing = translate("gradients", graph, signature)
    session = onnxruntime.InferenceSession(data)
    for given_operands in filter(None, (operands, other)):
        leaves = {
            k: t.clone().requires_grad_(t.is_floating_point())
            for k, t in zip(batch.tensors, given_operands, strict=True)
        }
        known = leaves | constants.tensors | {"random/seed": torch.tensor(0), "random/counter": torch.tensor(0)}
        results = session.run(None, {name: known[key].detach().numpy() for name, (_, key) in listing.inputs.items()})
        found = dict(zip(listing.outputs, results, strict=True))
        loss, result = module(*leaves.values())
        loss.backward()
        assert_close("the result", found["output.1"], result, 1e-5, 1e-5)
        for key, leaf in leaves.items():
            if leaf.grad is not None:
                assert_close(f"the gradient of {key}", found[f"gradient/input/{key}"], leaf.grad, 1e-5, 1e-4)


def each_axis(data, count, strategy):
    return [data.draw(strategy) for _ in range(count)]


@generated(40)
def test_convolution(data):
    count, groups, inputs, outputs = (data.draw(small) for _ in range(4))
    kernel, stride, dilation = (each_axis(data, count, small) for _ in range(3))
    options = {
        "stride": stride,
        "dilation": dilation,
        "padding": each_axis(data, count, st.integers(0, 3)),
        "groups": groups,
    }
    if transposed := data.draw(flags):
        options["output_padding"] = [
            data.draw(st.integers(0, max(s, d) - 1)) for s, d in zip(stride, dilation, strict=True)
        ]
    function = getattr(F, f"conv{'_transpose' * transposed}{count}d")
    weight = torch.randn(groups * (inputs if transposed else outputs), outputs if transposed else inputs, *kernel)
    x, bias = (
        torch.randn(2, groups * inputs, *each_axis(data, count, st.integers(8, 11))),
        torch.randn(groups * outputs),
    )
    longer = torch.randn(3, *x.shape[1:-1], x.shape[-1] + 5) if count == 1 else x
    check(lambda *operands: function(*operands, **options), x, weight, bias, other=(longer, weight, bias))


@generated(40)
def test_pooling(data):
    count, kind = data.draw(small), data.draw(st.sampled_from(["max", "avg", "adaptive_avg"]))
    kernel = each_axis(data, count, small)
    options = {"kernel_size": kernel, "stride": each_axis(data, count, small), "ceil_mode": data.draw(flags)}
    options["padding"] = [data.draw(st.integers(0, size // 2)) for size in kernel]
    if kind == "max":
        options["dilation"] = each_axis(data, count, st.integers(1, 2))
    elif kind == "avg":
        options["count_include_pad"] = data.draw(flags)
        options |= {"divisor_override": data.draw(st.none() | small)} if count > 1 else {}
    else:
        options = {"output_size": each_axis(data, count, st.integers(1, 9))}
    x = torch.randn(2, 3, *each_axis(data, count, st.integers(5, 8)))
    check(lambda x: getattr(F, f"{kind}_pool{count}d")(x, **options), x)


@pytest.mark.parametrize("window", [2, (3, 2)])
def test_tiled_pooling_gives_a_tie_to_the_first(window):
    check(lambda x: F.max_pool2d(x, window), torch.randn(2, 3, 6, 8).round(), other=(torch.zeros(3, 3, 6, 8),))


@generated(30)
def test_upsampling(data):
    modes = [(n, mode) for n in (1, 2, 3) for mode in ("nearest", "nearest-exact")]
    count, mode = data.draw(st.sampled_from([*modes, (1, "linear"), (2, "bilinear"), (2, "bicubic"), (3, "trilinear")]))
    options = {} if "nearest" in mode else {"align_corners": data.draw(flags)}
    if data.draw(flags):
        options["size"] = each_axis(data, count, st.integers(1, 11))
    else:
        options["scale_factor"] = each_axis(data, count, st.sampled_from([0.5, 1.5, 2.0, 3.0]))
    check(
        lambda x: F.interpolate(x, mode=mode, **options), torch.randn(2, 2, *each_axis(data, count, st.integers(2, 6)))
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.avg_pool2d(x, 3, 2, 1),
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.adaptive_avg_pool2d(x, (3, 2)),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    ],
)
def test_resampling_with_dynamic_sizes(function):
    check(function, torch.randn(2, 3, 11, 13), other=(torch.randn(3, 3, 14, 8),))


@generated(10)
def test_embedding(data):
    options = {"padding_idx": data.draw(st.none() | small), "scale_grad_by_freq": data.draw(flags)}
    ids = torch.randint(5, each_axis(data, data.draw(small), st.integers(1, 30)))
    check(lambda ids, weight: F.embedding(ids, weight, **options), ids, torch.randn(5, data.draw(small)))


@pytest.mark.parametrize(
    "function",
    [
        torch.var,
        lambda x: x.std(-1, keepdim=True),
        lambda x: torch.mul(*torch.var_mean(x, (0, 2), correction=0)),
        lambda x: torch.mul(*torch.std_mean(x, 1)),
    ],
)
def test_variance(function):
    check(function, torch.randn(3, 4, 5) + 3, other=[torch.randn(6, 4, 2)])


def test_a_sigmoid_keeps_its_precision_far_below_zero():
    check(lambda x: F.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)), torch.linspace(-25, 5, 31))


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_group_norm_with_dynamic_sizes(groups):
    affine = torch.randn(4), torch.randn(4)
    check(
        lambda x, *w: F.group_norm(x, groups, *w), torch.randn(3, 4, 5), *affine, other=[torch.randn(6, 4, 7), *affine]
    )


@generated(20)
def test_normalisation(data):
    x = torch.randn(3, 4, *each_axis(data, data.draw(st.integers(1, 2)), st.integers(3, 5))) + 3
    affine, statistics = data.draw(flags), (torch.rand(4), torch.rand(4) + 0.5)
    shape, function = data.draw(
        st.sampled_from(
            [
                ((4,), lambda x, *w: F.batch_norm(x, None, None, *w, training=True)),
                ((4,), lambda x, *w: F.batch_norm(x, *statistics, *w, training=False)),
                ((4,), lambda x, *w: F.instance_norm(x, None, None, *w)),
                ((4,), lambda x, *w: F.group_norm(x, 2, *w)),
                (x.shape[1:], lambda x, *w: F.layer_norm(x, x.shape[1:], *w)),
                (x.shape[-1:], lambda x, *w: F.rms_norm(x, x.shape[-1:], *w[:1])),
            ]
        )
    )
    check(function, x, *[torch.randn(shape) for _ in range(2 * affine)])


@generated(10)
def test_attention(data):
    rows, columns, groups, causal = (
        data.draw(st.integers(1, 5)),
        data.draw(st.integers(2, 5)),
        data.draw(small),
        data.draw(flags),
    )
    mask = None if causal or data.draw(flags) else torch.rand(2, 1, rows, columns) < 0.5
    options = {
        "attn_mask": mask,
        "is_causal": causal,
        "enable_gqa": True,
        "scale": data.draw(st.sampled_from([None, 0.3])),
    }
    operands = torch.randn(2, 2 * groups, rows, 4), torch.randn(2, 2, columns, 4), torch.randn(2, 2, columns, 4)
    check(lambda *operands: F.scaled_dot_product_attention(*operands, **options), *operands)


@generated(25)
def test_cross_entropy(data):
    extra = each_axis(data, data.draw(st.integers(0, 2)), small)
    options = {
        "weight": torch.rand(5) if data.draw(flags) else None,
        "ignore_index": data.draw(st.sampled_from([-100, 2])),
        "label_smoothing": data.draw(st.sampled_from([0.0, 0.2])),
        "reduction": data.draw(st.sampled_from(["mean", "sum", "none"])),
    }
    target = torch.randint(5, (6, *extra))
    target[0] = options["ignore_index"]
    check(lambda x, y: F.cross_entropy(x, y, **options), torch.randn(6, 5, *extra), target)


ROWS = torch.tensor([2, 0, -1, 2])
OTHERS = {
    **{name: getattr(F, name) for name in "silu mish elu softplus hardswish leaky_relu relu6 logsigmoid glu".split()},
    **{name: getattr(torch, name) for name in ("expm1", "asinh", "erfc")},
    "gelu": lambda x: F.gelu(x) + F.gelu(x, approximate="tanh"),
    "log1p": lambda x: (x.abs() * 1e-9).log1p() * 1e9,
    "losses": lambda x: (
        F.smooth_l1_loss(x, x.flip(0)) + F.binary_cross_entropy_with_logits(x, x.detach().sigmoid().roll(1))
    ),
    "reductions": lambda x: x.std(1) + x.logsumexp(1) + x.max(1).values + x.amin(1) + x.cumsum(1).norm(dim=1),
    "sorting": lambda x: x.sort(1, descending=True).values[:, :2] * x.topk(2, 1, largest=False).values,
    "slices": lambda x: torch.cat([x[:, 1::2, 0], x[:, -3:-1, -1], *x.unbind(2)], 1),
    "assignment": lambda x: x.slice_scatter(x[:, :2] * 2, 1, 1, None, 2).select_scatter(x[0].sin(), 0, -1),
    "index": lambda x: x[:, ROWS, ROWS] + x[ROWS, :, ROWS[:1]].sum() + x[:, :, ROWS].sum(1),
    "index_put": lambda x: x.index_put((ROWS[:2], ROWS[1:3]), x[0, 0] * 2),
    "mask": lambda x: x[x > 0].square().sum(0, keepdim=True),
    "padding": lambda x: F.pad(F.pad(x, (2, 1), "reflect"), (1, -1, 0, 2), value=2.0),
    "division": lambda x: x % 0.7 + x.div(0.3, rounding_mode="floor") + (x * 9).long() // -4 + (x * 9).long() % 4,
    "scatter": lambda x: x.scatter_reduce(1, x.argsort(1)[:, :2] // 2, x.cos()[:, :2], "mean", include_self=False),
    "triangles": lambda x: x.tril(1) + x.triu().repeat(1, 1, 2)[..., 3:9],
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_operators(name):
    check(OTHERS[name], torch.randn(3, 4, 6), other=(torch.randn(5, 4, 6),))
