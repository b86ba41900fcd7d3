"""The commands that add a backend to an artifact: ``trainexport compile``, ``trainexport onnx`` and their like."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Option

from trainexport.backends.protocol import HALVES, INFERENCE, Backend
from trainexport.cli.terminal import ArtifactPath, Device, say


def compile(
    artifact: ArtifactPath,
    device: Device = "cpu",
    parallel: Annotated[bool, Option("--parallel", help="Also compile the two halves that several ranks run.")] = False,
    inference: Annotated[bool, Option(help="Also compile evaluate and predict.")] = True,
) -> None:
    """Add the native library for this machine. This needs a C++ compiler, and not the model."""
    from trainexport.builder.backend_check import add_backend

    add_backend(artifact, "native", device, [*(HALVES if parallel else ()), *(INFERENCE if inference else ())])
    say(f"Compiled {artifact} for {device}. Train with --backend native.")


def command_for(backend: Backend) -> Callable[[Path], None]:
    """The command ``trainexport NAME``, for a backend that says what it ``adds``."""

    def add(artifact: ArtifactPath) -> None:
        from trainexport.builder.backend_check import add_backend

        add_backend(artifact, backend.name)
        say(f"Added {backend.adds} to {artifact}. Train with --backend {backend.name}.")

    add.__doc__ = f"Add the {backend.adds} to an artifact. This does not need the model."
    return add
