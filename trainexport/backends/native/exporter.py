"""The native library: entry points compiled by AOTInductor, from an artifact's graphs alone."""

import torch
from msgspec.structs import replace

from trainexport.artifact.manifest import EntryName, Library, Manifest, Native
from trainexport.artifact.reader import Artifact
from trainexport.backends.devices import gpu_capability
from trainexport.backends.fx.runner import preferred_channels_last
from trainexport.backends.native import compiler, machine
from trainexport.capture import failures
from trainexport.errors import BuildError


def _inference_libraries(artifact: Artifact, device: torch.device, prefix: str) -> list[Library]:
    """An entry point that cannot be compiled runs as on fx, and the trainer says so."""
    libraries = []
    for entry in (entry for entry in machine.INFERENCE if entry in artifact.manifest.entry_points):
        with failures.tolerated(BuildError, f"Compiling {entry}"):
            libraries.append(compiler.compile_entry(artifact, entry, device, prefix))
    return libraries


def write_libraries(artifact: Artifact, device_name: str, parallel: bool, prefix: str) -> Manifest:
    """Compile entry points into the artifact's folder ``prefix``, and return the manifest with their record."""
    device = torch.device(device_name)
    (artifact.folder / prefix).mkdir(parents=True)
    entries: tuple[EntryName, ...] = (
        ("step", "gradients", "update") if parallel and artifact.manifest.kind == "trainer" else ("step",)
    )
    libraries = [compiler.compile_entry(artifact, entry, device, prefix) for entry in entries]
    libraries += _inference_libraries(artifact, device, prefix)
    native = Native(
        tuple(libraries),
        str(torch.__version__),
        machine.platform_name(),
        machine.cpu_features(),
        gpu_capability(device),
        preferred_channels_last(artifact, device),
    )
    return replace(artifact.manifest, native=artifact.manifest.native | {device.type: native})
