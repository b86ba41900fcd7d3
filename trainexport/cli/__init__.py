"""The ``trainexport`` command. Each subcommand imports what it needs when it runs, so that only some load torch."""

import sys
from typing import Annotated

import typer

import trainexport
from trainexport._torch.process import showing_warnings
from trainexport._torch.versions import explaining_missing_names
from trainexport.backends import registry
from trainexport.cli import add_backend, build, doctor, inference, inspect, train, verify, weights
from trainexport.cli.terminal import say

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (build.build, train.train, inspect.inspect, verify.verify, add_backend.compile, weights.weights):
    app.command()(_command)
app.command()(inference.inference)
app.command()(doctor.doctor)
for _backend in registry.all_backends():
    if _backend.adds:
        app.command(_backend.name)(add_backend.command_for(_backend))


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Export a PyTorch model's whole training step, and train from it without the model's code."""
    if version:
        print(f"trainexport {trainexport.__version__}")
        raise typer.Exit


def main() -> None:
    """Exits with 1 after one of our own errors, and with 2 after a mistake in the command line."""
    with showing_warnings(trainexport.BuildWarning, lambda message: say(f"Warning: {message}")):
        try:
            with explaining_missing_names(trainexport.Error):
                app(prog_name="trainexport")
        except trainexport.Error as error:
            say(f"Error: {error}")
            sys.exit(1)
