"""``trainexport compile``"""

from typing import Annotated

from typer import Option

from trainexport.cli.terminal import ArtifactPath, Device, say


def compile(
    artifact: ArtifactPath,
    device: Device = "cpu",
    parallel: Annotated[bool, Option("--parallel", help="Also compile the two halves that several ranks run.")] = False,
) -> None:
    """Add the native library for this machine. This needs a C++ compiler, and not the model."""
    from trainexport.builder.backend_check import add_backend

    add_backend(artifact, "native", device, parallel)
    say(f"Compiled {artifact} for {device}. Train with --backend native.")
