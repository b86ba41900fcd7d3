"""Every form of dynamic_shapes, the warning about an axis that is pinned, and constraints in words."""

import dataclasses
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import Formula, assert_follows_eager, files, rows
from torch import nn
from torch.export import Dim

import trainexport
from cases.oracle import assert_trains_as_eager
from trainexport.ir.conditions import in_words

ROWS = Dim("rows")


class Variadic(nn.Linear):
    def forward(self, *tensors, **named):
        return sum(F.linear(each, self.weight, self.bias).square().mean() for each in (*tensors, *named.values()))


@pytest.mark.parametrize(
    "shapes",
    [
        {"tensors": ({0: ROWS}, {0: 2 * ROWS + 1}), "named": {"extra": (Dim.AUTO, None)}},
        (({0: ROWS}, {0: 2 * ROWS + 1}), {"extra": [Dim.DYNAMIC, Dim.STATIC]}),
        ({0: ROWS}, {0: 2 * ROWS + 1}, {0: Dim.AUTO}),
        "collection",
        "examples",
    ],
)
def test_star_arguments(shapes, out):
    def batch(count, extra):
        return (torch.randn(count, 5), torch.randn(2 * count + 1, 5)), {"extra": torch.randn(extra, 5)}

    model, (args, kwargs) = Variadic(5, 2), batch(3, 4)
    if shapes == "collection":
        shapes = torch.export.ShapesCollection()
        for tensor in (*args, kwargs["extra"]):
            shapes[tensor] = {0: Dim.DYNAMIC}
    elif shapes == "examples":
        shapes = torch.export.AdditionalInputs()
        shapes.add(args, kwargs)
        shapes.add(*batch(5, 6))
    trainexport.build(model, out, args, kwargs, optimizer="sgd", dynamic_shapes=shapes)
    for args, kwargs in (batch(7, 2), batch(1, 9)):
        torch.testing.assert_close(trainexport.load(out).step(*args, **kwargs).loss, model(*args, **kwargs))


@pytest.mark.parametrize("example", [8, 24])
def test_a_multiple_of_a_dimension_takes_every_multiple(example, out):
    model = Formula(lambda model, y: y.view(-1, 8, 8).amax(1).square().mean())
    trainer = assert_follows_eager(model, out, rows(example, 8, 16, 80), dynamic_shapes=({0: 8 * Dim("groups")},))
    with pytest.raises(trainexport.InputError, match="batch must be a multiple of 8"):
        trainer.step(torch.randn(20, 5))


def test_a_whole_number_may_be_dynamic(out):
    model = Formula(lambda model, y, keep: y[:, :keep].square().sum() / keep)
    batches = [(torch.randn(4, 5), keep) for keep in (3, 5, 1)]
    assert_follows_eager(model, out, batches, dynamic_shapes=({0: ROWS}, (Dim.DYNAMIC,)))


def test_a_dataclass_takes_a_list(out):
    @dataclasses.dataclass
    class Pair:
        first: torch.Tensor
        second: torch.Tensor

    model = Formula(lambda model, y, pair: y.sum() * pair.first.mean() * pair.second.mean())
    batches = [(torch.randn(4, 5), Pair(torch.randn(2), torch.randn(count))) for count in (3, 6)]
    assert_follows_eager(model, out, batches, ["fx"], dynamic_shapes={"rest": ([None, {0: ROWS}],)})


@pytest.mark.parametrize("cut", [lambda y: y.chunk(2), lambda y: y.vsplit(2)])
def test_a_size_at_which_the_pieces_are_fewer_is_refused(cut, out):
    model = Formula(lambda model, y: sum(piece.sum() * number for number, piece in enumerate(cut(y))))
    with pytest.raises(trainexport.InputError, match="at least 2"):
        assert_follows_eager(model, out, rows(4, 6, 2), ["fx"]).step(*rows(1)[0])


