"""An option means the same in Python, in a TOML recipe, on the command line and in the manifest."""

import inspect
import json
import math
import re
import typing

import msgspec
import numpy as np
import pytest
import torch
import typer.main
from helpers import build_small, python
from typer.testing import CliRunner

import trainexport
from trainexport import BuildError
from trainexport.artifact.manifest import Recipe
from trainexport.artifact.reader import Artifact
from trainexport.cli import app
from trainexport.cli.recipe_file import RecipeFile
from trainexport.recipe.options import BuildOptions, Options, StageOptions, checked, described, recorded

OPTIONS = described(BuildOptions)
FUNCTIONS = [(trainexport.build, BuildOptions), (trainexport.build_stage, StageOptions)]

# What has been released. New options may come between these, but none of them may go, move or change its default.
RELEASED_BUILD = {
    "loss": None, "target": None, "optimizer": None, "scheduler": None, "total_steps": None, "clip_grad_norm": None,
    "clip_grad_value": None, "accumulate": 1, "autocast": None, "skip_nonfinite": False, "outputs": False,
    "memory_budget_mb": None, "dynamic_shapes": None, "reference": None, "eval_source": None, "onnx": False,
    "native": False,
}  # fmt: skip
RELEASED_STAGE = {
    "optimizer": None, "scheduler": None, "total_steps": None, "clip_grad_norm": None, "clip_grad_value": None,
    "autocast": None, "skip_nonfinite": False, "recompute": False, "dynamic_shapes": None, "reference": None,
}  # fmt: skip
RELEASED_FLAGS = """
    --out -o --recipe --loss --optimizer --lr --weight-decay --momentum --nesterov --optimizer-option --scheduler
    --scheduler-option --total-steps --clip-grad-norm --clip-grad-value --accumulate --autocast --skip-nonfinite
    --outputs --memory-budget-mb --eval-source --onnx --native
""".split()
RELEASED_KEYS = """
    loss optimizer scheduler total_steps clip_grad_norm clip_grad_value accumulate autocast skip_nonfinite outputs
    memory_budget_mb
""".split()


def sample(name):
    """A valid value that is not the default."""
    words = {"loss": "mse", "optimizer": "sgd", "scheduler": "cosine", "autocast": "bfloat16", "frozen": "int4"}
    return words.get(name) or {bool: True, int: 3, float: 0.5}.get(OPTIONS[name].kind.flag, "file")


def as_flag(name):
    flag = f"--{name.replace('_', '-')}"
    return [flag] if sample(name) is True else [flag, str(sample(name))]


def flags():
    return {flag: each for each in typer.main.get_command(app).commands["build"].params for flag in each.opts}


@pytest.fixture
def passed_to_build(monkeypatch):
    """Runs ``trainexport build`` as far as its call of ``build``, and gives the options that are set in that call."""

    class Reached(Exception):
        pass

    def stop(source, out, **options):
        raise Reached({name: value for name, value in options.items() if value is not None})

    def run(*arguments):
        with pytest.raises(Reached) as reached:
            CliRunner().invoke(app, ["build", "model.pt2", "-o", "out", *map(str, arguments)], catch_exceptions=False)
        return reached.value.args[0]

    monkeypatch.setattr(trainexport, "build", stop)
    return run


