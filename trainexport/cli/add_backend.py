"""``trainexport onnx``, and the same command for any other backend that says what it ``adds``."""

from collections.abc import Callable
from pathlib import Path

from trainexport.backends.protocol import Backend
from trainexport.cli.terminal import ArtifactPath, say


def command_for(backend: Backend) -> Callable[[Path], None]:
    def add(artifact: ArtifactPath) -> None:
        from trainexport.builder.backend_check import add_backend

        add_backend(artifact, backend.name)
        say(f"Added {backend.adds} to {artifact}. Train with --backend {backend.name}.")

    add.__doc__ = f"Add the {backend.adds} to an artifact. This does not need the model."
    return add
