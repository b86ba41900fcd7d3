"""Whole training loops through build_step, over 60 steps beside eager."""

import functools
import warnings

import pytest
from helpers import snapshot

import trainexport
from cases.loops import LOOPS, assert_follows_eager, assert_same_objects

QUICK = ("adversaries", "target_network", "hidden_state", "by_hand")


def each_loop(*marks):
    return [
        pytest.param(
            name, marks=[pytest.mark.xdist_group(name), *marks, *([] if name in QUICK else [pytest.mark.slow])]
        )
        for name in LOOPS
    ]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(name, backend="onnx"):
        if name.startswith("timm"):
            pytest.importorskip("timm")
        loop = LOOPS[name]()
        with warnings.catch_warnings(record=True, category=trainexport.BuildWarning, action="always") as warned:
            out = loop.build(tmp_path_factory.mktemp(name) / "artifact", **{backend: True})
        assert not [each.message for each in warned if "found no state" in str(each.message)]
        assert_same_objects(loop.state, LOOPS[name]().state)
        return out

    return build


@pytest.mark.parametrize("backend", ["fx", "onnx"])
@pytest.mark.parametrize("name", each_loop())
def test_a_loop_follows_eager(name, backend, built):
    assert_follows_eager(trainexport.load(built(name), backend=backend), LOOPS[name])


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.compiled if n == "target_network" else pytest.mark.slow) for n in LOOPS]
)
def test_a_loop_follows_eager_on_native(name, built):
    assert_follows_eager(trainexport.load(built(name, "native"), backend="native"), LOOPS[name])


@pytest.mark.parametrize("backend", ["fx", "onnx"])
@pytest.mark.parametrize("name", each_loop())
def test_a_loop_resumes_bit_for_bit(name, backend, built, tmp_path):
    whole, resumed = (trainexport.load(built(name), backend=backend) for _ in range(2))
    loop = LOOPS[name]()
    for number in range(30):
        if number == 11:
            whole.save_checkpoint(tmp_path / "checkpoint")
            resumed.load_checkpoint(tmp_path / "checkpoint")
        for trainer in (whole, resumed) if number >= 11 else (whole,):
            trainer.step(*loop.batch(number))
    assert snapshot(resumed, tmp_path) == snapshot(whole, tmp_path)