def test_a_tensor_of_constants_may_give_axes_and_no_huge_batch_is_tried(out):
    def loss(model, y):
        y = y.contiguous() if y.numel() > 2**31 else y
        return y.view(-1, 2, 2, 2).sum(torch.arange(2, 4).tolist()).square().mean(int(torch.arange(3)[1])).sum()

    assert_follows_eager(Formula(loss), out, rows(4, 6), ["fx"])
    assert b'"paths"' not in files(out)["manifest.json"]


class Looping(nn.Linear):
    def forward(self, x):
        total = 0
        for step in range(x.shape[1]):
            total = total + super().forward(x[:, step]).square().mean()
        return total


def test_a_pinned_axis_is_a_warning_that_names_the_line(out):
    model, x = nn.Sequential(Looping(5, 2)), torch.randn(4, 3, 5)
    named = r"the layer '0' at .*shapes.py:\d+ \(`for step in range\(x.shape\[1\]\):`\) pins axis 1 of 'input' to 3"
    with pytest.warns(trainexport.BuildWarning, match=named):
        trainexport.build(model, out, (x,), optimizer="sgd", dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    assert not any(b"test_dynamic_shapes" in data or b"for step" in data for data in files(out).values())
    with pytest.raises(trainexport.InputError, match="the layer '0' pins axis 1"):
        trainexport.load(out).step(torch.randn(4, 6, 5))
    with pytest.raises(trainexport.BuildError, match=f"cannot be dynamic: {named}"):
        trainexport.build(model, out, (x,), optimizer="sgd", dynamic_shapes=({1: Dim.DYNAMIC},))


def test_a_pinned_batch_names_the_line_too(out):
    model = Formula(lambda model, y: y.view(4, 2, 4).square().mean())
    with pytest.warns(trainexport.BuildWarning, match=r"pins its batch size .*y\.view\(4, 2, 4\)"):
        trainexport.build(model, out, rows(4)[0], optimizer="sgd")


def test_a_constraint_reaches_the_user_in_words(out, cli):
    model = nn.Sequential(nn.Conv2d(1, 2, 3, 32, 1), nn.InstanceNorm2d(2), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    shapes = ({2: Dim.AUTO, 3: Dim.AUTO},)
    trainexport.build(model, out, (torch.randn(2, 1, 80, 96),), loss="mse", optimizer="sgd", dynamic_shapes=shapes)
    with pytest.raises(trainexport.InputError, match=r"height( and width)? cannot (both )?be 32 or less") as refusal:
        trainexport.load(out).step(torch.randn(2, 1, 30, 32), torch.randn(2, 2))
    assert "//" not in str(refusal.value) and "32 or less" in cli("inspect", out)[1]


@pytest.mark.parametrize(
    ("condition", "at", "words"),
    [
        ("(((h - 1) // 32) + 1) * (((w - 1) // 32) + 1) != 1", (30, 20), "h and w cannot both be 32 or less"),
        (
            "(((h - 1) // 32) + 1) * (((w - 1) // 16) + 1) != 1",
            (64, 64),
            "h cannot be 32 or less while w is 16 or less",
        ),
        ("(h + 1) // 2 != 1", (9, 9), "h cannot be 2 or less"),
        ("h <= 512", (600, 9), "h cannot be 513 or more"),
        ("(h - 1) % 4 == 0", (5, 9), "h must be 1 more than a multiple of 4"),
        ("2 * ((h + 1) // 2) == h", (5, 9), "h must be a multiple of 2"),
        ("h != w", (5, 9), "h cannot equal w"),
        ("h > 1 or w == 1", (5, 9), "h cannot be 1 while w is 2 or more"),
        ("(((h - 1) // 8) + 1) * (((w - 1) // 8) + 1) <= 100 + 0", (800, 16), "where w is 16, h cannot be 401 or more"),
    ],
)
def test_conditions_in_words(condition, at, words):
    assert in_words(condition, {"h": 1, "w": 1}, dict(zip("hw", at, strict=True))) == words


def warnings_of(model, out, example, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainexport.build(model, out, example, optimizer="sgd", **options)
    return [str(each.message) for each in caught if each.category is trainexport.BuildWarning]


def test_sizes_that_only_the_trace_rules_out_draw_a_warning_with_the_line(out):
    def window(model, y):
        return y[-6:].square().sum()

    (warning,) = warnings_of(Formula(window), out, rows(4)[0])
    assert "y[-6:].square()" in warning and "fewer sizes than the model" in warning
    assert not warnings_of(Formula(window), out, rows(4)[0], dynamic_shapes=({0: torch.export.Dim("n", max=5)},))
    assert not warnings_of(Formula(lambda model, y: (y + torch.ones(6, 8)[: len(y)]).sum()), out, rows(4)[0])


@pytest.mark.filterwarnings("error::trainexport.BuildWarning")
def test_a_target_that_follows_the_image_shrinks_with_it(out):
    model = nn.Sequential(nn.Conv2d(1, 4, 3, 2, 1), nn.ConvTranspose2d(4, 1, 3, 2, 1, 1))
    (x, y), shapes = torch.randn(2, 3, 1, 12, 12), ({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)
    trainexport.build(model, out, (x,), loss="mse", target=y, optimizer="sgd", dynamic_shapes=shapes, onnx=True)
    batches = [tuple(torch.randn(2, 2, 1, *size)) for size in ((2, 8), (6, 2))]
    for backend in ("fx", "onnx"):
        trainer, optimizer = trainexport.load(out, backend=backend), torch.optim.SGD(model.parameters(), 1e-3)
        assert_trains_as_eager(trainer, model, optimizer, batches, lambda m, x, y: F.mse_loss(m(x), y))


def test_a_targets_axis_that_nobody_asked_for_is_pinned_without_a_warning(out):
    model = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(4, 3))
    options = {"loss": "mse", "target": torch.randn(6, 3), "dynamic_shapes": ({0: Dim.AUTO, 2: Dim.AUTO},)}
    assert not warnings_of(model, out, (torch.randn(6, 4, 9),), **options)
    assert trainexport.load(out).step(torch.randn(2, 4, 5), torch.randn(2, 3)).updated


def test_an_artifact_that_refuses_its_own_example_says_so(out):
    (warning,) = warnings_of(Formula(lambda model, y: y.squeeze().softmax(0)[0].sum()), out, rows(1)[0])
    assert "does not take the example itself" in warning


def test_a_pinned_batch_draws_a_warning_although_another_input_stays_dynamic(out):
    class Two(nn.Linear):
        def forward(self, x, y):
            return sum(row.sum() for row in super().forward(x)) + y.sum()

    (warning,) = warnings_of(Two(4, 4), out, (torch.randn(3, 4), torch.randn(3, 4)))
    assert "pins axis 0 of 'x' to 3" in warning and "for row in" in warning


def test_distances_take_few_rows_and_many(out):
    model = Formula(lambda model, y: torch.cdist(y, y.flip(1) + 1).sin().sum())
    assert_follows_eager(model, out, rows(32, 7, 40))


def test_fake_quantisation_keeps_the_batch_dynamic(out):
    def quantised(model, y):
        scales, zeros = torch.full((8,), 0.3), torch.zeros(8, dtype=torch.int32)
        by_channel = torch.fake_quantize_per_channel_affine(y, scales, zeros, 1, -2, 2)
        return (by_channel + torch.fake_quantize_per_tensor_affine(y, 0.25, 0, -3, 3) + 0.1).square().sum()

    assert_follows_eager(Formula(quantised), out, rows(4, 7, 2))


def test_onnx_takes_lengths_that_a_stride_has_divided(out):
    class Strided(nn.Sequential):
        def forward(self, x):
            return super().forward(x).log_softmax(1).square().mean()

    model = Strided(nn.Conv1d(1, 4, 4, 3), nn.GroupNorm(2, 4), nn.GELU())
    batches = [(torch.randn(count, 1, length),) for count, length in ((2, 40), (3, 71), (2, 14))]
    free = torch.export.Dim.AUTO
    assert_follows_eager(model, out, batches, dynamic_shapes=({0: free, 2: free},))
