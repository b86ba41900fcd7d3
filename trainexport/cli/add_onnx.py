"""``trainexport onnx``"""

from trainexport.cli.terminal import ArtifactPath, say


def add_onnx(artifact: ArtifactPath) -> None:
    """Add the ONNX graphs to an artifact. This does not need the model."""
    from trainexport.backends.onnx import exporter

    exporter.add_onnx(artifact)
    say(f"Added ONNX graphs to {artifact}. Train with --backend onnx.")
