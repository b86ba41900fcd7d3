"""``trainexport build``"""

import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import trainexport
from trainexport.artifact.reader import Artifact
from trainexport.cli.recipe_file import option_value, read_recipe
from trainexport.cli.terminal import pairs, say
from trainexport.errors import BuildError, first_line, suggest

_RECIPE = "Recipe"


def _from_function(file: Path, name: str) -> dict[str, Any]:
    """``build``'s arguments, from the user's own function. A tuple is (source, args), and then the optimizer."""
    from trainexport.capture.failures import source_line

    spec = importlib.util.spec_from_file_location(file.stem, file) if file.is_file() else None
    if spec is None or spec.loader is None:
        raise BuildError(f"{file} does not exist.")
    sys.path.insert(0, str(file.absolute().parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(file.stem, module)
    try:
        spec.loader.exec_module(module)
        if not callable(getattr(module, name, None)):
            raise BuildError(f"{file} has no function {name!r}.{suggest(name, vars(module))}")
        found = getattr(module, name)()
    except trainexport.Error:
        raise
    except Exception as error:
        raise BuildError(
            f"{file}:{name} failed{source_line(error)}: {type(error).__name__}: {first_line(error)}"
        ) from error
    if isinstance(found, tuple) and len(found) in (2, 3):
        found = dict(zip(("source", "args", "optimizer"), found, strict=False))
    if not isinstance(found, Mapping):
        raise BuildError(
            f"Expected {file}:{name} to return build()'s arguments, as in dict(source=model, args=(x,)), "
            f"and found a {type(found).__name__}."
        )
    accepted = [key for key in inspect.signature(trainexport.build).parameters if key != "out"]
    for key in found.keys() - {*accepted, "out"}:
        raise BuildError(f"{file}:{name} returned the unknown argument {key!r}.{suggest(str(key), accepted)}")
    if "source" not in found:
        raise BuildError(f"{file}:{name} returned no 'source': the model or program to export.")
    return {key: value for key, value in found.items() if key != "out"}


def _with_options(what: str, base: Any, name: str | None, options: Mapping[str, Any]) -> Any:
    """An optimizer or scheduler from a function or a recipe, as the command line changes it."""
    options = {key: value for key, value in options.items() if value is not None}
    base = {"name": base} if isinstance(base, str) else base
    if name and not (isinstance(base, Mapping) and str(base.get("name")).lower() == name.lower()):
        base = {"name": name}
    if not options:
        return base
    if base is None:
        raise BuildError(f"The options {', '.join(options)} need --{what} too.")
    if not isinstance(base, Mapping):
        raise BuildError(f"The command line cannot set {', '.join(options)} of an {what} object or list. Set it there.")
    return {**base, **options}


def build(
    source: Annotated[str, typer.Argument(help="model.pt2, or FILE.py:FUNCTION, which returns build()'s arguments.")],
    out: Annotated[Path, Option("--out", "-o", help="The artifact's folder.")],
    recipe: Annotated[
        Path | None, Option(help="A TOML recipe. Other options override it.", rich_help_panel=_RECIPE)
    ] = None,
    loss: Annotated[
        str | None, Option(help="cross_entropy, mse, l1 or bce_with_logits.", rich_help_panel=_RECIPE)
    ] = None,
    optimizer: Annotated[
        str | None, Option(help="sgd, adam, adamw, rmsprop, muon, ...", rich_help_panel=_RECIPE)
    ] = None,
    lr: Annotated[float | None, Option(help="The learning rate.", rich_help_panel=_RECIPE)] = None,
    weight_decay: Annotated[float | None, Option(help="As in torch.optim.", rich_help_panel=_RECIPE)] = None,
    momentum: Annotated[float | None, Option(help="As in torch.optim.", rich_help_panel=_RECIPE)] = None,
    nesterov: Annotated[bool, Option("--nesterov", help="As in torch.optim.", rich_help_panel=_RECIPE)] = False,
    optimizer_option: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Such as betas=0.9,0.95.", rich_help_panel=_RECIPE)
    ] = None,
    scheduler: Annotated[
        str | None, Option(help="step, cosine, one_cycle, warmup, ...", rich_help_panel=_RECIPE)
    ] = None,
    scheduler_option: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Such as warmup_steps=100.", rich_help_panel=_RECIPE)
    ] = None,
    total_steps: Annotated[
        int | None, Option(help="The schedule's length, in updates.", rich_help_panel=_RECIPE)
    ] = None,
    clip_grad_norm: Annotated[float | None, Option(help="Clip by global norm.", rich_help_panel=_RECIPE)] = None,
    clip_grad_value: Annotated[float | None, Option(help="Clip each value.", rich_help_panel=_RECIPE)] = None,
    accumulate: Annotated[int | None, Option(help="Batches for each update.", rich_help_panel=_RECIPE)] = None,
    autocast: Annotated[str | None, Option(help="bfloat16.", rich_help_panel=_RECIPE)] = None,
    skip_nonfinite: Annotated[
        bool, Option("--skip-nonfinite", help="Skip a batch whose gradients are not finite.", rich_help_panel=_RECIPE)
    ] = False,
    outputs: Annotated[bool, Option("--outputs", help="Keep the model's outputs in each step's result.")] = False,
    memory_budget_mb: Annotated[
        float | None, Option(help="Recompute activations until a step on the example batch fits.")
    ] = None,
    eval_source: Annotated[Path | None, Option(help="The same model, exported in eval mode.")] = None,
    onnx: Annotated[bool, Option("--onnx", help="Also write the graphs in ONNX.")] = False,
    native: Annotated[bool, Option("--native", help="Also compile the step for this machine.")] = False,
) -> None:
    """Export a training step, check it against PyTorch, and write the artifact."""
    from_file = read_recipe(recipe) if recipe else {}
    file, _, function = source.rpartition(":")
    if source.endswith(".py"):
        raise BuildError(f"Name the function that returns build()'s arguments, as in {source}:make.")
    arguments = (_from_function(Path(file), function) if file.endswith(".py") else {"source": source}) | from_file
    given = {
        "loss": loss, "total_steps": total_steps, "clip_grad_norm": clip_grad_norm, "clip_grad_value": clip_grad_value,
        "accumulate": accumulate, "autocast": autocast, "skip_nonfinite": skip_nonfinite, "outputs": outputs,
        "memory_budget_mb": memory_budget_mb, "eval_source": eval_source, "onnx": onnx, "native": native,
    }  # fmt: skip
    arguments |= {key: value for key, value in given.items() if value is not None and value is not False}
    usual = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov or None}
    for what, name, texts, options in (
        ("optimizer", optimizer, optimizer_option, usual),
        ("scheduler", scheduler, scheduler_option, {}),
    ):
        options = options | {key: option_value(text) for key, text in pairs(texts, f"--{what}-option").items()}
        arguments[what] = _with_options(what, arguments.get(what), name, options)
    manifest = Artifact(trainexport.build(out=out, **arguments)).manifest
    count, checked = sum(state.size for state in manifest.state.values() if state.trained), manifest.verification
    say(f"Built {out}: it trains {count:,} parameters, and matched the {checked.against} over {checked.steps} steps.")
