"""The native library: entry points compiled by AOTInductor, from an artifact's graphs alone."""

from collections.abc import Collection

import torch
from msgspec.structs import replace

from trainexport.artifact.manifest import EntryName, Library, Manifest, Native
from trainexport.artifact.reader import Artifact
from trainexport.backends.devices import gpu_capability
from trainexport.backends.fx.runner import preferred_channels_last
from trainexport.backends.native import compiler, machine
from trainexport.backends.protocol import INFERENCE
from trainexport.capture import failures
from trainexport.errors import BuildError


def _inference_libraries(
    artifact: Artifact, entries: list[EntryName], device: torch.device, prefix: str
) -> list[Library]:
    """An entry point that cannot be compiled runs as on fx, and the trainer says so."""
    libraries = []
    for entry in entries:
        with failures.tolerated(BuildError, f"Compiling {entry}"):
            libraries.append(compiler.compile_entry(artifact, entry, device, prefix))
    return libraries


def write_libraries(artifact: Artifact, device_name: str, optional: Collection[str], prefix: str) -> Manifest:
    """Compile entry points into the artifact's folder ``prefix``, and return the manifest with their record."""
    device = torch.device(device_name)
    (artifact.folder / prefix).mkdir(parents=True)
    wanted = [entry for entry in artifact.manifest.entry_points if entry == "step" or entry in optional]
    libraries = [compiler.compile_entry(artifact, entry, device, prefix) for entry in wanted if entry not in INFERENCE]
    libraries += _inference_libraries(artifact, [entry for entry in wanted if entry in INFERENCE], device, prefix)
    native = Native(
        tuple(libraries),
        str(torch.__version__),
        machine.platform_name(),
        machine.cpu_features(),
        gpu_capability(device),
        preferred_channels_last(artifact, device),
    )
    return replace(artifact.manifest, native=artifact.manifest.native | {device.type: native})
