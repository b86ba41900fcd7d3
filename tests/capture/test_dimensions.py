"""From dynamic axes to symbolic sizes, and back to a signature's dimensions."""

import pytest
import torch

from trainexport import BuildError
from trainexport._torch import fakes
from trainexport.artifact.signature import Dim
from trainexport.capture.batch import Batch
from trainexport.capture.dimensions import Dimensions, fake_inputs
from trainexport.capture.shapes import Axis, batch_axes, with_target_axes


def dimensions_of(example, axes, model=lambda traced: None):
    mode = fakes.new_fake_mode()
    traced = fake_inputs(example, axes, mode)
    model(traced)
    return Dimensions(traced, example, axes, mode)


def test_first_axes_of_one_size_share_a_dimension():
    example = {"x": torch.ones(4, 3), "y": torch.ones(4)}
    found = dimensions_of(example, batch_axes(example))
    assert found.dims == {"batch": Dim(1, 4)} and found.names == {("x", 0): "batch"}


def test_a_bound_that_the_model_assumes_narrows_the_range():
    example = {"x": torch.ones(8)}
    found = dimensions_of(example, batch_axes(example), lambda traced: bool(5 <= traced["x"].shape[0] <= 20))
    assert found.dims == {"batch": Dim(5, 8, 20)}


def test_an_axis_that_is_a_multiple_gets_a_constraint():
    found = dimensions_of({"x": torch.ones(9)}, {("x", 0): Axis("n", "n", 3, 10, scale=2, offset=1)})
    assert found.dims == {"batch": Dim(7, 9, 21)} and found.constraints == ["(batch - 1) % 2 == 0"]


def test_a_pinned_axis_turns_static():
    example = {"x": torch.ones(4)}
    assert dimensions_of(example, {("x", 0): Axis("n")}, lambda traced: int(traced["x"].shape[0])).dims == {}


def test_an_example_must_fit_its_axes():
    with pytest.raises(BuildError, match="'y' is 5, which dynamic_shapes rules out"):
        dimensions_of({"x": torch.ones(4), "y": torch.ones(5)}, {("x", 0): Axis("n"), ("y", 0): Axis("n")})


def test_a_target_follows_the_inputs():
    batch = Batch(lambda x: x, (torch.ones(4, 6),), {}, torch.ones(4, 6, 1), by_name=False)
    rows, columns = {("x", 0): Axis("rows")}, {("x", 1): Axis("columns")}
    assert with_target_axes(batch, rows) == rows | {("target", 0): Axis("rows")}
    assert list(with_target_axes(batch, rows | columns)) == [("x", 0), ("x", 1), ("target", 0), ("target", 1)]
