"""``trainexport build``"""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import trainexport
from trainexport.artifact.reader import Artifact
from trainexport.cli.recipe_file import option_value, read_recipe
from trainexport.cli.terminal import pairs, say
from trainexport.errors import BuildError, first_line, suggest
from trainexport.recipe.options import BuildOptions, described, is_recorded, show_keywords

_RECIPE = "Recipe"  # a panel of the help
_OPTIONS = described(BuildOptions)


def _from_function(file: Path, name: str) -> dict[str, object]:
    """The arguments of ``build`` or ``build_step``, from the user's function. A tuple is (source, args, optimizer)."""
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
    builder = trainexport.build_step if "step" in found else trainexport.build
    accepted = [key for key in inspect.signature(builder).parameters if key != "out"]
    for key in found.keys() - {*accepted, "out"}:
        raise BuildError(f"{file}:{name} returned the unknown argument {key!r}.{suggest(str(key), accepted)}")
    if "source" not in found and "step" not in found:
        raise BuildError(f"{file}:{name} returned no 'source', the model or program to export, and no 'step'.")
    return {key: value for key, value in found.items() if key != "out"}


def _with_options(what: str, base: object, name: str | None, options: Mapping[str, object]) -> object:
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


def _build_step(out: Path, arguments: Mapping[str, Any]) -> Path:
    given = {name: value for name, value in arguments.items() if value is not None}
    if recipe := [name for name in given if name not in inspect.signature(trainexport.build_step).parameters]:
        raise BuildError(f"Your own step takes no {', '.join(recipe)} from outside. Do that in the step itself.")
    return trainexport.build_step(out=out, **given)


def _in_recipe(help: str, metavar: str | None = None) -> object:
    return Option(help=help, metavar=metavar, rich_help_panel=_RECIPE)


def _with_option_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer, in place of ``**flags``, each build option that has a flag and that the command does not name."""
    flags = {}
    for name, option in _OPTIONS.items():
        if option.kind.flag and name not in command.__annotations__:
            panel = _RECIPE if is_recorded(name) else None
            flag = Option(f"--{name.replace('_', '-')}", help=option.help, rich_help_panel=panel)
            flags[name] = Annotated[option.kind.flag | None, flag], None
    return show_keywords(command, flags)


@_with_option_flags
def build(
    source: Annotated[
        str,
        typer.Argument(help="model.pt2, or FILE.py:FUNCTION, which returns the arguments of build() or build_step()."),
    ],
    out: Annotated[Path, Option("--out", "-o", help="The artifact's folder.")],
    recipe: Annotated[Path | None, _in_recipe("A TOML recipe. Other options override it.")] = None,
    loss: Annotated[str | None, _in_recipe(_OPTIONS["loss"].help)] = None,
    optimizer: Annotated[str | None, _in_recipe(_OPTIONS["optimizer"].help)] = None,
    lr: Annotated[float | None, _in_recipe("The learning rate.")] = None,
    weight_decay: Annotated[float | None, _in_recipe("As in torch.optim.")] = None,
    momentum: Annotated[float | None, _in_recipe("As in torch.optim.")] = None,
    nesterov: Annotated[bool, Option("--nesterov", help="As in torch.optim.", rich_help_panel=_RECIPE)] = False,
    optimizer_option: Annotated[list[str] | None, _in_recipe("Such as betas=0.9,0.95.", "NAME=VALUE")] = None,
    scheduler: Annotated[str | None, _in_recipe(_OPTIONS["scheduler"].help)] = None,
    scheduler_option: Annotated[list[str] | None, _in_recipe("Such as warmup_steps=100.", "NAME=VALUE")] = None,
    **flags: object,
) -> None:
    """Export a training step, check it against PyTorch, and write the artifact."""
    from_file = read_recipe(recipe) if recipe else {}
    file, _, function = source.rpartition(":")
    if source.endswith(".py"):
        raise BuildError(f"Name the function that returns build()'s arguments, as in {source}:make.")
    arguments: dict[str, Any] = _from_function(Path(file), function) if file.endswith(".py") else {"source": source}
    arguments |= from_file
    arguments |= {name: value for name, value in {"loss": loss, **flags}.items() if value is not None}
    usual = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov or None}
    for what, name, texts, named in (
        ("optimizer", optimizer, optimizer_option, usual),
        ("scheduler", scheduler, scheduler_option, {}),
    ):
        options = named | {key: option_value(text) for key, text in pairs(texts, f"--{what}-option").items()}
        arguments[what] = _with_options(what, arguments.get(what), name, options)
    manifest = Artifact(
        _build_step(out, arguments) if "step" in arguments else trainexport.build(out=out, **arguments)
    ).manifest
    count = sum(state.size for state in manifest.state.values() if state.trained)
    checked = manifest.verification
    say(f"Built {out}: it trains {count:,} parameters, and matched the {checked.against} over {checked.steps} steps.")
