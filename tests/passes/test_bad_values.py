"""Where eager raises on a value, each backend names the cause and changes nothing."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import snapshot
from torch import nn

import trainexport
from cases.oracle import assert_close
from trainexport import InputError

T = torch.tensor
ONES, EYE = torch.ones(3), torch.eye(3)
LOWEST = -(2**63)


def assigned(mask):
    found = torch.zeros(3)
    found[mask] = torch.arange(2.0)
    return found


# Each has a function, a good argument, a bad one, and words from the message.
EVERYWHERE = {
    "quotient": (lambda n: 7 // n, T([1, -2]), T([1, 0]), "divided by zero"),
    "remainder": (lambda n: 7 % n, T([1, -2]), T([0, 1]), "divided by zero"),
    "wrapped_divisor": (lambda n: ONES.byte() // n, T(257), T(256), "divided by zero"),
    "fill": (lambda n: ONES.byte().masked_fill(EYE[0] > 0, n), T(255), T(256), "too large for uint8"),
    "short_source": (
        lambda m: ONES.masked_scatter(m, torch.arange(2.0)),
        T([True, False, True]),
        T([True] * 3),
        "more elements than its source",
    ),
    "assignment": (assigned, T([True, False, True]), T([False, True, False]), "as many values"),
    "probability": (
        lambda p: F.binary_cross_entropy(p, ONES),
        T([0.5, 1, 0.1]),
        T([0.5, math.nan, 0.1]),
        "from 0 to 1",
    ),
}
WITHOUT_ONNX = {
    "repeats_total": (
        lambda n: ONES.repeat_interleave(n, output_size=4),
        T([1, 0, 3]),
        T([1, 1, 1]),
        "its output_size",
    ),
    "sorter": (
        lambda s: torch.searchsorted(ONES.cumsum(0), ONES, sorter=s),
        T([0, 1, 2]),
        T([0, 1, 3]),
        "sorter's indices",
    ),
    "histogram": (lambda x: x.histc(3), T([1.0, 2.0]), T([1.0, math.inf]), "histc needs min and max"),
    "singular_values": (torch.linalg.svdvals, EYE, EYE / 0, "NaN or an infinity"),
    "eigenvalues": (torch.linalg.eigvalsh, EYE + torch.full((3, 3), math.nan).triu(1), EYE / 0, "NaN or an infinity"),
    "factor": (torch.cholesky_inverse, EYE * 2, EYE * 0, "zero on its diagonal"),
    "pivots": (
        lambda p: torch.linalg.lu_solve(EYE, p, EYE),
        T([1, 2, 3]).int(),
        T([0, 2, 3]).int(),
        "pivots from 1 to 3",
    ),
}
COUNTED = {
    "empty_maximum": (lambda x: x[x > 0].max(), T([1.0, -1, 2]), -ONES, "no elements|traced path"),
    "empty_position": (lambda x: x[x > 0].argmin(), T([1.0, -1, 2]), -ONES, "no elements|traced path|ArgMax"),
    "too_few": (lambda x: x[x > 0].topk(2).values, T([1.0, -1, 2]), EYE[0], "too few|traced path|TopK"),
    "negative_repeats": (lambda n: ONES.repeat_interleave(n), T([1, 0, 3]), T([1, -1, 3]), "negative count"),
    "number_divisor": (lambda n: T([7, 9]) // n.item(), T(2), T(0), "divided by zero"),
    "python_quotient": (lambda n: ONES * (6 // n.item()), T(2), T(0), "divided by zero"),
    # From torch 2.16 on, tracing itself adds this condition, and its guard comes first.
    "number_fill": (lambda n: torch.full((2,), n.item(), dtype=torch.int8), T(127), T(128), "large for int8|< 128"),
}
WITHOUT_NATIVE = {
    "negative_power": (lambda n: T([2, 3]) ** n.item(), T(2), T(-1), "negative power"),
}
ONLY_FX = {"negative_bin": (lambda n: n.bincount(), T([0, 2]), T([-1, 2]), "negative number")}
# Eager ends the process on this one.
FATAL = {"lowest": (lambda n: n.div(T([-1, -1]), rounding_mode="trunc"), T([5, 6]), T([LOWEST, 6]), "lowest int64")}


class Calls(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases, self.norm = cases, nn.BatchNorm1d(2)

    def forward(self, x, given):
        total = sum(case[0](given[name]).float().sum() for name, case in self.cases.items())
        return (self.norm(x) + total).square().mean()


@pytest.mark.parametrize(
    ("backend", "cases"),
    [
        ("fx", EVERYWHERE | FATAL | WITHOUT_ONNX | COUNTED | WITHOUT_NATIVE | ONLY_FX),
        ("onnx", EVERYWHERE | FATAL | COUNTED | WITHOUT_NATIVE),
        pytest.param("native", EVERYWHERE | FATAL | WITHOUT_ONNX, marks=pytest.mark.slow),
        pytest.param("native", COUNTED, marks=pytest.mark.slow),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(backend, cases, out, tmp_path):
    model, x, good = Calls(cases), torch.randn(4, 2), {name: case[1] for name, case in cases.items()}
    extra = {} if backend == "fx" else {backend: True}
    trainexport.build(model, out, (x, good), optimizer="sgd", dynamic_shapes=(None, dict.fromkeys(good)), **extra)
    trainer = trainexport.load(out, backend=backend)
    assert_close("the loss", trainer.step(x, good).loss, model(x, good), 1e-5, 1e-5)
    before = snapshot(trainer, tmp_path)
    for name, (function, _, bad, words) in cases.items():
        if name not in FATAL:
            with pytest.raises((RuntimeError, IndexError, ZeroDivisionError)):
                function(bad)
        if backend == "native":  # an ATen kernel that it calls may raise before the flag is read
            words += "|failed on this batch"
        with pytest.raises(InputError, match=words):
            trainer.step(x, good | {name: bad})
        assert snapshot(trainer, tmp_path) == before, name
