"""``trainexport weights``"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from trainexport.artifact.reader import Artifact
from trainexport.cli.terminal import ArtifactPath, say
from trainexport.errors import some

TrainedCheckpoint = Annotated[
    Path | None, Option(help="Take the trained weights from this checkpoint, which may be of an earlier build.")
]


def warn_of_assumed(assumed: Sequence[str], artifact: Path, checkpoint: Path | None) -> None:
    if assumed:
        say(
            f"Warning: {checkpoint} is of another build, and a checkpoint leaves out frozen weights, so these come "
            f"from {artifact}: {some(assumed)}. They are right only if both builds began with the same values."
        )


def weights(
    artifact: ArtifactPath,
    out: Annotated[Path, Option("--out", "-o", help="The safetensors file to write.")],
    checkpoint: TrainedCheckpoint = None,
    trainable: Annotated[bool, Option("--trainable", help="Write only what training changes.")] = False,
) -> None:
    """Write the model's state dict as a plain safetensors file, for load_state_dict."""
    from trainexport.artifact.export import write_weights

    written = write_weights(Artifact(artifact), checkpoint, out, trainable)
    say(f"Wrote {written.count} tensors to {out}.")
    warn_of_assumed(written.assumed, artifact, checkpoint)
