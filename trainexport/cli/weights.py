"""``trainexport weights``"""

from pathlib import Path
from typing import Annotated

from typer import Option

from trainexport.artifact.reader import Artifact
from trainexport.cli.terminal import ArtifactPath, say


def weights(
    artifact: ArtifactPath,
    out: Annotated[Path, Option("--out", "-o", help="The safetensors file to write.")],
    checkpoint: Annotated[Path | None, Option(help="Take the trained weights from this checkpoint.")] = None,
) -> None:
    """Write the model's state dict as a plain safetensors file, for load_state_dict(strict=True)."""
    from trainexport.artifact.export import write_weights

    say(f"Wrote {write_weights(Artifact(artifact), checkpoint, out)} tensors to {out}.")
