"""The build's check draws with our own generator on both sides, so only these tests compare it with torch's."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import snapshot
from torch import nn

import trainexport
from cases.oracle import same_draws
from trainexport import BuildError, InputError
from trainexport.artifact.reader import Artifact

N = 100_000
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
WEIGHTS = torch.tensor([0.0, 3.0, 0.0, 0.0, 1.0, 0.5, 7.0, 0.0, 2.0, 0.0, 0.0])


def assert_same_distribution(found, expected):
    """Kolmogorov and Smirnov's two-sample test, which equal distributions fail once in 100,000 times."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    samples = [each.double().flatten().sort().values for each in (found, expected)]
    first, second = (torch.searchsorted(each, torch.cat(samples), right=True) for each in samples)
    assert (first - second).abs().max() / found.numel() < 2.47 * math.sqrt(2 / found.numel())


def ours(draw, step=0):
    with torch.random.fork_rng(devices=[]), same_draws(step):
        return draw()


REAL = {
    "rand": lambda x: torch.rand(N, dtype=x.dtype),
    "rand out": lambda x: (torch.rand(N, out=x), x)[1],
    "rand_like": torch.rand_like,
    "uniform_": lambda x: x.uniform_(-3, 0.7),
    "randn": lambda x: torch.randn(N, dtype=x.dtype),
    "normal_": lambda x: x.normal_(2, 3),
    "normal of tensors": lambda x: torch.normal(x + 1, torch.linspace(0, 2, N, dtype=x.dtype)),
    "log_normal_": lambda x: x.log_normal_(0.5, 0.25),
    "exponential_": lambda x: x.exponential_(2.5),
    "cauchy_": lambda x: x.cauchy_(1, 0.5),
    "geometric_": lambda x: x.geometric_(0.2),
    "bernoulli_": lambda x: x.bernoulli_(0.3),
    "bernoulli of a tensor": lambda x: torch.bernoulli(torch.linspace(0, 1, N, dtype=x.dtype) ** 2),
    "randint_like": lambda x: torch.randint_like(x, -3, 200),
    "random_": lambda x: x.random_(),
    "dropout": lambda x: F.dropout(x + 1, 0.2),
    "native_dropout": lambda x: torch.native_dropout(x + 1, 0.75, True)[0],
    "gumbel_softmax": lambda x: F.gumbel_softmax(x.view(-1, 4) + torch.arange(4), hard=True).argmax(1),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", REAL)
def test_real_draws_have_torchs_distribution(name, dtype):
    def draw():
        return REAL[name](torch.zeros(N, dtype=dtype))

    assert_same_distribution(ours(draw), draw())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its own 16-bit draws reach the upper bound")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_range_of_few_values_has_torchs_distribution(dtype):
    def draw():
        return torch.zeros(N, dtype=dtype).uniform_(1, 1.1)

    assert_same_distribution(ours(draw), draw())


OTHER = {
    "randint": lambda: torch.randint(-5, 6, (N,)),
    "random_ in uint8": lambda: torch.zeros(N, dtype=torch.uint8).random_(),
    "random_ in bool": lambda: torch.zeros(N, dtype=torch.bool).random_(),
    "random_ in int64": lambda: torch.zeros(N, dtype=torch.int64).random_(),
    "random_ from": lambda: torch.zeros(N, dtype=torch.int16).random_(-7, None),
    "randperm": lambda: torch.randperm(N).diff(),
    "rrelu": lambda: F.rrelu(-torch.ones(N), training=True),
    "rrelu in place": lambda: F.rrelu(-torch.ones(N), training=True, inplace=True),
    "alpha_dropout": lambda: F.alpha_dropout(torch.ones(N), 0.3, training=True),
    "with replacement": lambda: torch.multinomial(WEIGHTS, N, replacement=True),
    "with replacement, by row": lambda: torch.stack([WEIGHTS, WEIGHTS.flip(0)]).multinomial(N, True)[1],
    "with replacement, of many": lambda: torch.multinomial(1 / torch.arange(1.0, 70_000), N, replacement=True),
    "with replacement, of one": lambda: torch.multinomial(torch.ones(1), N, replacement=True),
    "one class": lambda: torch.multinomial(WEIGHTS.expand(N, -1), 1, replacement=True),
    "the third without replacement": lambda: torch.multinomial(WEIGHTS.expand(N, -1), 3)[:, 2],
    "two draws together": lambda: torch.rand(N) - torch.rand(N),
    "neighbours together": lambda: torch.randn(N, 2).prod(1),
}


@pytest.mark.parametrize("name", OTHER)
def test_other_draws_have_torchs_distribution(name):
    assert_same_distribution(ours(OTHER[name]), OTHER[name]())


def test_the_comparison_tells_near_distributions_apart():
    with pytest.raises(AssertionError):
        assert_same_distribution(ours(lambda: torch.randn(N)) * 1.1, torch.randn(N))


def test_steps_draw_independently():
    first, second = (ours(lambda: torch.rand(N), step) for step in (0, 1))
    assert_same_distribution(first - second, torch.rand(N) - torch.rand(N))


@pytest.mark.parametrize(("low", "high"), [(0, 2**31), (5, 2**33 + 9), (-(2**60), 2**61 + 3), (-(2**63), 2**63 - 1)])
def test_wide_integers_are_even_in_their_high_and_their_low_bits(low, high):
    found, expected = ours(lambda: torch.randint(low, high, (N,))), torch.randint(low, high, (N,))
    assert low <= found.min() and found.max() < high
    for modulus in (2, 256, 2**20):
        assert_same_distribution(found % modulus, expected % modulus)
    assert abs((found.double().mean() - low) / float(high - low) - 0.5) < 0.005


def test_float64_draws_have_more_bits_than_float32():
    for draw in (torch.Tensor.uniform_, torch.Tensor.normal_, torch.Tensor.exponential_):
        found = ours(lambda draw=draw: draw(torch.zeros(N, dtype=torch.float64)))
        assert len(found.unique()) == N and (found != found.float()).float().mean() > 0.999


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_class_of_weight_zero_is_never_drawn(dtype):
    weights = WEIGHTS.to(dtype)
    for found in ours(lambda: (weights.multinomial(N, True), weights.expand(N // 10, -1).multinomial(5))):
        assert set(found.unique().tolist()) == set(WEIGHTS.nonzero().flatten().tolist())


class Drawing(nn.Module):
    """Returns a loss, and what ``draw`` makes of the batch."""

    def __init__(self, draw):
        super().__init__()
        self.weight, self.draw = nn.Parameter(torch.ones(())), draw

    def forward(self, x):
        return (self.weight * x).mean(), self.draw(x)


def build_drawing(out, draw, x, **options):
    return trainexport.build(Drawing(draw), out, (x,), optimizer="sgd", outputs=True, **options)


def draw_many_kinds(x):
    found = {
        "float32": torch.empty_like(x).uniform_(1000, 1000.001),
        "float64": torch.randn_like(x, dtype=torch.float64),
        "wide": torch.randint(-(2**62), 2**62 + 5, x.shape),
        "classes": torch.multinomial(WEIGHTS, x.shape[0], replacement=True),
    }
    for dtype in (torch.bfloat16, torch.float16):
        found[f"rand {dtype}"] = torch.rand_like(x, dtype=dtype).float()
        found[f"uniform {dtype}"] = x.to(dtype).uniform_(-2, -1).float()
        found[f"exponential {dtype}"] = x.to(dtype).exponential_(1e4).float()
        found[f"randint {dtype}"] = torch.randint_like(x, 4096, dtype=dtype).float()
    return found


@pytest.mark.filterwarnings("ignore:.*out of bounds")
@pytest.mark.parametrize("backend", ["onnx", pytest.param("native", marks=pytest.mark.slow)])
def test_each_backend_draws_the_same_and_within_range(backend, out):
    build_drawing(out, draw_many_kinds, torch.rand(1000), **{backend: True})
    x = torch.rand(20_000)
    expected = ours(lambda: draw_many_kinds(x))
    for name in ("fx", backend):
        outputs = trainexport.load(out, backend=name).step(x).outputs[1]
        found = {key: torch.as_tensor(value) for key, value in outputs.items()}
        torch.testing.assert_close(found, expected, rtol=2**-7, atol=1e-6)
        assert torch.equal(found["wide"], expected["wide"]) and torch.equal(found["classes"], expected["classes"])
        assert found["float32"].min() == 1000 and found["float32"].max() < 1000.001
        for dtype in (torch.bfloat16, torch.float16):
            assert found[f"rand {dtype}"].min() >= 0 and found[f"rand {dtype}"].max() < 1
            assert found[f"uniform {dtype}"].min() == -2 and found[f"uniform {dtype}"].max() < -1
            assert found[f"exponential {dtype}"].min() > 0 and found[f"randint {dtype}"].max() < 4096


def test_sampling_with_replacement_holds_no_table_of_samples_by_classes(out):
    build_drawing(out, lambda x: x.multinomial(3000, replacement=True), torch.rand(50))
    values = Artifact(out).graph("step").values().values()
    assert max(value.size({"batch": 2000}) for value in values) == 3000
    weights = torch.zeros(70_000).index_fill(0, torch.tensor([0, 40_000, 69_999]), 1.0)
    assert trainexport.load(out).step(weights).outputs[1].unique().tolist() == [0, 40_000, 69_999]


def test_a_parameter_that_eager_refuses_is_an_input_error(out, tmp_path):
    def draw(x):
        return x[:, :2].multinomial(4, True), x[:, 2:4].multinomial(1), x[:, 4].bernoulli(), torch.normal(0, x[:, 5])

    good = torch.rand(3, 6)
    build_drawing(out, draw, good, onnx=True)
    faults = [([0], -1.0, "finite"), ([1], math.nan, "finite"), ([2], math.inf, "finite"), ([0, 1], 0.0, "above 0")]
    faults += [([2, 3], 0.0, "above 0"), ([4], 1.5, "bernoulli"), ([5], -0.1, "normal")]
    for backend in ("fx", "onnx"):
        trainer = trainexport.load(out, backend=backend)
        before = snapshot(trainer, tmp_path)
        for columns, value, message in faults:
            bad = good.clone()
            bad[1, columns] = value
            with pytest.raises(RuntimeError):
                draw(bad)
            with pytest.raises(InputError, match=message):
                trainer.step(bad)
        assert snapshot(trainer, tmp_path) == before


def test_a_draw_around_a_constant_is_fresh_at_each_step(out):
    prior = torch.rand(3, 4)

    def draw(x):
        needs_its_strides = (prior.t() * 2).t().view(-1)
        return F.gumbel_softmax(prior.log(), dim=0), prior.sort().values.normal_(), torch.normal(needs_its_strides, 1.0)

    trainer = trainexport.load(build_drawing(out, draw, torch.rand(4)))
    for step in range(2):
        torch.testing.assert_close(trainer.step(torch.rand(4)).outputs[1], ours(lambda: draw(None), step))


def test_a_scratch_tensor_outside_the_model_can_be_drawn_into(out):
    scratch = torch.ones(3)
    trainer = trainexport.load(build_drawing(out, lambda x: scratch.uniform_() * 1, torch.rand(4)))
    for step in range(2):
        assert torch.equal(trainer.step(torch.rand(4)).outputs[1], ours(lambda: torch.rand(3), step))


OUTSIDE = torch.ones(3)
REFUSED = {
    "poisson": lambda x: torch.poisson(OUTSIDE.abs()),
    "binomial": lambda x: torch.binomial(x + 4, x),
    "normal_ for complex": lambda x: x.cfloat().normal_().abs(),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_draw_that_a_graph_cannot_make_is_refused_by_name(name, out):
    with pytest.raises(BuildError, match=name):
        build_drawing(out, REFUSED[name], torch.rand(4))


class Masked(nn.Module):
    """Its loss is 0 / 0 when the mask selects nothing."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        mask = (torch.rand_like(x) < 0.3).float()
        return (self.weight * x * mask).sum() / mask.sum()


def test_a_skipped_step_moves_the_stream_on(out):
    x = torch.rand(3)
    trainexport.build(Masked(), out, (torch.rand(64),), optimizer="sgd", skip_nonfinite=True, onnx=True)
    expected = [bool(ours(lambda: Masked()(x), step).isnan()) for step in range(30)]
    assert 3 < sum(expected) < 20
    for backend in ("fx", "onnx"):
        trainer = trainexport.load(out, backend=backend)
        assert [trainer.step(x).skipped for _ in range(30)] == expected
        assert trainer.updates == expected.count(False)


def test_evaluation_draws_afresh_and_leaves_training_alone(out, tmp_path):
    x = torch.rand(5)
    build_drawing(out, torch.randn_like, x, onnx=True)
    runs = []
    for backend in ("fx", "onnx"):
        trainer, undisturbed = (trainexport.load(out, backend=backend, seed=4) for _ in range(2))
        seen = []
        for _ in range(2):
            seen += [trainer.predict(x)[0], trainer.evaluate(x).outputs[1], trainer.predict(x)[0]]
            with pytest.raises(InputError):
                trainer.predict(x.long())
            trainer.load_state_dict(trainer.state_dict())
            seen += [trainer.predict(x)[0], trainer.step(x).outputs[1]]
            assert np.array_equal(seen[-1], undisturbed.step(x).outputs[1])
        assert len({float(each[0]) for each in seen}) == len(seen)
        after_a_step = trainer.predict(x)[0]
        assert snapshot(trainer, tmp_path) == snapshot(undisturbed, tmp_path)
        trainer.load_checkpoint(tmp_path / "snapshot")
        assert np.array_equal(trainer.predict(x)[0], after_a_step)
        runs.append(np.stack(seen))
    np.testing.assert_allclose(*runs, atol=1e-5)


def test_a_format_1_artifact_evaluates_with_fresh_draws():
    trainer = trainexport.load(Path(__file__).parents[2] / "golden/format-1/optimizers/artifact")
    batch = torch.randn(2, 4, 3)
    assert len({float(trainer.evaluate(*batch).loss) for _ in range(5)}) == 5
