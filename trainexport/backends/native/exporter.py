"""The native library: entry points compiled by AOTInductor, from an artifact's graphs alone."""

import torch
from msgspec.structs import replace

from trainexport.artifact.manifest import EntryName, Manifest, Native
from trainexport.artifact.reader import Artifact
from trainexport.backends.devices import gpu_capability
from trainexport.backends.fx.runner import preferred_channels_last
from trainexport.backends.native import compiler, machine


def write_libraries(artifact: Artifact, device_name: str, parallel: bool, prefix: str) -> Manifest:
    """Compile the step into the artifact's folder ``prefix``, and return the manifest with the libraries' record."""
    device = torch.device(device_name)
    (artifact.folder / prefix).mkdir(parents=True)
    entries: tuple[EntryName, ...] = (
        ("step", "gradients", "update") if parallel and artifact.manifest.kind == "trainer" else ("step",)
    )
    libraries = tuple(each for entry in entries for each in compiler.compile_entry(artifact, entry, device, prefix))
    native = Native(
        libraries,
        str(torch.__version__),
        machine.platform_name(),
        machine.cpu_features(),
        gpu_capability(device),
        preferred_channels_last(artifact, device),
    )
    return replace(artifact.manifest, native=artifact.manifest.native | {device.type: native})
