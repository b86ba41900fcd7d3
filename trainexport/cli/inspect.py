"""``trainexport inspect``"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Option

from trainexport.artifact.reader import Artifact
from trainexport.cli.terminal import ArtifactPath, pairs, say
from trainexport.errors import InputError

if TYPE_CHECKING:
    from trainexport.inspection.tables import Table

_ROWS = 24


def _show(tables: Iterable["Table"], everything: bool) -> None:
    """Print the tables. Unless ``everything`` is asked for, one with columns is cut to its first rows."""
    import rich.table
    from rich.console import Console
    from rich.text import Text

    console = Console()
    console.width = console.width if console.is_terminal else 200
    for table in tables:
        shown = rich.table.Table(box=None, show_header=bool(table.columns), header_style="dim", padding=(0, 0, 0, 2))
        for number, name in enumerate(table.columns or ("", "")):
            numeric = bool(table.columns) and number >= len(table.columns) - table.numeric
            shown.add_column(name, justify="right" if numeric else "left", overflow="fold")
        rows = table.rows if everything or not table.columns else table.rows[:_ROWS]
        for row in rows:
            shown.add_row(*map(Text, row))  # as Text, a name from the model is never read as markup
        with console.capture() as captured:
            console.print(Text(table.title, "bold"), shown)
        print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")
        if hidden := len(table.rows) - len(rows):
            print(f"  ... and {hidden} more (--all lists them)")
        print()


def inspect(
    artifact: ArtifactPath,
    checkpoint: Annotated[Path | None, Option(help="Also show the step reached, and how far each layer moved.")] = None,
    batch_size: Annotated[int | None, Option(help="For costs and memory. The build's example by default.")] = None,
    dim: Annotated[list[str] | None, Option(metavar="NAME=SIZE", help="Another dimension, such as length=512.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, as schemas/inspect.schema.json describes.")] = False,
    graph: Annotated[str | None, Option(help="Print forward, backward, joint, update or step as code.")] = None,
    html: Annotated[Path | None, Option(help="Write one offline page.")] = None,
    log: Annotated[Path | None, Option(help="With --html: a training log, for the loss curve.")] = None,
    everything: Annotated[bool, Option("--all", help="Do not shorten long tables.")] = False,
) -> None:
    """Show what an artifact takes, trains and costs, and what it was checked against."""
    from trainexport.inspection import report, summary, tables, views
    from trainexport.ir import printing

    opened, dims = Artifact(artifact), pairs(dim, "--dim")
    if log and not html:
        raise InputError("--log is for the loss curve of the page, so it needs --html.")
    if not all(size.isdecimal() for size in dims.values()):
        raise InputError(f"Expected --dim to give whole numbers, and found {dims}.")
    if graph:
        print(printing.listing(graph, views.view(opened, graph)), end="")
        if not html:
            return
    found = summary.summarize(opened, checkpoint, batch_size, {name: int(size) for name, size in dims.items()})
    if html:
        report.write(html, artifact.absolute().name, found, log)
        say(f"Wrote {html}.")
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(found).decode(), indent=1))
    elif not html:
        _show(tables.tables(found), everything)
