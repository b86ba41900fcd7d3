"""``trainexport weights``"""

from pathlib import Path
from typing import Annotated

from typer import Option

from trainexport.artifact.reader import Artifact
from trainexport.cli.terminal import ArtifactPath, say
from trainexport.errors import some


def weights(
    artifact: ArtifactPath,
    out: Annotated[Path, Option("--out", "-o", help="The safetensors file to write.")],
    checkpoint: Annotated[
        Path | None, Option(help="Take the trained weights from this checkpoint, which may be of an earlier build.")
    ] = None,
) -> None:
    """Write the model's state dict as a plain safetensors file, for load_state_dict(strict=True)."""
    from trainexport.artifact.export import write_weights

    written = write_weights(Artifact(artifact), checkpoint, out)
    say(f"Wrote {written.count} tensors to {out}.")
    if written.assumed:
        say(
            f"Warning: {checkpoint} is of another build, and a checkpoint leaves out frozen weights, so these come "
            f"from {artifact}: {some(written.assumed)}. They are right only if both builds began with the same values."
        )
