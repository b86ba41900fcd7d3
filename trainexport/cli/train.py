"""``trainexport train``"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from trainexport.backends import registry
from trainexport.cli import terminal
from trainexport.cli.terminal import ArtifactPath, Device, decimal_mark, pairs


def train(
    artifact: ArtifactPath,
    data: Annotated[
        list[Path],
        Option(help="A .npz, .npy, safetensors, CSV, Parquet or JSON Lines file. Repeat it for one file an input."),
    ],
    epochs: Annotated[int, Option(min=1, help="Passes over the data, counting those before --resume.")] = 1,
    batch_size: Annotated[
        int | None, Option(min=1, help="Rows for each step and rank. 32 if the artifact allows.")
    ] = None,
    validation: Annotated[
        list[Path] | None, Option("--validation", "--val-data", help="Data to evaluate on after each epoch.")
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(help="Where the result goes. By default ARTIFACT.checkpoint.safetensors, here.")
    ] = None,
    checkpoint_every: Annotated[
        int | None, Option(min=1, help="Save after this many steps. By default every minute, and at the end.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue from the checkpoint, at its place in the data.")] = False,
    log: Annotated[
        Path | None,
        Option("--log-file", "--log", help="JSON Lines, a record for each step and epoch. torchrun rejects --log."),
    ] = None,
    lr: Annotated[float | None, Option(help="Set the learning rate before the first step.")] = None,
    seed: Annotated[int | None, Option(help="For dropout and the order of the rows. 0 by default.")] = None,
    shuffle: Annotated[bool, Option(help="Take the rows in a new order in each epoch.")] = True,
    each_epoch: Annotated[
        str | None,
        Option(metavar="METHOD", help="Call this method after each epoch, with the epoch's loss if it takes a number."),
    ] = None,
    backend: Annotated[str, Option(help=f"{registry.in_words(registry.NAMES)}.")] = registry.DEFAULT,
    device: Device = "cpu",
    map_: terminal.Mapped = None,
    decimal: terminal.Decimal = None,
    validation_map: Annotated[
        list[str] | None, Option(metavar="INPUT=NAME", help="As --map, where the validation data has other names.")
    ] = None,
    header: terminal.Header = None,
    quotes: terminal.Quotes = None,
    keep_totals: terminal.KeepTotals = False,
) -> None:
    """Train an artifact on a data file. Under torchrun, each rank takes its share of every batch."""
    from trainexport.cli.loop import TrainingRun, TrainSettings
    from trainexport.cli.ranks import joined
    from trainexport.data.csv_table import CsvOptions

    settings = TrainSettings(
        artifact, data, validation or [], pairs(map_, "--map"), pairs(validation_map, "--validation-map"),
        CsvOptions(decimal_mark(decimal), header, quotes, keep_totals), epochs, batch_size,
        checkpoint or Path(f"{artifact.absolute().name.removesuffix('.zip')}.checkpoint.safetensors"),
        checkpoint_every, resume, log, lr, seed, shuffle, backend, each_epoch,
    )  # fmt: skip
    with joined(device) as ranks:
        stopped_by = TrainingRun(settings, ranks).train()
    if stopped_by:
        raise typer.Exit(128 + stopped_by)
