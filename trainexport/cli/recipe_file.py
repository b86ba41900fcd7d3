"""A recipe in TOML: the arguments of ``build`` that are plain data."""

import io
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from trainexport.data.text import as_text
from trainexport.errors import BuildError, first_line, suggest
from trainexport.ir.graph import Record

Positive = Annotated[float, Meta(gt=0)]
Count = Annotated[int, Meta(ge=1)]
Named = str | dict[str, Any]


class RecipeFile(Record, frozen=True):
    """A trainexport recipe. An optimizer or scheduler is a name, or a table of ``name`` and torch's own options."""

    loss: str | None = None
    optimizer: Named | list[dict[str, Any]] | None = None
    scheduler: Named | None = None
    total_steps: Count | None = None
    clip_grad_norm: Positive | None = None
    clip_grad_value: Positive | None = None
    accumulate: Count | None = None
    autocast: Literal["bfloat16"] | None = None
    skip_nonfinite: bool | None = None
    outputs: bool | None = None
    memory_budget_mb: Positive | None = None


def read_recipe(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(as_text(io.BytesIO(path.read_bytes())).read())
    except (OSError, ValueError, RecursionError) as error:
        raise BuildError(f"Cannot read the recipe {path}: {first_line(error)}.") from None
    known = RecipeFile.__struct_fields__
    for key in table.keys() - set(known):
        hint = suggest(key, known) or f" The keys are {', '.join(known)}; options such as lr go under [optimizer]."
        raise BuildError(f"{path} has the unknown key {key!r}.{hint}")
    try:
        recipe = msgspec.convert(table, RecipeFile)
    except msgspec.ValidationError as error:
        raise BuildError(f"{path} is not a valid recipe: {error}.") from None
    return {key: value for key, value in msgspec.structs.asdict(recipe).items() if value is not None}


def option_value(text: str) -> Any:
    """A value on the command line, as TOML reads it. What is not TOML is text, or a list if it has commas."""
    for candidate in (text, text.lower(), f"[{text.strip('()')}]"):
        try:
            return tomllib.loads(f"value = {candidate}")["value"]
        except tomllib.TOMLDecodeError:
            continue
    try:
        return float(text)
    except ValueError:
        return text
