"""The native library: entry points compiled by AOTInductor, from an artifact's graphs alone."""

import torch
from msgspec.structs import replace

from trainexport.artifact.manifest import EntryName, Manifest, Native
from trainexport.artifact.reader import Artifact
from trainexport.backends.devices import gpu_capability
from trainexport.backends.fx.runner import preferred_channels_last
from trainexport.backends.native import machine


def write_libraries(artifact: Artifact, device: torch.device, parallel: bool, prefix: str) -> Manifest:
    """Compile the step into the artifact's folder ``prefix``, and return the manifest with the libraries' record."""
    from trainexport.backends.native import compiler

    (artifact.folder / prefix).mkdir(parents=True)
    entries: tuple[EntryName, ...] = ("step", "gradients", "update") if parallel else ("step",)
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


# OLD: remove all below when builder/build.py, tests/test_cuda.py and benchmarks use builder.backend_check
def require_compiler() -> None:
    from trainexport.builder.backend_check import require_tools

    require_tools(["native"])


def compile_into(folder, device, example=None):  # type: ignore[no-untyped-def]
    from trainexport.builder.backend_check import export_and_check

    export_and_check(folder, "native", example, device)


def add_native(path, device="cpu", parallel=False):  # type: ignore[no-untyped-def]
    from trainexport.builder.backend_check import add_backend

    add_backend(path, "native", device, parallel)
