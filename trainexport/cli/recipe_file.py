"""A recipe in TOML: the arguments of ``build`` that are plain data."""

import io
import tomllib
from pathlib import Path

import msgspec

from trainexport.data.text import as_text
from trainexport.errors import BuildError, first_line, suggest
from trainexport.ir.graph import Record
from trainexport.recipe.options import BuildOptions, described

_DESCRIPTION = (
    "A trainexport recipe. An optimizer or scheduler is a name, or a table of ``name`` and torch's own options."
)
RecipeFile = msgspec.defstruct(
    "RecipeFile",
    [(name, option.kind.toml | None, None) for name, option in described(BuildOptions).items() if option.kind.toml],
    bases=(Record,),
    namespace={"__doc__": _DESCRIPTION},
)


def read_recipe(path: Path) -> dict[str, object]:
    """The options that the file sets."""
    try:
        table = tomllib.loads(as_text(io.BytesIO(path.read_bytes())).read())
    except (OSError, ValueError, RecursionError) as error:
        raise BuildError(f"Cannot read the recipe {path}: {first_line(error)}.") from error
    known = RecipeFile.__struct_fields__
    for key in table.keys() - set(known):
        hint = suggest(key, known) or f" The keys are {', '.join(known)}; options such as lr go under [optimizer]."
        raise BuildError(f"{path} has the unknown key {key!r}.{hint}")
    try:
        recipe = msgspec.convert(table, RecipeFile)
    except msgspec.ValidationError as error:
        raise BuildError(f"{path} is not a valid recipe: {error}.") from None
    return {key: value for key, value in msgspec.structs.asdict(recipe).items() if value is not None}


def option_value(text: str) -> object:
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
