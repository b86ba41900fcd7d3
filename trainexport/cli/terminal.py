"""Printing, and the options that several commands share."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from trainexport.errors import InputError
from trainexport.ir.printing import plain

ArtifactPath = Annotated[Path, typer.Argument(help="The artifact: a folder, or a zip of one.", show_default=False)]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
Mapped = Annotated[
    list[str] | None,
    typer.Option("--map", metavar="INPUT=NAME", help="The array or columns (A,B,C or FIRST:LAST) of an input."),
]
Decimal = Annotated[str | None, typer.Option(help="A CSV file's decimal mark, where its numbers leave a doubt.")]
Header = Annotated[
    bool | None,
    typer.Option("--header/--no-header", help="Whether a CSV file's first row names the columns, if that is in doubt."),
]
Quotes = Annotated[
    bool | None,
    typer.Option("--quotes/--no-quotes", help="Whether quotes enclose a CSV file's cells, if that is in doubt."),
]
KeepTotals = Annotated[bool, typer.Option("--keep-totals", help="Take a CSV row that looks like totals as an example.")]


def say(text: str) -> None:
    """A message for the user, on standard error."""
    print(plain(text), file=sys.stderr, flush=True)


def pairs(items: Iterable[str] | None, option: str) -> dict[str, str]:
    """The values of a repeated NAME=VALUE option, by name."""
    if bare := [item for item in items or () if "=" not in item]:
        raise InputError(f"Expected {option} to be NAME=VALUE, and found {bare[0]!r}.")
    return {name.strip(): value for name, _, value in (item.partition("=") for item in items or ())}


def decimal_mark(given: str | None) -> str | None:
    """The value of ``--decimal``, once it has proved valid."""
    if given not in (None, ".", ","):
        raise InputError(f"Expected --decimal to be '.' or ',', and found {given!r}.")
    return given