@pytest.mark.parametrize(
    ("function", "released"), [(trainexport.build, RELEASED_BUILD), (trainexport.build_stage, RELEASED_STAGE)]
)
def test_the_released_signature_stands(function, released):
    parameters = inspect.signature(function).parameters.values()
    positional = [(each.name, each.default) for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    required = inspect.Parameter.empty
    assert positional == [("source", required), ("out", required), ("args", None), ("kwargs", None)]
    keywords = [(each.name, each.default) for each in parameters if each.kind is each.KEYWORD_ONLY]
    assert [(name, default) for name, default in keywords if name in released] == list(released.items())
    assert len(positional) + len(keywords) == len(parameters)


def test_the_released_flags_and_keys_stand():
    assert [flag for flag in flags() if flag in RELEASED_FLAGS] == RELEASED_FLAGS
    assert not any(each.secondary_opts for each in flags().values())
    assert [key for key in RecipeFile.__struct_fields__ if key in RELEASED_KEYS] == RELEASED_KEYS


def test_type_hints_are_real_types():
    hints = typing.get_type_hints(trainexport.build)
    assert list(hints) == [*inspect.signature(trainexport.build).parameters, "return"]
    assert (hints["accumulate"], hints["reference"]) == (int, torch.nn.Module | None)


@pytest.mark.parametrize(("function", "group"), FUNCTIONS)
def test_the_docstring_explains_each_argument(function, group):
    section = inspect.getdoc(function).partition("Args:")[2].partition("Returns:")[0]
    assert re.findall(r"(?m)^    (\w+):", section) == ["source", "out", "args", "kwargs", *described(group)]


@pytest.mark.parametrize(("function", "group"), FUNCTIONS)
def test_a_type_checker_may_leave_out_any_option(function, group):
    assert not group.__required_keys__


@pytest.mark.parametrize(
    ("function", "name"), [("build", "optimiser"), ("build", "recompute"), ("build_stage", "accumulate")]
)
def test_an_unknown_keyword_is_refused_as_python_would(function, name, tmp_path):
    with pytest.raises(TypeError, match=rf"^{function}\(\) got an unexpected keyword argument '{name}'$"):
        getattr(trainexport, function)(torch.nn.Linear(1, 1), tmp_path / "out", **{name: None})


@pytest.mark.parametrize("name", [name for name, option in OPTIONS.items() if option.kind.flag])
def test_a_flag_sets_its_option_alone(name, passed_to_build):
    assert flags()[as_flag(name)[0]].help == OPTIONS[name].help != ""
    passed = passed_to_build(*as_flag(name))
    assert list(passed) == [name]
    assert str(passed[name]) in (str(sample(name)), str({"name": sample(name)}))


@pytest.mark.parametrize("name", [name for name, option in OPTIONS.items() if option.kind.toml])
def test_a_key_does_what_its_flag_does(name, passed_to_build, tmp_path):
    (tmp_path / "recipe.toml").write_text(f"{name} = {json.dumps(sample(name))}")
    assert passed_to_build("--recipe", tmp_path / "recipe.toml") == passed_to_build(*as_flag(name))


def test_a_flag_overrides_the_recipe_only_if_it_is_given(passed_to_build, tmp_path):
    (tmp_path / "recipe.toml").write_text("accumulate = 2\nclip_grad_norm = 1.5\nskip_nonfinite = true")
    passed = passed_to_build("--recipe", tmp_path / "recipe.toml", "--accumulate", 4)
    assert passed == {"accumulate": 4, "clip_grad_norm": 1.5, "skip_nonfinite": True}


def test_the_manifest_has_the_defaults_of_the_options():
    fields = msgspec.structs.fields(Recipe)
    defaults = {field.name: field.default for field in fields if field.name not in ("loss", "groups")}
    assert recorded(checked({}, BuildOptions, "build")) == defaults


def test_the_manifest_keeps_what_was_given(tmp_path):
    given = {name: sample(name) for name in recorded(checked({}, BuildOptions, "build"))}
    recipe = Artifact(build_small(tmp_path / "out", **given)).manifest.recipe
    assert {name: getattr(recipe, name) for name in given} == given


@pytest.mark.parametrize(
    ("name", "given", "read"),
    [
        ("accumulate", None, 1),
        ("accumulate", np.int64(2), 2),
        ("clip_grad_norm", 1, 1.0),
        ("clip_grad_value", torch.tensor(0.5), 0.5),
        ("autocast", torch.bfloat16, "bfloat16"),
        ("autocast", "bf16", "bfloat16"),
        ("autocast", True, "bfloat16"),
        ("autocast", False, None),
        ("skip_nonfinite", 1, True),
        ("memory_budget_mb", math.inf, math.inf),
    ],
)
def test_the_builder_reads_one_form_of_each_value(name, given, read):
    options = checked({name: given}, BuildOptions, "build")
    assert (options[name], type(options[name])) == (read, type(read))
    assert list(options) == list(described(Options))


@pytest.mark.parametrize(
    ("name", "expected", "values"),
    [
        ("accumulate", "a positive integer", [0, -1, 1.5, True, "2", 2**31]),
        ("clip_grad_norm", "a positive number", [0, math.nan, math.inf, True, "1", [1]]),
        ("memory_budget_mb", "a positive number", [0, math.nan, True, "1"]),
        ("autocast", "'bfloat16'", ["float16", torch.float16]),
    ],
)
def test_a_wrong_value_is_refused_by_name(name, expected, values):
    for value in values:
        with pytest.raises(BuildError, match=re.escape(f"Expected {name} to be {expected}, and found {value!r}.")):
            checked({name: value}, BuildOptions, "build")


def test_the_command_line_reads_the_options_without_torch():
    assert python("import sys, trainexport.cli.build; print('torch' in sys.modules)").strip() == "False"
