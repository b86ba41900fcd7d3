"""Writes docs/api.md from the docstrings of the public names: python scripts/api_reference.py"""

import inspect
import re
from pathlib import Path

import docstring_parser

import trainexport
from trainexport.runtime.stage import Saved

PAGE = Path(__file__).parent.parent / "docs/api.md"
INTRODUCTION = """# API reference

These are all of trainexport's public names, and the `Saved` object that a stage gives you, which needs no import.
The modules inside the package are internal, and may change in any release.
`python scripts/api_reference.py` writes this page from the docstrings.
"""
SECTIONS = {
    "Exporting": ["build", "build_step", "Method", "build_stage"],
    "Training": ["load", "Trainer", "Result"],
    "Stages": ["load_stage", "Stage", "Saved"],
    "Looking inside": ["inspect", "graphs"],
    "Errors": ["Error", "BuildError", "ArtifactError", "InputError", "BuildWarning"],
}


def markdown(text):
    return text.replace("``", "`")


def one_line(text):
    return markdown(" ".join(text.split()))


def call(name, function):
    """The signature without its types, which the descriptions give in words."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    text = f"{name}{inspect.Signature(bare)}"
    if len(text) > 100:
        text = re.sub(r"\((.*)\)", lambda found: "(\n    " + found[1].replace(", ", ",\n    ") + ",\n)", text)
    return f"```python\n{text}\n```"


def description(thing):
    doc = docstring_parser.parse(inspect.getdoc(thing), docstring_parser.Style.GOOGLE)
    yield markdown(doc.description.strip())
    if doc.params:
        rows = [f"| `{each.arg_name.replace(', ', '`, `')}` | {one_line(each.description)} |" for each in doc.params]
        yield "\n".join(["| Argument | Meaning |", "|---|---|", *rows])
    if doc.returns:
        yield f"**Returns:** {one_line(doc.returns.description)}"
    for error in doc.raises:
        yield f"**Raises `{error.type_name}`:** {one_line(error.description)}"


def members(kind):
    """The public methods and properties, the class's own first."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("trainexport")]
    names = dict.fromkeys(name for base in ours for name in vars(base) if not name.startswith("_"))
    found = {name: getattr(kind, name) for name in names}
    return {name: each for name, each in found.items() if inspect.isfunction(each) or isinstance(each, property)}


def entry(name):
    thing = Saved if name == "Saved" else getattr(trainexport, name)
    yield f"### `{name}`"
    if not inspect.isclass(thing):
        yield call(f"trainexport.{name}", thing)
        yield from description(thing)
        return
    yield from description(thing)
    for member, value in members(thing).items():
        yield f"#### `{name}.{member}`"
        if name == "Stage" and value is getattr(trainexport.Trainer, member, None):
            yield f"The same as [`Trainer.{member}`](#trainer{member})."
            continue
        if inspect.isfunction(value):
            yield call(f"{name.lower()}.{member}", value)
        yield from description(value)


def page():
    parts = [INTRODUCTION.strip()]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names:
            parts += entry(name)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
