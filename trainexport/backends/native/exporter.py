"""The native library: entry points compiled by AOTInductor, from an artifact's graphs alone."""

import functools
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from trainexport.artifact import writer
from trainexport.artifact.manifest import Native
from trainexport.artifact.reader import Artifact, StrPath
from trainexport.backends.fx.runner import find_device, preferred_channels_last
from trainexport.backends.native import machine
from trainexport.backends.native.runner import gpu_capability
from trainexport.builder.backend_check import add_checked
from trainexport.errors import BuildError


def has_compiler() -> bool:
    return (
        shutil.which(os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")) is not None
    )


def require_compiler() -> None:
    if not has_compiler():
        raise BuildError(
            "The native library needs a C++ compiler, and none was found. Install g++ or set CXX. "
            "The fx backend needs none."
        )


def _write_libraries(folder: Path, device: torch.device, parallel: bool) -> None:
    from trainexport.backends.native import compiler

    artifact = Artifact(folder)
    if artifact.manifest.kind != "trainer":
        raise BuildError("A stage has no single step to compile. It runs on the fx backend.")
    prefix = f"native/{device.type}/"
    shutil.rmtree(folder / prefix, ignore_errors=True)
    (folder / prefix).mkdir(parents=True)
    entries = ("step", "gradients", "update") if parallel else ("step",)
    libraries = tuple(each for entry in entries for each in compiler.compile_entry(artifact, entry, device, prefix))
    native = Native(
        libraries,
        str(torch.__version__),
        machine.platform_name(),
        machine.cpu_features(),
        gpu_capability(device),
        preferred_channels_last(artifact, device),
    )
    kept = {name: file for name, file in artifact.manifest.files.items() if not name.startswith(prefix)}
    writer.seal(folder, replace(artifact.manifest, files=kept, native=artifact.manifest.native | {device.type: native}))


def compile_into(
    folder: Path, device: Any, example: dict[str, torch.Tensor] | None = None, parallel: bool = False
) -> None:
    """Add a library for this machine to an artifact that is not in place yet, and check it against the graphs."""
    device = find_device(device)
    write = functools.partial(_write_libraries, device=device, parallel=parallel)
    add_checked(folder, "native", str(device), write, example)


def add_native(path: StrPath, device: Any = "cpu", parallel: bool = False) -> None:
    """Compile an existing artifact for this machine. It is unchanged if that fails."""
    find_device(device)
    artifact = Artifact(path)
    require_compiler()
    with writer.amending(artifact) as folder:
        compile_into(folder, device, None, parallel)
