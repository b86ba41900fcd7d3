"""Measuring arrays, and judging two sides' results, with no model."""

import math

import numpy as np
import pytest

from trainexport.artifact.tensors import numpy_dtype
from trainexport.verify.differences import Judge
from trainexport.verify.norms import is_inexact, norm, overall_norm
from trainexport.verify.sides import Call

GRADIENT = np.array([3, 4], np.float32)


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_a_norm_neither_overflows_nor_underflows(scale):
    assert norm(GRADIENT * np.float32(scale)) / scale == pytest.approx(5)


def test_a_norm_leaves_out_what_is_not_finite():
    assert norm(np.array([3, math.nan, 4, math.inf])) == pytest.approx(5)


def test_bfloat16_is_measured_as_a_float():
    array = GRADIENT.astype(numpy_dtype("bfloat16"))
    assert is_inexact(array) and norm(array) == 5


def test_the_overall_norm_is_of_gradients_alone():
    values = {("gradient", "a"): GRADIENT, ("gradient", "b"): np.array(12.0), ("loss", "loss"): np.array(100.0)}
    assert overall_norm(values) == pytest.approx(13)


def judged(expected, found):
    judge = Judge(Call("gradients", {}, {}), {("gradient", "w"): expected}, ["w"])
    return judge.differences({} if found is None else {("gradient", "w"): found})


def test_rounding_passes_and_one_percent_does_not():
    assert not judged(GRADIENT, GRADIENT * (1 + 1e-5))
    (difference,) = judged(GRADIENT, GRADIENT * 1.01)
    assert str(difference).startswith("the gradient of 'w' is off by 0.05") and not difference.certain


@pytest.mark.parametrize("odd", [math.nan, math.inf])
def test_a_value_that_is_not_finite_must_be_on_both_sides(odd):
    spoilt = np.array([3, odd], np.float32)
    assert not judged(spoilt, spoilt)
    assert judged(GRADIENT, spoilt)[0].certain and judged(spoilt, GRADIENT)[0].certain


def test_a_missing_gradient_is_certain():
    assert [(each.problem, each.certain) for each in judged(GRADIENT, None)] == [("is missing", True)]
