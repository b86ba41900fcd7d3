"""The stages that a build shows on a terminal."""

from collections.abc import Sequence

from trainexport.backends.protocol import Backend

PREPARING = "Running the model in eager"
TRACING = "Tracing the step"
CHECKING = "Checking it against eager"
EVALUATING = "Tracing and checking eval mode"
WRITING = "Writing the artifact"


def of_backend(backend: Backend) -> str:
    return f"Adding and checking {backend.name}"


def listed(backends: Sequence[Backend], *, evaluates: bool) -> list[str]:
    return [PREPARING, TRACING, CHECKING, *([EVALUATING] if evaluates else []), WRITING, *map(of_backend, backends)]
